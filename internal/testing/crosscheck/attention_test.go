package crosscheck

import (
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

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
	masks
)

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
	case trainedBias:
		bias = param("bias", noise(a.queries, a.keys))
	}
	attrs := ir.Attrs{Scale: 1 / math.Sqrt(float64(a.width)), Causal: a.causal, Safe: a.mask == blindQuery}
	if a.drops {
		attrs.Rate = 0.25
	}
	y := b.Attention(q, grouped(k), grouped(v), bias, attrs)
	y = b.SwapAxes(b.Cast(b.Cast(y, a.dtype), y.DType), 0, 1)
	b.result("y", y)
	b.Store(b.Module.Declare(ir.Control, "objective", ir.TypeOf(y.DType)), b.Total(b.Mul(y, b.given(noise(y.Shape...)))))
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
	exact := a
	exact.dtype = ir.F64
	reference := exact.build()
	_, err := passes.RunOnly(reference, passes.Job{Strategy: strategy.Strategy{GradType: ir.F64}}, "autodiff")
	check(t, err)
	want := interpret(t, reference, interp.State{}, ir.Model)

	m, x := a.compile(t, to)
	if !slices.ContainsFunc(m.Kernels, func(k *ir.Func) bool { return k.Nest == ir.NestChain }) {
		t.Fatalf("%+v has no chain", a)
	}
	x.run(ir.Model)
	tolerance := map[ir.DType]float64{ir.BF16: 0x1p-6, ir.F16: 0x1p-9, ir.F32: 2e-6}[a.dtype]
	for _, g := range slices.Concat(reference.WithRole(ir.Output), reference.WithRole(ir.Grad)) {
		agree(t, fmt.Sprintf("%+v: %v", a, g), x.tensor(g.Role, g.Name), want[g], tolerance)
	}
	return x
}

// Between them these take each way of tiling and of fetching, on each kind of cores.
var attentions = map[string][]attention{
	"sm_80": {
		{dtype: ir.BF16, heads: 1, group: 2, queries: 80, keys: 80, width: 64, values: 64, causal: true},
		{dtype: ir.F16, heads: 1, group: 1, queries: 19, keys: 71, width: 80, values: 128, drops: true, mask: blindQuery},
	},
	"sm_89": {
		{dtype: ir.F32, heads: 1, group: 1, queries: 20, keys: 70, width: 8, values: 8, causal: true, drops: true, mask: lowPadding},
		{dtype: ir.F32, heads: 1, group: 1, queries: 35, keys: 35, width: 128, values: 128, mask: trainedBias},
	},
	"sm_90a": {
		{dtype: ir.BF16, heads: 1, group: 1, queries: 70, keys: 70, width: 128, values: 128, causal: true, mask: padding},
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

func randomAttention(numbers *rand.Rand) attention {
	pick := func(choices ...int) int { return choices[numbers.IntN(len(choices))] }
	length := func() int { return pick(16, 17, 32, 40, 63, 64, 65, 100, 128, 131, 192) }
	width := func() int { return pick(2, 8, 13, 16, 32, 40, 64, 64, 80, 96, 128) }
	a := attention{dtype: []ir.DType{ir.BF16, ir.F16, ir.F32}[numbers.IntN(3)], heads: pick(1, 2), group: pick(1, 1, 2),
		queries: length(), width: width(), causal: pick(0, 1) == 1, drops: pick(0, 0, 1) == 1,
		mask: mask(numbers.IntN(int(masks))), keysTransposed: pick(0, 0, 0, 1) == 1}
	a.keys, a.values = pick(a.queries, length()), pick(a.width, a.width, width())
	return a
}

// The chains have room for only one stage; an A that passes through shared memory; and operands that pass through registers.
func TestRemovingAnyBarrierOrWaitFromAChainTraps(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		c := map[string]attention{
			"sm_80":  {dtype: ir.BF16, keys: 72, width: 128, values: 128},
			"sm_89":  {dtype: ir.F32, keys: 72, width: 8, values: 128},
			"sm_90a": {dtype: ir.F16, keys: 136, width: 6, values: 8},
		}[b.to.SM]
		transient := func() *ir.Value {
			product := b.MatMul(b.matrices(c.dtype, false, 1, 16, c.width), b.matrices(c.dtype, true, 1, c.width, c.keys))
			product.Transient = true
			return product
		}
		scores := transient()
		if c.width == 128 {
			scores = b.Sub(scores, transient())
		}
		largest := b.Reduce(ir.OpReduceMax, scores, 2)
		b.result("product", b.Sub(b.MatMul(b.Cast(scores, c.dtype), b.matrices(c.dtype, false, 1, c.keys, c.values)), largest))
		x := b.check()
		if len(x.program.Kernels) != 1 {
			t.Fatalf("the sums are in %d kernels", len(x.program.Kernels))
		}
		x.removeEachSynchronisation(t, 6)
	})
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
