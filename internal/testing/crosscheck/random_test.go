package crosscheck

import (
	"flag"
	"hash/crc32"
	"math"
	"slices"
	"strconv"
	"testing"

	"pgregory.net/rapid"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/passes/strategy"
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

// timesChecks gives a test of cheap cases so many for each of -rapid.checks. rapid has only that one setting,
// so no test that calls this may be parallel to another.
func timesChecks(t *testing.T, factor int) {
	checks := flag.Lookup("rapid.checks").Value
	usual := checks.(flag.Getter).Get().(int)
	check(t, checks.Set(strconv.Itoa(factor*usual)))
	t.Cleanup(func() { check(t, checks.Set(strconv.Itoa(usual))) })
}

// eachGraph checks random graphs. One seed serves all tests and targets, so it first skips ahead to graphs of their own.
func eachGraph(t *testing.T, test func(t *rapid.T, g *graph, loss *ir.Value)) {
	skip := int(crc32.ChecksumIEEE([]byte(t.Name())) % 1000)
	rapid.Check(t, func(t *rapid.T) {
		rapid.Map(rapid.SliceOfN(rapid.Bool(), skip, skip), func(draws []bool) int { return len(draws) }).Draw(t, "skipped")
		g, loss := newGraph(t, ir.F32)
		t.Log(g.Module.Outline())
		test(t, g, loss)
	})
}

func (x *machine) compare(m *ir.Module, state interp.State, role ir.Role, tolerance float64) {
	for _, global := range m.WithRole(role) {
		agree(x.t, global.String(), x.tensor(role, global.Name), state.Get(global), tolerance)
	}
}

func (g *graph) gradientTolerance() float64 {
	if g.rounds { // a cotangent near a tie may round the other way
		return 0x1p-6
	}
	return 1e-4
}

// The whole compiler, from the model to machine code. It is the slowest, so the next two tests each take a half of it.
func TestCompiledStepAgreesWithInterpreter(t *testing.T) {
	eachTarget(t, func(t *testing.T, to target.Target) {
		eachGraph(t, func(t *rapid.T, g *graph, loss *ir.Value) {
			checkStep(t, g, loss, to, roundTrips(t), func(m *ir.Module, p *program.Program) *machine { return newMachine(t, m, p, to) })
		})
	})
}

// Every pass, with the kernels interpreted in the memory that was planned for them.
func TestPassesAgreeWithInterpreter(t *testing.T) {
	timesChecks(t, 40)
	eachOf(t, []string{"avx2", "sm_80"}, func(t *testing.T, to target.Target) {
		eachGraph(t, func(t *rapid.T, g *graph, loss *ir.Value) {
			checkStep(t, g, loss, to, nil, func(m *ir.Module, p *program.Program) *machine { return newInterpreter(t, m, p) })
		})
	})
}

// Fusion and code generation, for one forward and backward pass. The optimizer's kernels hardly differ between graphs.
func TestKernelsAgreeWithInterpreter(t *testing.T) {
	timesChecks(t, 10)
	eachWideTarget(t, func(t *testing.T, to target.Target) {
		eachGraph(t, func(t *rapid.T, g *graph, loss *ir.Value) {
			m, job := g.Module, passes.Job{Strategy: strategy.Strategy{GradType: ir.F32}, Target: to}
			g.Store(m.Declare(ir.Control, "objective", loss.Type), loss)
			_, err := passes.RunOnly(m, job, "autodiff")
			check(t, err)
			plain := m.Clone()
			p, err := passes.RunOnly(m, job, "decompose", "simplify", "split-k", "chunk", "fuse", "memory")
			check(t, err)
			x, state := newMachine(t, m, p, to), interpret(t, plain, interp.State{}, ir.Model)
			x.run(ir.Model)
			x.compare(plain, state, ir.Buffer, 1e-5)
			x.compare(plain, state, ir.Grad, g.gradientTolerance())
		})
	})
}

// checkStep takes one optimizer step over two micro-batches.
func checkStep(t *rapid.T, g *graph, loss *ir.Value, to target.Target, afterPass func(string, *ir.Module), load func(*ir.Module, *program.Program) *machine) {
	m := g.Module
	g.Store(m.Declare(ir.Output, "loss", loss.Type), loss)
	original := m.Clone()

	job := passes.Job{Strategy: strategy.Strategy{Ranks: 2, MicroBatch: 1, Accumulation: 1, Precision: ir.F32, GradType: ir.F32, Clip: 1,
		Reduction: strategy.Reduction{Wire: ir.F32, Predivide: 1, BucketBytes: 1000},
		Optimizer: strategy.Optimizer{Algorithm: strategy.SGD, Momentum: 0.5}}}
	whole := m.Clone() // with none of the passes that must change no value
	_, err := passes.RunOnly(whole, job, "loss", "autodiff", "optimizer")
	check(t, err)
	job.Target, job.After = to, afterPass
	p, err := passes.Run(m, job)
	check(t, err)
	x := load(m, p)

	x.run("forward", "backward.no_sync", "forward", "backward")
	x.compare(original, interpret(t, original, interp.State{}, ir.Model), ir.Buffer, 1e-5)
	state := interpret(t, whole, interp.State{}, ir.Model, ir.Model)
	x.compare(whole, state, ir.Grad, g.gradientTolerance())

	lr := whole.Global(ir.Control, "lr")
	state[lr] = ir.TensorOf(lr.Type, 0.5)
	x.tensor(ir.Control, "lr").SetFloat(0, 0.5)
	x.run("update")
	interpret(t, whole, state, "update")
	x.compare(whole, state, ir.Param, g.gradientTolerance())
	x.compare(whole, state, ir.Grad, 0)
}

func TestGradientsAgreeWithFiniteDifferences(t *testing.T) {
	timesChecks(t, 100)
	rapid.Check(t, checkGradients)
}

// checkGradients works in float64, where a central difference is good to many digits.
func checkGradients(t *rapid.T) {
	g, loss := newGraph(t, ir.F64)
	model := g.Module
	objective := model.Declare(ir.Control, "objective", loss.Type)
	g.Store(objective, loss)
	derived := model.Clone()
	_, err := passes.RunOnly(derived, passes.Job{Strategy: strategy.Strategy{GradType: ir.F64}}, "autodiff")
	check(t, err)
	gradients := interpret(t, derived, interp.State{}, ir.Model)

	const h = 1e-6
	for _, p := range model.WithRole(ir.Param) {
		direction := g.noise(p.Shape)
		lossAt := func(distance float64) float64 {
			moved := &ir.Tensor{Type: p.Type, Data: slices.Clone(p.Literal().Data)}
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
