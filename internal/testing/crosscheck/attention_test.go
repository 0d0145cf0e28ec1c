package crosscheck

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/passes/strategy"
)

type mask int

const (
	noMask      mask = iota
	padding          // hides some keys with -inf
	lowPadding       // with -1e30, and all of them from one query
	blindQuery       // hides all keys from one query with -inf, and the softmax is safe
	trainedBias      // has a gradient
	window           // each query sees a few keys up to its own
	segments         // samples are packed end to end, with a finite mask; the first queries are padding, and see no key
	packed           // a formula of each token's sample, and of whether it is padding, as transformers spells it
	masks
)

const sampleLength = 128 // of the packed mask

// attention is one layer, as exporters spell it: heads are views of projections.
type attention struct {
	dtype          ir.DType
	heads, group   int // query heads for each head of keys
	queries, keys  int
	width, values  int // of a head
	causal, drops  bool
	mask           mask
	keysTransposed bool // in memory
}

// build stores the result, and makes its sum with some weights the objective. Every input is exact in any type.
// So with f64 for a.dtype, it is the same function without rounding.
func (a attention) build() *ir.Module {
	b, numbers := newBench(), rand.New(rand.NewPCG(11, 12))
	noise := func(shape ...int) *ir.Tensor {
		x := ir.NewTensor(ir.TypeOf(a.dtype.Accumulator(), shape...))
		for i := range x.Size() {
			x.SetFloat(i, float64(numbers.IntN(33)-16)/8)
		}
		return x
	}
	param := func(name string, init *ir.Tensor) *ir.Value {
		g := b.Module.Declare(ir.Param, name, init.Type)
		g.Init = init
		return b.Load(g)
	}
	grouped := func(x *ir.Value) *ir.Value {
		shared := b.Broadcast(b.Reshape(x, a.heads, 1, x.Dim(1), x.Dim(2)), ir.Shape{a.heads, a.group, x.Dim(1), x.Dim(2)})
		return b.Reshape(shared, a.heads*a.group, x.Dim(1), x.Dim(2))
	}
	heads := func(name string, length, heads, width int) *ir.Value {
		return b.SwapAxes(param(name, noise(length, heads, width).Convert(a.dtype)), 0, 1)
	}
	q, v := heads("q", a.queries, a.heads*a.group, a.width), heads("v", a.keys, a.heads, a.values)
	var k, bias *ir.Value
	if a.keysTransposed {
		k = b.SwapAxes(param("k", noise(a.heads, a.width, a.keys).Convert(a.dtype)), 1, 2)
	} else {
		k = heads("k", a.keys, a.heads, a.width)
	}
	hide := func(fill float64, rows int) *ir.Value {
		x := noise(rows, a.keys)
		for i := range x.Size() {
			if i%a.keys%5 == 3 || i/a.keys == 2 {
				x.SetFloat(i, fill)
			}
		}
		return b.given(x)
	}
	switch a.mask {
	case padding:
		bias = hide(math.Inf(-1), 1)
	case lowPadding:
		bias = hide(-1e30, a.queries)
	case blindQuery:
		bias = hide(math.Inf(-1), a.queries)
	case window:
		bias = a.spans(b, math.Inf(-1), func(query int) (int, int) { return min(query, a.keys-1) - 20, query })
	case segments:
		bias = a.spans(b, -math.MaxFloat32, func(query int) (int, int) { return max(query/45*45, 3), query/45*45 + 44 - 99*(1-min(query/3, 1)) })
	case packed:
		bias = a.samples(b)
	case trainedBias:
		bias = param("bias", noise(a.queries, a.keys))
	}
	attrs := ir.Attrs{Scale: 1 / math.Sqrt(float64(a.width)), Causal: a.causal, Safe: a.mask == blindQuery}
	if a.drops {
		attrs.Rate = 0.25
	}
	y := b.Attention(q, grouped(k), grouped(v), bias, attrs)
	y = b.Cast(b.SwapAxes(b.Cast(y, a.dtype), 0, 1), y.DType)
	b.result("y", y)
	b.Store(b.Module.Declare(ir.Control, "objective", ir.TypeOf(y.DType)), b.Total(b.Mul(y, b.Cast(b.given(noise(y.Shape...).Convert(a.dtype)), y.DType))))
	return b.Module
}

