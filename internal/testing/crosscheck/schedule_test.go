package crosscheck

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
)

var scheduleRounds = flag.Int("schedules", 2, "how many random schedules to try for each kernel")

// randomSchedule draws schedules until codegen accepts one that is not its own choice. So these tests
// know nothing of the rules, and a rule that is too lax shows as a wrong result.
func randomSchedule(t *testing.T, numbers *rand.Rand, kernel *ir.Func, to target.Target, chosen program.KernelSchedule) program.KernelSchedule {
	redraw := func(field *int, unit int, multiples ...int) {
		if *field != 0 {
			*field = unit * multiples[numbers.IntN(len(multiples))]
		}
	}
	for range 10000 {
		s := chosen
		redraw(&s.Lanes, 1, 1, 2, 3, 4, 8, 16, 32, 64)
		redraw(&s.TaskElements, 1, 1, 7, 64, 100, 4096)
		redraw(&s.Warps, 1, 1, 2, 3, 4, 8, 16)
		redraw(&s.Team, 1, 1, 2, 3, 8, 32, 64, 128, 256)
		redraw(&s.Stages, 1, 1, 2, 3, 4, 5)
		if to.IsGPU() {
			redraw(&s.TileRows, 32, 1, 2, 3, 4, 8)
			redraw(&s.TileColumns, 32, 1, 2, 3, 4, 8)
			redraw(&s.BlockRows, s.TileRows, 1, 2, 3)
		} else {
			if numbers.IntN(4) > 0 { // AMX has but one tile
				redraw(&s.TileRows, 1, 1, 2, 3, 4, 5, 7, 8, 9, 14, 20)
				redraw(&s.TileColumns, 4, 1, 2, 3, 4, 6, 8, 12, 20)
				redraw(&s.Unroll, 1, 1, 2, 3, 4, 8)
			}
			redraw(&s.StripRows, s.TileRows, 1, 2, 3, 8)
			redraw(&s.BlockRows, cmp.Or(s.StripRows, s.TileColumns), 1, 2, 5)
			redraw(&s.BlockColumns, s.TileColumns, 1, 2, 3)
			redraw(&s.KTile, 8, 1, 2, 3, 4, 6, 10)
			redraw(&s.PrefetchInterval, s.Unroll, 1, 3, 8)
			s.LeftInPlace = kernel.Nest == ir.NestMatMul && numbers.IntN(2) == 0
		}
		_, err := codegen.GenerateWith(&ir.Module{Kernels: []*ir.Func{kernel}}, to, codegen.Schedules{kernel.Name: s})
		if err == nil && s != chosen {
			return s
		} else if err != nil && !errors.Is(err, badinput.Err) {
			t.Fatal(err)
		}
	}
	t.Fatalf("%s has no schedule but %+v", kernel.Name, chosen)
	return chosen
}

// checkOtherSchedules compares every result with the interpreter's, to the bit.
func (b gpuBench) checkOtherSchedules() {
	t, want, m := b.t, interpret(b.t, b.Module, interp.State{}, ir.Model), b.Module.Clone()
	p, err := passes.RunOnly(m, passes.Job{Target: b.to}, "fuse", "memory")
	check(t, err)
	own, err := codegen.Generate(m, b.to)
	check(t, err)
	for range *scheduleRounds {
		schedules := codegen.Schedules{}
		for i, kernel := range m.Kernels {
			schedules[kernel.Name] = randomSchedule(t, b.numbers, kernel, b.to, own.Kernels[i].Schedule)
		}
		x := newScheduledMachine(t, m, p, b.to, schedules)
		for _, k := range p.Kernels {
			if t.Logf("%s: %+v", k.Name, k.Schedule); k.Schedule != schedules[k.Name] {
				t.Fatalf("%s does not record the schedule that it was given", k.Name)
			}
		}
		x.run(ir.Model)
		for _, g := range b.Module.WithRole(ir.Output) {
			agree(t, g.Name, x.tensor(ir.Output, g.Name), want[g], 0)
		}
	}
}

func benchFor(t *testing.T, to target.Target) gpuBench {
	return gpuBench{newBench(), t, to, rand.New(rand.NewPCG(15, uint64(len(to.String()))))}
}

func TestOtherSchedulesOfMatMuls(t *testing.T) {
	eachTarget(t, func(t *testing.T, to target.Target) {
		b, narrow := benchFor(t, to), ir.BF16
		if to.SM == "sm_89" {
			narrow = ir.E4M3
		}
		for i, triangle := range []ir.Triangle{ir.Whole, ir.LowerResult, ir.LowerLeft, ir.UpperLeft} {
			dtype, flips := []ir.DType{narrow, ir.F32}[i/3], transpositions[i]
			m, n, k := 136, 72-i%2, deep(dtype)/2+i%2
			if !to.IsGPU() {
				dtype, m, k = []ir.DType{ir.F32, narrow}[i%2], 61, 170+i%2
			}
			product := b.Triangular(triangle, b.matrices(dtype, flips[0], 1, m, k), b.matrices(dtype, flips[1], 1, k, n))
			b.result(fmt.Sprint(dtype, " ", triangle), b.Add(product, b.integers(ir.F32, n)))
		}
		b.checkOtherSchedules()
	})
}

func TestOtherSchedulesOfLoops(t *testing.T) {
	eachWideTarget(t, func(t *testing.T, to target.Target) {
		b := benchFor(t, to)
		wide := func(shape ...int) *ir.Value { return b.Cast(b.integers(ir.BF16, shape...), ir.F32) }
		b.result("map with a tail", b.Op(ir.OpNeg, b.integers(ir.BF16, 2055)))
		b.result("map of a view", b.Add(b.SwapAxes(wide(12, 3, 24), 0, 1), wide(24)))
		b.result("columns", b.Add(b.Sum(wide(70, 72), 0), wide(1, 72)))
		b.result("short columns", b.Sum(wide(5, 6), 0))
		for _, columns := range []int{96, 4104} {
			x := wide(3, columns)
			x = b.Where(b.Op(ir.OpLe, b.Iota(ir.TypeOf(ir.I32, columns), 0), b.given(ir.TensorOf(ir.TypeOf(ir.I32, 3, 1), 0, 40, 5000))), x)
			b.result(fmt.Sprint("rows of ", columns), b.Sub(b.Reduce(ir.OpReduceMax, x, 1), b.Mul(x, b.Sum(x, 1))))
		}
		b.result("scattered", b.Op(ir.OpScatterAdd, wide(13, 40), b.Op(ir.OpAbs, b.integers(ir.I32, 50)), wide(50, 40)))
		b.checkOtherSchedules()
	})
}

func TestOtherSchedulesOfChains(t *testing.T) {
	eachTarget(t, func(t *testing.T, to target.Target) {
		b, dtype := benchFor(t, to), map[string]ir.DType{"": ir.BF16, "sm_80": ir.BF16, "sm_89": ir.F32, "sm_90a": ir.F16}[to.SM]
		for _, triangle := range []ir.Triangle{ir.LowerLeft, ir.UpperLeft} {
			scores := b.MatMul(b.matrices(dtype, false, 1, 136, 8), b.matrices(dtype, true, 1, 8, 136))
			scores.Transient = true
			b.result(string(triangle), b.Triangular(triangle, b.Cast(scores, dtype), b.matrices(dtype, false, 1, 136, 8)))
		}
		b.checkOtherSchedules()
	})
}
