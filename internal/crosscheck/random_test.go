package crosscheck

import (
	"math"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/interp"
	"github.com/dscc-dev/dscc/ir/target"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/passes/config"
)

// agree compares within a share of the largest element, or of 1.
func agree(t tester, what string, got, want *ir.Tensor, tolerance float64) {
	t.Helper()
	scale := 1.0
	for _, x := range want.Floats() {
		scale = max(scale, math.Abs(x))
	}
	for i, x := range want.Floats() {
		if !(math.Abs(got.Float(i)-x) <= tolerance*scale) {
			t.Fatalf("%s, element %d of %v: got %v, want %v", what, i, want.Type, got.Float(i), x)
		}
	}
}

func interpret(t tester, m *ir.Module, state interp.State, funcs ...string) interp.State {
	for _, name := range funcs {
		check(t, state.Run(m, name))
	}
	return state
}

// roundTrips checks the text after each pass that changes it.
func roundTrips(t tester) func(pass string, m *ir.Module) {
	last := ""
	return func(pass string, m *ir.Module) {
		if text := m.String(); text != last {
			parsed, err := ir.Parse(text)
			if check(t, err); parsed.String() != text {
				t.Fatalf("after %s, the text does not round-trip", pass)
			}
			last = text
		}
	}
}

func TestCompiledStepAgreesWithInterpreter(t *testing.T) {
	eachTarget(t, func(t *testing.T, to target.Target) {
		rapid.Check(t, func(t *rapid.T) {
			// One seed serves all targets; this gives each its own graphs.
			offset := len(to.String()) + to.Processors
			rapid.SliceOfN(rapid.Uint64(), offset, offset).Draw(t, "offset")
			g, loss := newGraph(t, ir.F32)
			m := g.Module
			g.Store(m.Declare(ir.Output, "loss", loss.Type), loss)
			t.Log(m.Outline())
			original := m.Clone()

			job := passes.Job{Config: config.Config{Ranks: 2, MicroBatch: 1, Accumulation: 1, Precision: ir.F32, GradType: ir.F32, Clip: 1,
				Reduction: config.Reduction{Wire: ir.F32, Predivide: 1, BucketBytes: 1000},
				Optimizer: config.Optimizer{Algorithm: config.SGD, Momentum: 0.5}}}
			whole := m.Clone() // with none of the passes that must change no value
			_, err := passes.RunOnly(whole, job, "loss", "autodiff", "optimizer")
			check(t, err)
			job.Target, job.After = to, roundTrips(t)
			p, err := passes.Run(m, job)
			check(t, err)
			x := newMachine(t, m, p, to)
			compare := func(m *ir.Module, state interp.State, role ir.Role, tolerance float64) {
				for _, global := range m.WithRole(role) {
					agree(t, global.String(), x.tensor(role, global.Name), state.Get(global), tolerance)
				}
			}

			x.run("forward", "backward.no_sync", "forward", "backward")
			compare(original, interpret(t, original, interp.State{}, ir.Model), ir.Buffer, 1e-5)
			tolerance := 1e-4
			if g.rounds { // a cotangent near a tie may round the other way
				tolerance = 0x1p-6
			}
			state := interpret(t, whole, interp.State{}, ir.Model, ir.Model)
			compare(whole, state, ir.Grad, tolerance)

			lr := whole.Global(ir.Control, "lr")
			state[lr] = ir.TensorOf(lr.Type, 0.5)
			x.tensor(ir.Control, "lr").SetFloat(0, 0.5)
			x.run("update")
			interpret(t, whole, state, "update")
			compare(whole, state, ir.Param, tolerance)
			compare(whole, state, ir.Grad, 0)
		})
	})
}

func TestGradientsAgreeWithFiniteDifferences(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		for range 50 { // these need no LLVM, so many more fit in the time
			checkGradients(t)
		}
	})
}

// checkGradients works in float64, where a central difference is good to many digits.
func checkGradients(t *rapid.T) {
	g, loss := newGraph(t, ir.F64)
	model := g.Module
	objective := model.Declare(ir.Control, "objective", loss.Type)
	g.Store(objective, loss)
	derived := model.Clone()
	_, err := passes.RunOnly(derived, passes.Job{Config: config.Config{GradType: ir.F64}}, "autodiff")
	check(t, err)
	gradients := interpret(t, derived, interp.State{}, ir.Model)

	const h = 1e-6
	for _, p := range model.WithRole(ir.Param) {
		direction := g.noise(p.Shape)
		lossAt := func(distance float64) float64 {
			moved := &ir.Tensor{Type: p.Type, Data: slices.Clone(p.Init.Data)}
			for i := range p.Size() {
				moved.SetFloat(i, moved.Float(i)+distance*direction.Float(i))
			}
			return interpret(t, model, interp.State{p: moved}, ir.Model)[objective].Float(0)
		}
		want, got := (lossAt(h)-lossAt(-h))/(2*h), 0.0
		if grad := derived.Global(ir.Grad, p.Name); grad != nil {
			for i, x := range gradients[grad].Floats() {
				got += x * direction.Float(i)
			}
		}
		if !(math.Abs(got-want) <= 1e-5*(1+math.Abs(want))) {
			t.Fatalf("the slope along %v is %v by autodiff and %v by differences, in\n%s", p, got, want, model.Outline())
		}
	}
}
