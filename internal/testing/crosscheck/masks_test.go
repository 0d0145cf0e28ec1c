package crosscheck

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// formula is a mask as transformers spells it: conditions on positions and on the data, which choose between zero and a fill.
type formula struct {
	causal, strict           bool // the second hides a query's own key too, and so is not causal
	padded, windowed, packed bool
	fill                     float64
	replaces                 bool // each condition puts the fill in place of scores, as masked_fill does
	sharesScores             bool // with a second attention that has no mask
}

var formulas = []formula{
	{causal: true, fill: -math.MaxFloat32},
	{causal: true, padded: true, fill: math.Inf(-1)},
	{causal: true, padded: true, fill: -math.MaxFloat32}, // whose first queries see no key, and so weigh all alike
	{causal: true, strict: true, fill: -math.MaxFloat32},
	{causal: true, windowed: true, fill: math.Inf(-1), sharesScores: true},
	{packed: true, fill: -math.MaxFloat32},
	{causal: true, padded: true, fill: -1e9, replaces: true},
	{causal: true, fill: -1e9, replaces: true},
	{padded: true, fill: -1e20, replaces: true},
}

func (f formula) build(length int) *ir.Module {
	const width = 4
	b, numbers := newBench(), rand.New(rand.NewPCG(21, 22))
	param := func(name string) *ir.Value {
		x := ir.NewTensor(ir.TypeOf(ir.F32, length, width))
		for i := range x.Size() {
			x.SetFloat(i, numbers.NormFloat64())
		}
		g := b.Module.Declare(ir.Param, name, x.Type)
		g.Init = x
		return b.Load(g)
	}
	segments := ir.NewTensor(ir.TypeOf(ir.I64, length)) // of which the first is padding
	for i := range length {
		segments.SetInt(i, int64(i+30)/37)
	}
	segment := b.given(segments)
	key, query := b.Iota(ir.TypeOf(ir.I64, length), 0), b.Iota(ir.TypeOf(ir.I64, length, 1), 0)
	var conditions []*ir.Value
	require := func(wanted bool, op ir.Op, x, y *ir.Value) {
		if wanted {
			conditions = append(conditions, b.Op(op, x, y))
		}
	}
	require(f.causal, map[bool]ir.Op{false: ir.OpLe, true: ir.OpLt}[f.strict], key, query)
	require(f.padded, ir.OpNe, segment, b.Like(segment, 0))
	require(f.windowed, ir.OpLt, b.Sub(query, b.Like(query, 20)), key)
	require(f.packed, ir.OpEq, segment, b.Reshape(segment, length, 1))

	q, k, v := param("q"), param("k"), param("v")
	attrs, fill := ir.Attrs{Scale: 0.5, Safe: true}, b.Like(q, f.fill)
	visible, scores := conditions[0], b.Scale(b.MatMul(q, b.SwapAxes(k, 0, 1)), attrs.Scale)
	for _, cond := range conditions {
		visible, scores = b.Op(ir.OpAnd, visible, cond), b.Select(b.Op(ir.OpNot, cond), fill, scores)
	}
	y := b.Attention(q, k, v, b.Select(visible, b.Like(q, 0), fill), attrs)
	if f.replaces {
		y = b.MatMul(b.Softmax(scores), v)
	}
	if f.sharesScores {
		y = b.Add(y, b.Attention(q, k, v, nil, attrs))
	}
	b.Store(b.Module.Declare(ir.Control, "objective", ir.TypeOf(ir.F32)), b.Total(b.Mul(y, b.Op(ir.OpSin, v))))
	return b.Module
}

func (f formula) compile(t *testing.T, length int, to target.Target) (*ir.Module, *program.Program) {
	m := f.build(length)
	p, err := passes.RunOnly(m, passes.Job{Target: to, Strategy: strategy.Strategy{GradType: ir.F32}},
		"fold", "composites", "attention", "autodiff", "decompose", "simplify", "fuse", "memory")
	check(t, err)
	return m, p
}

func TestMasksAsFormulas(t *testing.T) { checkFormulas(t, target.Host()) }

func TestGPUAttentionWithMasksAsFormulas(t *testing.T) {
	if !*thorough {
		t.Skip(".ci/checks/ptx runs this")
	}
	checkFormulas(t, newGPUBench(t, "sm_80").to)
}

func checkFormulas(t *testing.T, to target.Target) {
	const length = 150
	for _, f := range formulas {
		reference := f.build(length)
		_, err := passes.RunOnly(reference, passes.Job{Strategy: strategy.Strategy{GradType: ir.F32}}, "autodiff")
		check(t, err)
		want := interpret(t, reference, interp.State{}, ir.Model)
		m, p := f.compile(t, length, to)
		x := newMachine(t, m, p, to)
		x.run(ir.Model)
		for _, g := range reference.WithRole(ir.Grad) {
			agree(t, fmt.Sprintf("%+v: %v", f, g), x.tensor(g.Role, g.Name), want[g], 2e-6)
		}
	}
}

func TestMaskedAttentionTakesLinearMemory(t *testing.T) {
	eachOf(t, []string{"avx2", "sm_90a"}, func(t *testing.T, to target.Target) {
		for _, f := range formulas {
			_, short := f.compile(t, 1024, to)
			m, long := f.compile(t, 16384, to)
			if long.ArenaBytes > 16*short.ArenaBytes {
				t.Errorf("%+v takes %d bytes at 1,024 tokens, and %d at 16,384", f, short.ArenaBytes, long.ArenaBytes)
			}
			if i := slices.IndexFunc(m.Globals, func(g *ir.Global) bool { return g.Size() > 16*16384 }); i >= 0 {
				t.Errorf("%+v is folded into %v", f, m.Globals[i])
			}
		}
	})
}