// spans is a mask that shows each query the keys from a first to a last.
func (a attention) spans(b bench, fill float64, of func(query int) (first, last int)) *ir.Value {
	x := ir.NewTensor(ir.TypeOf(a.dtype.Accumulator(), a.queries, a.keys))
	for i := range x.Size() {
		if first, last := of(i / a.keys); i%a.keys < first || i%a.keys > last {
			x.SetFloat(i, fill)
		}
	}
	return b.given(x)
}

func (a attention) samples(b bench) *ir.Value {
	tokens := func(dtype ir.DType, n int, of func(token int) int) *ir.Value {
		x := ir.NewTensor(ir.TypeOf(dtype, n))
		for i := range n {
			x.SetInt(i, int64(of(i)))
		}
		return b.given(x)
	}
	sample := func(token int) int { return min(token, a.keys-1) / sampleLength }
	same := b.Op(ir.OpEq, tokens(ir.I64, a.keys, sample), b.Reshape(tokens(ir.I64, a.queries, sample), a.queries, 1))
	visible := b.Op(ir.OpAnd, same, tokens(ir.Bool, a.keys, func(token int) int { return min((token+1)%7, 1) }))
	return b.Select(visible, b.Scalar(a.dtype.Accumulator(), 0), b.Scalar(a.dtype.Accumulator(), math.Inf(-1)))
}

func (a attention) compile(t tester, to target.Target) (*ir.Module, *machine) {
	m := a.build()
	p, err := passes.RunOnly(m, passes.Job{Target: to, Strategy: strategy.Strategy{GradType: ir.F32}},
		"attention", "autodiff", "decompose", "simplify", "split-k", "fuse", "memory")
	check(t, err)
	return m, newMachine(t, m, p, to)
}

// check compares the kernels with the plain definition of attention, differentiated op by op in float64.
// They may be off by a few roundings to their type.
func (a attention) check(t tester, to target.Target) *machine {
	m, x := a.compile(t, to)
	if !slices.ContainsFunc(m.Kernels, func(k *ir.Func) bool { return k.Nest == ir.NestChain }) {
		t.Fatalf("%+v has no chain", a)
	}
	x.run(ir.Model)
	tolerance := map[ir.DType]float64{ir.BF16: 0x1p-6, ir.F16: 0x1p-9, ir.F32: 2e-6}[a.dtype]
	exact := a
	exact.dtype = ir.F64
	reference := exact.build()
	_, err := passes.RunOnly(reference, passes.Job{Strategy: strategy.Strategy{GradType: ir.F64}}, "autodiff")
	check(t, err)
	want := interpret(t, reference, interp.State{}, ir.Model)
	for _, g := range resultsOf(reference) {
		agree(t, fmt.Sprintf("%+v: %v", a, g), x.tensor(g.Role, g.Name), want[g], tolerance)
	}
	return x
}

func resultsOf(m *ir.Module) []*ir.Global {
	return slices.Concat(m.WithRole(ir.Output), m.WithRole(ir.Grad))
}

// Between them these take each way of tiling and of fetching, on each kind of cores.
var attentions = map[string][]attention{
	"sm_80": {
		{dtype: ir.BF16, heads: 1, group: 2, queries: 80, keys: 40, width: 64, values: 64, causal: true},
		{dtype: ir.F16, heads: 1, group: 1, queries: 19, keys: 71, width: 80, values: 128, drops: true, mask: blindQuery},
	},
	"sm_89": {
		{dtype: ir.F32, heads: 1, group: 1, queries: 20, keys: 70, width: 8, values: 8, causal: true, drops: true, mask: lowPadding},
		{dtype: ir.BF16, heads: 1, group: 1, queries: 141, keys: 135, width: 8, values: 8, mask: segments},
		{dtype: ir.F32, heads: 1, group: 1, queries: 35, keys: 35, width: 128, values: 128, mask: trainedBias},
	},
	"sm_90a": {
		{dtype: ir.BF16, heads: 1, group: 1, queries: 70, keys: 70, width: 128, values: 128, causal: true, mask: padding},
		{dtype: ir.BF16, heads: 1, group: 2, queries: 264, keys: 264, width: 8, values: 8, causal: true},
		{dtype: ir.F16, heads: 2, group: 1, queries: 16, keys: 66, width: 20, values: 20, keysTransposed: true},
	},
}

