package crosscheck

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// noise has elements of many sizes, so that the order of a sum shows in its bits.
func (b gpuBench) noise(shape ...int) *ir.Tensor {
	x := ir.NewTensor(ir.TypeOf(ir.F32, shape...))
	for i := range x.Size() {
		x.SetFloat(i, math.Ldexp(b.numbers.NormFloat64(), b.numbers.IntN(12)))
	}
	return x
}

// launches lists the calls of a routine to the kernels of one nest.
func (x *machine) launches(routine, nest string) (calls []program.Instr) {
	for _, in := range x.program.Routine(routine).Instrs {
		if in.Op == ir.OpCall && regexp.MustCompile("^"+nest+"_").MatchString(x.program.Kernels[in.Kernel].Name) {
			calls = append(calls, in)
		}
	}
	return calls
}

func writesOverAnArgument(call program.Instr) bool {
	spans := slices.Clone(call.Buffers)
	slices.SortFunc(spans, func(a, b program.Span) int { return a.Offset - b.Offset })
	return len(slices.Compact(spans)) < len(call.Buffers)
}

// Teams are part of a warp, a warp, and blocks. Rows are held or read again, and end on a turn, within one, or before a margin.
func TestGPURowsOfEveryTeamAreOverwritten(t *testing.T) {
	b, overwritten := newGPUBench(t, "sm_80"), 0
	for _, s := range [][3]int{{32, 8, 8}, {8, 24, 24}, {3, 64, 64}, {2, 264, 264}, {2, 769, 784}, {2, 1027, 1088}, {2, 7000, 7000}, {2, 16391, 16448}} {
		x := b.Cast(b.Op(ir.OpKeep, b.Op(ir.OpNeg, b.integers(ir.BF16, s[0], s[2]))), ir.F32)
		row := b.Narrow(x, 1, 0, s[1])
		shifted := b.Sub(x, b.Add(b.Reduce(ir.OpReduceMax, row, 1), b.Sum(row, 1)))
		y := b.Op(ir.OpKeep, b.Cast(b.Add(shifted, b.Reduce(ir.OpReduceMax, b.Narrow(shifted, 1, 0, s[1]), 1)), ir.BF16))
		if b.result(fmt.Sprint(s), b.Cast(y, ir.F32)); s[2] >= 256 {
			overwritten++
		}
	}
	x := b.check()
	x.assemble(t, b.to.SM, `\.maxntid 512`)
	calls := x.launches(ir.Model, "rows")
	if n := len(slices.DeleteFunc(slices.Clone(calls), func(call program.Instr) bool { return !writesOverAnArgument(call) })); n != overwritten || len(calls) != 8 {
		t.Errorf("%d of %d kernels write over their rows; want %d of 8", n, len(calls), overwritten)
	}
}

func TestGPURowsSumColumnsAsAMapDoes(t *testing.T) {
	b := newGPUBench(t, "sm_80")
	for _, columns := range []int{264, 776} {
		given := b.noise(128, columns)
		x := b.given(given)
		b.result(fmt.Sprint(columns), b.Sum(x, 0))
		y := b.Sub(x, b.Reduce(ir.OpReduceMax, x, 1))
		b.result(fmt.Sprint(columns, " shifted"), y)
		b.result(fmt.Sprint(columns, " shifted and summed"), b.Sum(y, 0))
		b.result(fmt.Sprint(columns, " alone"), b.Sum(b.given(given), 0))
	}
	sums := map[string]*ir.Tensor{}
	x := b.run(t, b.to, func(name string, got, want *ir.Tensor) {
		agree(t, name, got, want, 1e-5)
		sums[name] = got
	}, "chunk")
	for _, name := range []string{"264", "776"} {
		agree(t, name, sums[name], sums[name+" alone"], 0)
	}
	if rows, maps := len(x.launches(ir.Model, "rows")), len(x.launches(ir.Model, "map")); rows != 2 || maps != 4 {
		t.Errorf("%d kernels run over rows, and %d are maps; want 2, and for each width one that sums alone and one that finishes", rows, maps)
	}
}

// The indices take several stretches, and one row has most of them.
func TestGPUScatterOfManyIndicesAddsInOrder(t *testing.T) {
	b, wanted := newGPUBench(t, "sm_80"), map[string]*ir.Tensor{}
	for _, s := range [][3]int{{5, 1, 2100}, {3, 514, 37}} {
		rows, width, n := s[0], s[1], s[2]
		indices, updates, want := ir.NewTensor(ir.TypeOf(ir.I64, n)), b.noise(n, width), b.noise(rows, width)
		table := b.given(&ir.Tensor{Type: want.Type, Data: slices.Clone(want.Data)})
		for i := range n {
			indices.SetInt(i, b.numbers.Int64N(int64(3*rows))-1)
			for j := range width {
				at := min(max(int(indices.Int(i)), 0), rows-1)*width + j
				want.SetFloat(at, want.Float(at)+updates.Float(i*width+j))
			}
		}
		wanted[fmt.Sprint(s)] = want
		b.result(fmt.Sprint(s), b.Op(ir.OpScatterAdd, table, b.given(indices), b.given(updates)))
	}
	b.run(t, b.to, func(name string, got, _ *ir.Tensor) { agree(t, name, got, wanted[name], 0) })
}

