package crosscheck

import (
	"math/rand/v2"
	"testing"

	"pgregory.net/rapid"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// This holds every op's sharding rule to its meaning, in float64, on graphs that are no sensible model.
func TestPartitionedGraphsAgreeWithWholeOnes(t *testing.T) {
	timesChecks(t, 60)
	rapid.Check(t, func(t *rapid.T) {
		g, loss := newGraph(t, ir.F64)
		g.Store(g.Module.Declare(ir.Control, "objective", loss.Type), loss)
		first := g.values[0]
		g.Func.Edit(g.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			if v != first {
				return nil
			}
			data := g.Module.Declare(ir.Input, "x", v.Type)
			data.Init = g.noise(v.Shape)
			return b.Mul(b.Load(data), b.Emit(*v))
		})
		t.Log(g.Module.Outline())
		tolerance := 1e-9
		if g.rounds {
			tolerance = g.gradientTolerance()
		}
		agreeWhenSplit(t, g.Module, strategy.Splits{Tensor: 1 + g.choose(4), Sequence: 1 + g.choose(3)}, tolerance)
	})
}

// Weight normalization, a Snake activation and cosine attention all divide by what is zero in an uneven split's padding.
func TestPaddingMeetsNoPole(t *testing.T) {
	for _, pole := range []func(g *graph, x *ir.Value) *ir.Value{
		func(g *graph, x *ir.Value) *ir.Value { return g.Div(g.Like(x, 1), x) },
		func(g *graph, x *ir.Value) *ir.Value { return g.Op(ir.OpLog, x) },
		func(g *graph, x *ir.Value) *ir.Value { return g.Op(ir.OpSqrt, x) },
		func(g *graph, x *ir.Value) *ir.Value { return g.Op(ir.OpPow, x, g.Like(x, -0.5)) },
		func(g *graph, x *ir.Value) *ir.Value { // of each head of four, with no epsilon
			return g.Reshape(g.Op(ir.OpLayerNorm, g.Reshape(x, x.Dim(0), x.Dim(1)/4, 4)), x.Shape...)
		},
	} {
		g := &graph{Builder: (&ir.Module{}).NewFunc(ir.Model), dtype: ir.F64, numbers: rand.New(rand.NewPCG(1, 0))}
		first, scale := g.param(3, 20), g.param()
		bend := func(x *ir.Value) *ir.Value { return g.Mul(scale, pole(g, g.Mul(x, x))) }
		hidden := bend(g.MatMul(g.load(ir.Input, g.noise(ir.Shape{2, 3})), bend(first)))
		loss := g.Total(g.MatMul(hidden, bend(g.param(20, 4))))
		g.Store(g.Module.Declare(ir.Control, "objective", loss.Type), loss)
		if agreeWhenSplit(t, g.Module, strategy.Splits{Tensor: 3}, 1e-9).Global(ir.Param, first.Global.Name).Split == nil {
			t.Fatal("nothing was split")
		}
	}
}

// agreeWhenSplit compares the buffers and gradients of a partitioned model, which it returns, with those of the whole one.
func agreeWhenSplit(t tester, model *ir.Module, splits strategy.Splits, tolerance float64) *ir.Module {
	run := func(splits strategy.Splits) (*ir.Module, []interp.State) {
		m := model.Clone()
		s := strategy.Strategy{Ranks: splits.Ranks(), Splits: splits, MicroBatch: m.WithRole(ir.Input)[0].Shape[0], GradType: ir.F64}
		_, err := passes.RunOnly(m, passes.Job{Strategy: s, After: roundTrips(t)}, "partition", "autodiff", "decompose")
		check(t, err)
		return m, inLockstep(m, s.Mesh())
	}
	whole, alone := run(strategy.Splits{})
	split, ranks := run(splits)
	for _, want := range whole.WithRole(ir.Buffer) {
		for _, state := range ranks {
			agree(t, want.String(), state.Get(split.Global(ir.Buffer, want.Name)), alone[0].Get(want), tolerance)
		}
	}
	for _, want := range whole.WithRole(ir.Grad) {
		part, sum := split.Global(ir.Grad, want.Name), ir.NewTensor(want.Type)
		for rank, state := range ranks {
			eachElement(split.Mesh, part, rank, func(at, local int) { sum.SetFloat(at, sum.Float(at)+state.Get(part).Float(local)) })
		}
		agree(t, want.String(), sum, alone[0].Get(want), tolerance)
	}
	return split
}

// eachElement visits the places, in the whole and in the shard, of what a rank holds of a global.
func eachElement(mesh *ir.Mesh, g *ir.Global, rank int, visit func(at, local int)) {
	for s := range mesh.Slices(g.Sharding, g.Shape, rank) {
		for i := range s.Len {
			visit(s.Whole+i, s.Local+i)
		}
	}
}

// inLockstep interprets @model on all the ranks of a mesh, one op at a time, and returns what each stores.
func inLockstep(m *ir.Module, declared *ir.Mesh) []interp.State {
	mesh := declared
	if m.Mesh != nil {
		mesh = m.Mesh
	}
	states, values := make([]interp.State, mesh.Ranks()), map[*ir.Value][]*ir.Tensor{}
	for rank := range states {
		states[rank] = interp.State{}
	}
	for _, v := range m.Func(ir.Model).Values {
		for rank := 0; rank < len(states) && v.Op.Class() != ir.Collective && v.Op != ir.OpWait; rank++ {
			var operands []*ir.Tensor
			for _, x := range v.Operands() {
				operands = append(operands, values[x][rank])
			}
			switch v.Op {
			case ir.OpLoad:
				values[v] = append(values[v], firstValue(mesh, v.Global, rank))
			case ir.OpStore:
				states[rank][v.Global] = operands[0]
			case ir.OpResult:
				values[v] = append(values[v], communicate(mesh, v, values[v.Operands()[0]], rank))
			default:
				values[v] = append(values[v], interp.Apply(v, operands...))
			}
		}
	}
	return states
}

func firstValue(mesh *ir.Mesh, g *ir.Global, rank int) *ir.Tensor {
	if g.Role == ir.Control && g.Name == ir.Rank {
		return ir.TensorOf(g.Type, rank)
	}
	t := ir.NewTensor(g.Type)
	if whole := g.Literal(); whole != nil {
		eachElement(mesh, g, rank, func(at, local int) { copy(t.Element(local), whole.Element(at)) })
	}
	return t
}

// communicate is a rank's result of a collective, given every rank's operand.
func communicate(mesh *ir.Mesh, result *ir.Value, operands []*ir.Tensor, rank int) *ir.Tensor {
	start, out := result.Collective(), ir.NewTensor(result.Type)
	members, own := mesh.Members(start.Group, rank), mesh.Index(start.Group, rank)
	for from, member := range members {
		x, first, to, n := operands[member], 0, 0, out.Size()
		switch start.Op {
		case ir.OpReduceScatter:
			first = own * n
		case ir.OpAllGather:
			to, n = from*x.Size(), x.Size()
		case ir.OpAllToAll:
			n /= len(members)
			first, to = own*n, from*n
		}
		for i := range n {
			out.SetFloat(to+i, out.Float(to+i)+x.Float(first+i))
		}
	}
	return out
}