func TestGPUAttention(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		for _, a := range attentions[b.to.SM] {
			a.check(t, b.to)
		}
		numbers := rand.New(rand.NewPCG(13, uint64(crc32.ChecksumIEEE([]byte(b.to.SM)))))
		for i := 0; *thorough && i < 15; i++ {
			randomAttention(numbers).check(t, b.to).assemble(t, b.to.SM)
		}
	})
}

func TestGPUAttentionOnACardWithFewerProcessors(t *testing.T) {
	b := newGPUBench(t, "sm_90a")
	b.to.Processors = 3
	attention{dtype: ir.BF16, heads: 3, group: 2, queries: 16, keys: 16, width: 16, values: 16, causal: true}.check(t, b.to).assemble(t, b.to.SM, "nctaid")
}

// This has the tiles of a full-size model, and an odd number of pairs of them for two processors.
func TestGPUAttentionInTheLargestTiles(t *testing.T) {
	if !*thorough {
		t.Skip(".ci/checks/ptx runs this")
	}
	eachGPU(t, func(t *testing.T, b gpuBench) {
		b.to.Processors = 2
		width := map[string]int{"sm_80": 128, "sm_89": 64, "sm_90a": 128}[b.to.SM]
		attention{dtype: ir.BF16, heads: 1, group: 2, queries: 384, keys: 384, width: width, values: width, causal: true}.check(t, b.to)
	})
}

// Between them these have each kind of mask, and tiles that are whole and ragged on every axis.
func TestCPUAttention(t *testing.T) {
	eachCPU(t, func(t *testing.T, to target.Target) {
		for _, a := range []attention{
			{dtype: ir.BF16, heads: 1, group: 2, queries: 192, keys: 192, width: 32, values: 32, causal: true},
			{dtype: ir.BF16, heads: 2, group: 1, queries: 141, keys: 135, width: 13, values: 40, mask: segments, keysTransposed: true},
			{dtype: ir.F32, heads: 1, group: 1, queries: 160, keys: 160, width: 8, values: 2, causal: true, drops: true, mask: window},
			{dtype: ir.F16, heads: 1, group: 1, queries: 19, keys: 71, width: 20, values: 20, mask: blindQuery},
		} {
			a.check(t, to)
		}
		numbers := rand.New(rand.NewPCG(13, uint64(crc32.ChecksumIEEE([]byte(t.Name())))))
		for i := 0; *thorough && i < 15; i++ {
			if a := randomAttention(numbers); a.dtype != ir.F32 || a.keys > to.Chain().MinKeysPerColumn*a.width {
				a.check(t, to)
			}
		}
	})
}

// Zero times NaN is NaN, so the values of a key can be NaN only if its block is never multiplied.
func TestCPUAttentionSkipsHiddenBlocks(t *testing.T) {
	const length, seen = 400, 60
	eachCPU(t, func(t *testing.T, to target.Target) {
		b, a := benchFor(t, to), attention{dtype: ir.F32, queries: length, keys: length}
		values := ir.NewTensor(ir.TypeOf(ir.BF16, length, 2))
		for i := range values.Size() {
			if values.SetFloat(i, 3); i/2 < 100 || i/2 > 300 {
				values.SetFloat(i, math.NaN())
			}
		}
		x := b.integers(ir.BF16, length, 2)
		for _, fill := range []float64{math.Inf(-1), -math.MaxFloat32} {
			mask := a.spans(b.bench, fill, func(query int) (int, int) { return 150 + query/10, 150 + query/10 + seen })
			b.result(fmt.Sprint(fill), b.Attention(x, x, b.given(values), mask, ir.Attrs{Scale: 0.1}))
		}
		b.run(t, to, func(name string, got, _ *ir.Tensor) {
			agree(t, name, got, ir.TensorOf(got.Type, slices.Repeat([]int{3}, got.Size())...), 0x1p-7)
		}, "attention", "decompose", "simplify")
	})
}