func TestGPUPartsAreStackedWithoutACopy(t *testing.T) {
	b := newGPUBench(t, "sm_80")
	var sum *ir.Value
	for i := range 3 {
		heads := b.Cast(b.MatMul(b.integers(ir.BF16, 2, 8, 16), b.integers(ir.BF16, 2, 16, 8)), ir.BF16)
		part := b.Cast(b.Spread(b.Reshape(b.SwapAxes(heads, 0, 1), 8, 16), 1, 16*i, 1, 48), ir.F32)
		if i > 0 {
			part = b.Add(part, sum)
		}
		sum = part
	}
	b.result("product", b.MatMul(b.Cast(sum, ir.BF16), b.integers(ir.BF16, 48, 8)))
	if x := b.check("join-parts"); len(x.program.Routine(ir.Model).Instrs) != 4 {
		t.Errorf("four matmuls take %d instructions", len(x.program.Routine(ir.Model).Instrs))
	}
}

var specialFunction = regexp.MustCompile(`(ex2|rcp|sqrt)\.approx\S* (%\w+), [^;]*;`)

// The interpreter's special functions are exact, so each is also made to err by the two units in the last place that PTX allows.
// The bound is that of docs/ir.md. Near ±1, tanh and erf are as close as the portable ones, since a GELU adds 1 to them.
func TestGPUApproximationsAreWithinTheirBound(t *testing.T) {
	const relative, flushed, nearOne = 0x1p-14, 0x1p-126, 4e-7
	b, xs := newGPUBench(t, "sm_80"), slices.Clone(awkward)
	for range 2000 {
		xs = append(xs, b.numbers.NormFloat64()*math.Exp2(float64(b.numbers.IntN(20)-14)))
	}
	vector := func(x []float64) *ir.Value { return b.given(ir.TensorOf(ir.TypeOf(ir.F32, len(x)), x...)) }
	for _, op := range ir.Ops() {
		args := []*ir.Value{vector(xs)}
		if op == ir.OpDiv {
			args = []*ir.Value{b.Reshape(vector(xs[len(awkward)-3:][:60]), 60, 1), vector(xs[:60])}
		}
		if op.HasApproximation() {
			b.result(op.String(), b.Emit(ir.Value{Op: op, Args: args, Attrs: ir.Attrs{Approximate: true}}))
		}
	}
	wanted := map[string]*ir.Tensor{}
	x := b.run(t, b.to, func(name string, _, want *ir.Tensor) { wanted[name] = want })
	if !specialFunction.MatchString(x.ptx) {
		t.Fatal("the PTX has no special function")
	}
	for _, factor := range []string{"0f3F800000", "0f3F800002", "0f3F7FFFFC"} {
		x.interpret(specialFunction.ReplaceAllString(x.ptx, "$0 mul.rn.f32 $2, $2, "+factor+";"))
		x.run(ir.Model)
		for name, want := range wanted {
			for i, y := range want.Floats() {
				got, limit := x.tensor(ir.Output, name).Float(i), relative*math.Abs(y)+flushed
				if (name == "tanh" || name == "erf") && math.Abs(y) > 0.99 {
					limit = nearOne
				}
				if !same(got, y) && !(math.Abs(got-y) <= limit && !math.IsInf(y, 0)) {
					t.Fatalf("%s times %s, element %d: got %v, want %v", name, factor, i, got, y)
				}
			}
		}
	}
}

// The operand is on either side, split along k or not, and its last tile is short. A copy of it is summed alone.
func TestGPUMatMulSumsAnOperandAsAMapDoes(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		dtype := map[string]ir.DType{"sm_80": ir.BF16, "sm_89": ir.F16, "sm_90a": ir.BF16}[b.to.SM]
		cases := []struct{ side, terms, other int }{{0, 192, 136}, {1, 128, 72}}
		if *thorough {
			b.to.Processors, cases = 16, append(cases, []struct{ side, terms, other int }{{0, 2112, 64}, {1, 2176, 64}}...)
		} else if b.to.SM == "sm_89" {
			return // it differs from sm_80 only in its type
		}
		for _, c := range cases {
			given := b.noise(c.terms, 264).Convert(dtype)
			operands := []*ir.Value{b.integers(dtype, c.terms, c.other), b.integers(dtype, c.terms, c.other)}
			operands[c.side] = b.given(given)
			b.result(fmt.Sprint(c), b.Sum(b.Cast(operands[c.side], ir.F32), 0))
			b.result(fmt.Sprint(c, " product"), b.MatMul(b.SwapAxes(operands[0], 0, 1), operands[1]))
			runs := b.Reshape(b.Cast(b.given(given), ir.F32), c.terms/ir.OperandRun, ir.OperandRun, 264)
			b.result(fmt.Sprint(c, " alone"), b.Sum(b.Op(ir.OpKeep, b.Reshape(b.Sum(runs, 1), runs.Dim(0), 264)), 0))
		}
		sums := map[string]*ir.Tensor{}
		x := b.run(t, b.to, func(name string, got, want *ir.Tensor) {
			agree(t, name, got, want, 1e-5)
			sums[name] = got
		}, "split-k", "chunk", "tidy")
		x.assemble(t, b.to.SM)
		for i, call := range x.launches(ir.Model, "matmul") {
			if agree(t, fmt.Sprint(cases[i]), sums[fmt.Sprint(cases[i])], sums[fmt.Sprint(cases[i], " alone")], 0); len(call.Buffers) != 4 {
				t.Errorf("%+v: the matmul has %d buffers, and so no sums", cases[i], len(call.Buffers))
			}
		}
	})
}

