package crosscheck

import (
	"fmt"
	"math"
	"math/rand/v2"
	"path"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// head is a language model with nothing between its embedding and its output projection.
type head struct {
	precision          ir.DType
	rows               int
	tied, biased, caps bool // the last squashes the logits, as Gemma does
	frozen             bool
}

const headClasses, paddedClasses, headWidth = 1027, 1088, 6

func (h head) build() (*ir.Module, passes.Job) {
	b, numbers := newBench(), rand.New(rand.NewPCG(17, 18))
	param := func(name string, shape ...int) *ir.Value {
		g := b.Module.Declare(ir.Param, name, ir.TypeOf(ir.F32, shape...))
		init := ir.NewTensor(g.Type)
		for i := range init.Size() {
			init.SetFloat(i, numbers.NormFloat64())
		}
		g.Init, g.Frozen = init, h.frozen && name == "projection"
		return b.Load(g)
	}
	table := param("table", headClasses, headWidth)
	weight := b.SwapAxes(table, 0, 1)
	if !h.tied {
		weight = param("projection", headWidth, headClasses)
	}
	logits := b.MatMul(b.Op(ir.OpSin, b.Gather(table, b.Load(b.Module.Declare(ir.Input, "ids", ir.TypeOf(ir.I64, 1, h.rows))))), weight)
	if h.biased {
		logits = b.Add(logits, param("bias", headClasses))
	}
	if h.caps {
		logits = b.Scale(b.Op(ir.OpTanh, b.Scale(logits, 0.25)), 4)
	}
	b.result("logits", logits)
	return b.Module, passes.Job{Loss: passes.CausalLM, LossOnly: true, Strategy: strategy.Strategy{Ranks: 1, MicroBatch: 1, Accumulation: 1,
		Precision: h.precision, GradType: ir.F32, Optimizer: strategy.Optimizer{Algorithm: strategy.SGD}}}
}

// check compares the loss and the gradients with those of the whole logits, for labels of which more and more are ignored.
func (h head) check(t *testing.T, to target.Target) {
	m, job := h.build()
	whole := m.Clone()
	_, err := passes.RunOnly(whole, job, "precision", "loss", "autodiff", "optimizer")
	check(t, err)
	job.Target, job.After = to, roundTrips(t)
	p, err := passes.Run(m, job)
	check(t, err)
	for _, k := range m.Kernels {
		if k.Domain.Size() >= h.rows*headClasses && h.rows > to.Logits().MaxRows {
			t.Fatalf("%+v: %s works on all the logits, %v", h, k.Name, k.Domain)
		}
	}
	x, numbers := newMachine(t, m, p, to), rand.New(rand.NewPCG(19, 20))
	shares := []float64{1, 0.3, 0}
	if to.IsGPU() {
		if h.checkFused(t, x, m); !*thorough { // the interpreter of PTX is slow
			shares = []float64{0.7}
		}
	}
	for _, counted := range shares {
		state := interp.State{}
		set := func(role ir.Role, name string, element func() int) {
			g := whole.Global(role, name)
			state[g] = ir.NewTensor(g.Type)
			for i := range g.Size() {
				state[g].SetInt(i, int64(element()))
			}
			copy(x.tensor(role, name).Data, state[g].Data)
		}
		set(ir.Control, program.Samples, func() int { return 1 })
		set(ir.Input, "ids", func() int { return numbers.IntN(headClasses) })
		set(ir.Input, passes.Labels, func() int {
			if numbers.Float64() >= counted {
				return ir.IgnoreLabel
			}
			return numbers.IntN(headClasses)
		})
		interpret(t, whole, state, "load", ir.Model)
		for _, routines := range [][]string{{"load", "clear", "evaluate"}, {"forward", "backward"}} {
			x.run(routines...)
			agree(t, fmt.Sprint(h, routines), x.tensor(ir.Control, program.Loss), state[whole.Global(ir.Control, program.Loss)], 1e-4)
		}
		for _, g := range whole.WithRole(ir.Grad) {
			got, want := x.tensor(ir.Grad, g.Name).Floats(), state[g].Floats()
			largest := max(slices.Max(want), -slices.Min(want))
			for i := range want {
				if !(math.Abs(got[i]-want[i]) <= map[ir.DType]float64{ir.F32: 1e-5, ir.BF16: 0x1p-7}[h.precision]*largest) {
					t.Fatalf("%+v with %v of the labels: element %d of %v is %v, want %v", h, counted, i, g, got[i], want[i])
				}
			}
		}
	}
}

func TestLogitsInChunks(t *testing.T) {
	heads := []head{
		{precision: ir.BF16, rows: 1100, tied: true},
		{precision: ir.F32, rows: 530, biased: true, caps: true},
		{precision: ir.BF16, rows: 600, biased: true, frozen: true},
		{precision: ir.BF16, rows: 37, caps: true},
	}
	eachCPU(t, func(t *testing.T, to target.Target) {
		for i, h := range heads {
			if *thorough || i%2 == slices.Index(targetNames, path.Base(t.Name()))%2 {
				h.check(t, to)
			}
		}
	})
}

// checkFused requires that in training each chunk's logits are written once, and then read and overwritten by one kernel, in whole pieces.
func (h head) checkFused(t *testing.T, x *machine, m *ir.Module) {
	var products, losses int
	for _, in := range slices.Concat(x.program.Routine("forward").Instrs, x.program.Routine("backward").Instrs) {
		if in.Op != ir.OpCall {
			continue
		}
		switch k := m.Kernels[in.Kernel]; {
		case k.Domain[len(k.Domain)-1] != paddedClasses || k.Nest == ir.NestMap || k.Results[0].Dim(0) == headWidth:
		case k.Nest == ir.NestMatMul:
			products++
		case writesOverAnArgument(in) && x.program.Kernels[in.Kernel].Schedule.Lanes == 8:
			losses++
		default:
			t.Errorf("%+v: another kernel passes over the logits:\n%v", h, k)
		}
	}
	if products == 0 || losses != products {
		t.Errorf("%+v: %d kernels write logits, and %d overwrite them", h, products, losses)
	}
}

// A GPU of one processor has chunks of 64 rows.
func TestGPULossIsOnePassOverAlignedLogits(t *testing.T) {
	heads := []head{
		{precision: ir.BF16, rows: 64, biased: true, caps: true},
		{precision: ir.F32, rows: 64, biased: true, frozen: true},
		{precision: ir.BF16, rows: 96, tied: true},
	}
	eachGPU(t, func(t *testing.T, b gpuBench) {
		for i, h := range heads {
			if *thorough || b.to.SM == "sm_90a" && i == 2 {
				h.check(t, b.to)
			}
		}
	})
}