// Three samples are packed, and the outer two are NaN. Zero times NaN is NaN, so the middle one's
// result and gradients stay as they were only if no chain multiplies its rows by another's.
func TestGPUAttentionSkipsHiddenBlocks(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		if b.to.SM == "sm_89" && !*thorough {
			t.Skip("its chains are those of sm_80")
		}
		a := attention{dtype: ir.BF16, heads: 1, group: 1, queries: 3 * sampleLength, keys: 3 * sampleLength, width: 8, values: 8, mask: packed}
		x, m := a.check(t, b.to), a.build()
		middle := func(g *ir.Global) []byte {
			data := x.tensor(g.Role, g.Name).Data
			return data[len(data)/3 : 2*len(data)/3]
		}
		want := map[*ir.Global][]byte{}
		for _, g := range m.WithRole(ir.Param) {
			gradient := &ir.Global{Role: ir.Grad, Name: g.Name}
			want[gradient] = bytes.Clone(middle(gradient))
			clear(x.tensor(ir.Grad, g.Name).Data)
			for i, param := 0, x.tensor(g.Role, g.Name); i < g.Size(); i++ {
				if i/a.width/sampleLength != 1 {
					param.SetFloat(i, math.NaN())
				}
			}
		}
		x.run(ir.Model)
		for g, want := range want {
			if !bytes.Equal(middle(g), want) || !math.IsNaN(x.tensor(g.Role, g.Name).Float(0)) {
				t.Errorf("the gradient of %s has changed in the middle sample, or has not in the first", g.Name)
			}
		}
	})
}

// A tuner may take any neighbour, so each must give the bits of the chosen schedule.
func TestGPUAttentionKeepsItsBitsUnderNeighbours(t *testing.T) {
	if !*thorough {
		t.Skip(".ci/checks/ptx runs this")
	}
	eachGPU(t, func(t *testing.T, b gpuBench) {
		a := attention{dtype: ir.F16, heads: 1, group: 2, queries: 264, keys: 264, width: 16, values: 16, causal: true}
		m, want := a.compile(t, b.to)
		want.run(ir.Model)
		rounds := map[int]codegen.Schedules{}
		for i, kernel := range m.Kernels {
			if kernel.Nest != ir.NestChain {
				continue
			}
			for n, s := range codegen.Neighbours(kernel, b.to, want.program.Kernels[i].Schedule) {
				if rounds[n] == nil {
					rounds[n] = codegen.Schedules{}
				}
				rounds[n][kernel.Name] = s
			}
		}
		if len(rounds) < 3 {
			t.Fatalf("the chains have only these neighbours: %+v", rounds)
		}
		for _, schedules := range rounds {
			x := newScheduledMachine(t, m, want.program, b.to, schedules)
			x.run(ir.Model)
			for _, g := range resultsOf(m) {
				agree(t, fmt.Sprintf("%+v: %v", schedules, g), x.tensor(g.Role, g.Name), want.tensor(g.Role, g.Name), 0)
			}
		}
	})
}

func randomAttention(numbers *rand.Rand) attention {
	pick := func(choices ...int) int { return choices[numbers.IntN(len(choices))] }
	length := func() int { return pick(16, 17, 32, 40, 63, 64, 65, 100, 128, 131, 192, 264) }
	width := func() int { return pick(2, 8, 13, 16, 32, 40, 64, 64, 80, 96, 128) }
	a := attention{dtype: []ir.DType{ir.BF16, ir.F16, ir.F32}[numbers.IntN(3)], heads: pick(1, 2), group: pick(1, 1, 2),
		queries: length(), width: width(), causal: pick(0, 1) == 1, drops: pick(0, 0, 1) == 1,
		mask: mask(numbers.IntN(int(masks))), keysTransposed: pick(0, 0, 0, 1) == 1}
	a.keys, a.values = pick(a.queries, length()), pick(a.width, a.width, width())
	return a
}