// A covariance needs the sums of its operand in its epilogue, so they must be finished first.
func TestGPUMatMulLeavesTheSumsThatItNeeds(t *testing.T) {
	b := newGPUBench(t, "sm_80")
	for i, op := range []ir.Op{ir.OpReduceSum, ir.OpReduceMax} {
		x := b.integers(ir.BF16, 2, ir.OperandRun, 24)
		sums := b.Reduce(op, b.Cast(x, ir.F32), 1)
		b.result(fmt.Sprint(op), b.Sub(b.MatMul(b.SwapAxes(x, 1, 2), x), b.Mul(b.SwapAxes(sums, 1, 2), sums)))
		if i > 0 {
			b.result("sums", sums)
		}
	}
	if maps := len(b.check().launches(ir.Model, "map")); maps == 0 {
		t.Error("no kernel finishes the sums before the products")
	}
}

func TestGPUNeighboursOfLoopsKeepTheBits(t *testing.T) {
	b := newGPUBench(t, "sm_80")
	x := b.given(b.noise(8, 264))
	b.result("rows", b.Sub(x, b.Sum(x, 1)))
	b.result("columns", b.Sum(b.given(b.noise(70, 8)), 0))
	b.result("scattered", b.Op(ir.OpScatterAdd, b.given(b.noise(5, 4)), b.integers(ir.I32, 130), b.given(b.noise(130, 4))))
	m := b.Module.Clone()
	p, err := passes.RunOnly(m, passes.Job{Target: b.to}, "fuse", "memory")
	check(t, err)
	want := newMachine(t, m, p, b.to)
	want.run(ir.Model)
	near := map[string][]program.KernelSchedule{}
	for i, k := range m.Kernels {
		if near[k.Name] = codegen.Neighbours(k, b.to, p.Kernels[i].Schedule); len(near[k.Name]) < 2 {
			t.Fatalf("%s has the neighbours %+v", k.Name, near[k.Name])
		}
	}
	for round := range 5 {
		schedules := codegen.Schedules{}
		for name, list := range near {
			schedules[name] = list[round%len(list)]
		}
		got := newScheduledMachine(t, m, p, b.to, schedules)
		got.run(ir.Model)
		for _, g := range m.WithRole(ir.Output) {
			agree(t, fmt.Sprint(g.Name, schedules), got.tensor(ir.Output, g.Name), want.tensor(ir.Output, g.Name), 0)
		}
	}
}

// A block is wide enough for its norms and matmuls to sum columns, and its vocabulary needs a margin. A CPU's passes do none of that.
func TestGPUStepOfAWideBlockAgreesWithACPUs(t *testing.T) {
	if !*thorough {
		return
	}
	run := func(to target.Target) (*ir.Module, *machine) {
		m, err := nn.GPT(nn.GPTConfig{Batch: 2, Context: 64, Vocab: 1027, Width: 256, Heads: 4, Layers: 1, Dropout: 0.1})
		check(t, err)
		for _, g := range m.WithRole(ir.Param) {
			g.Init, err = ir.ReadAll(g.Init)
			check(t, err)
		}
		p, err := passes.Run(m, passes.Job{Target: to, Loss: passes.CausalLM, LossOnly: true, Strategy: strategy.Strategy{Ranks: 1, MicroBatch: 2, Accumulation: 1,
			Precision: ir.BF16, GradType: ir.F32, Optimizer: strategy.Optimizer{Algorithm: strategy.SGD}}})
		check(t, err)
		x := newMachine(t, m, p, to)
		x.tensor(ir.Control, program.Samples).SetInt(0, 2)
		for i := range 128 {
			x.tensor(ir.Input, "input_ids").SetInt(i, int64(i*i%1027))
			x.tensor(ir.Input, passes.Labels).SetInt(i, []int64{ir.IgnoreLabel, int64(1026 - i)}[min(i%5, 1)])
		}
		x.run("load", "forward", "backward")
		return m, x
	}
	m, want := run(target.SSE4)
	_, got := run(newGPUBench(t, "sm_90a").to)
	for _, g := range m.WithRole(ir.Grad) {
		var miss, size float64
		for i, x := range want.tensor(ir.Grad, g.Name).Floats() {
			miss, size = math.Hypot(miss, got.tensor(ir.Grad, g.Name).Float(i)-x), math.Hypot(size, x)
		}
		if t.Log(g, miss/size); !(miss <= 0x1p-6*size) {
			t.Errorf("%v has the norm %v, and is off by %v", g, size, miss)
		}
	}
}