// Between them these chains are fed in every way. Those that lag are an attention, and the others have a value for each key.
func TestRemovingAnyBarrierOrWaitFromAChainTraps(t *testing.T) {
	for name, c := range map[string]struct {
		sm            string
		dtype         ir.DType
		warps, stages int
		persistent    bool
	}{
		"one stage":               {"sm_80", ir.BF16, 1, 1, false},
		"A through shared memory": {"sm_89", ir.F32, 1, 2, false},
		"lagging":                 {"sm_90a", ir.F16, 4, 3, false},
		"persistent":              {"sm_90a", ir.BF16, 4, 2, true},
		"ping-pong":               {"sm_90a", ir.BF16, 8, 3, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const keys = 3*32 + 8
			b, batch, width := newGPUBench(t, c.sm), 1, 6 // which passes through registers
			if c.persistent {
				batch, width = 2, 8
			}
			matrices := func(rows, columns int) *ir.Value { return b.integers(c.dtype, batch, rows, columns) }
			transient := func(width int) *ir.Value {
				product := b.MatMul(matrices(16, width), b.SwapAxes(matrices(keys, width), 1, 2))
				product.Transient = true
				return product
			}
			if c.stages > 2 {
				b.result("product", b.Attention(matrices(16, 8), matrices(keys, 8), matrices(keys, width), nil, ir.Attrs{Scale: 0.1}))
			} else {
				scores := b.Sub(b.Add(transient(8), b.integers(ir.F32, batch, 1, keys)), transient(width))
				largest := b.Reduce(ir.OpReduceMax, scores, 2)
				b.result("product", b.Sub(b.MatMul(b.Cast(scores, c.dtype), matrices(keys, 8)), largest))
			}
			want := interpret(t, b.Module, interp.State{}, ir.Model).Get(b.Module.Global(ir.Output, "product"))
			p, err := passes.RunOnly(b.Module, passes.Job{Target: b.to}, "attention", "decompose", "simplify", "fuse", "memory")
			if check(t, err); len(b.Module.Kernels) != 1 {
				t.Fatalf("the sums are in %d kernels", len(b.Module.Kernels))
			}
			x := newScheduledMachine(t, b.Module, p, b.to, codegen.Schedules{b.Module.Kernels[0].Name: {
				Lanes: 2, Warps: c.warps, TileRows: 16 * c.warps, TileColumns: 32, Stages: c.stages, Persistent: c.persistent, PingPong: c.warps == 8,
			}})
			x.run(ir.Model)
			agree(t, "the product", x.tensor(ir.Output, "product"), want, map[bool]float64{true: 0x1p-6}[c.stages > 2])
			x.removeEachSynchronisation(t, 4)
		})
	}
}

// attendToItself is long enough for a GPU to fuse, with whatever a random graph puts before and after it.
func attendToItself(g *graph, x *ir.Value) *ir.Value {
	if x.Rank() < 2 {
		x = g.Reshape(x, 1, x.Size())
	}
	length := max(x.Dim(-2), 17)
	if x.Size()/x.Dim(-2)*length > largest || x.Dim(-1) > 128 || length > 128 {
		return x
	}
	x = g.Frame(x, -2, 0, length)
	attrs := ir.Attrs{Scale: 1 / float64(x.Dim(-1)), Causal: g.choose(2) == 1, Rate: 0.2 * float64(g.choose(2))}
	var bias *ir.Value
	if g.choose(2) == 1 {
		bias = g.Op(ir.OpSin, g.load([]ir.Role{ir.Param, ir.Buffer}[g.choose(2)], g.noise(ir.Shape{length, length}[g.choose(2):])))
	}
	return g.Attention(x, g.Add(x, g.partner(x)), g.Op(ir.OpSin, x), bias, attrs)
}
