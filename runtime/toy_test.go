package runtime_test

import (
	"context"
	"testing"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/device/interpreter"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// toyIR minimises w·Σx by SGD, where x is two indices below 10. Its Forward fails the index check
// on a 9, and its update is skipped if Σx is 0.
const toyIR = `dscc 1
input @x : i32[2]
param @w : f32[]
grad @w : f32[]
activation @sum : f32[]
control @loss : f32[]
control @bad_index : i32[]
control @samples : i32[]
control @random_key : i64[]
control @micro_batch : i64[]
control @lr : f32[]
control @grad_norm : f32[]
control @skipped : bool[]

kernel @score rows[1,2] {
  %x = arg : i32[2]
  %w = arg : f32[]
  %nine = const : i32[] = 9
  %floats = cast %x : f32[2]
  %sum = reduce_sum %floats axes=[0]
  %loss = mul %sum, %w
  %isNine = eq %x, %nine
  %flags = cast %isNine : i32[2]
  %bad = reduce_max %flags axes=[0]
  yield %sum, %loss, %bad
}

kernel @accumulate map[1] {
  %g = arg : f32[]
  %sum = arg : f32[]
  %total = add %g, %sum
  yield %total
}

kernel @descend map[1] {
  %w = arg : f32[]
  %g = arg : f32[]
  %lr = arg : f32[]
  %zero = const : f32[] = 0
  %move = mul %lr, %g
  %next = sub %w, %move
  %skip = eq %g, %zero
  yield %next, %zero, %g, %skip
}
`

func toy(t *testing.T, ranks, accumulation int) (*program.Program, *ir.Module) {
	t.Helper()
	m, err := ir.Parse(toyIR)
	if err != nil {
		t.Fatal(err)
	}
	p := &program.Program{
		Mesh: ir.Mesh{Axes: []ir.MeshAxis{{Name: ir.DataAxis, Size: ranks}}},
		Settings: program.Settings{
			Ranks: ranks, MicroBatch: 2, Accumulation: accumulation, Padding: true, IndexChecks: []string{"the table of nines"},
			Schedule: program.Schedule{Kind: program.WarmupLR, MinLR: 1, MaxLR: 5, WarmupSteps: 4, LinearWarmup: true},
		},
		ArenaBytes: len(m.Globals) * program.Alignment,
		Kernels:    []program.Kernel{{Name: "score", Tasks: 1}, {Name: "accumulate", Tasks: 1}, {Name: "descend", Tasks: 1}},
	}
	at := map[string]program.Span{}
	for i, g := range m.Globals {
		p.Tensors = append(p.Tensors, program.Tensor{Role: g.Role, Name: g.Name, Type: g.Type, Offset: i * program.Alignment})
		at[g.Role.String()[:1]+"."+g.Name] = program.Span{Offset: i * program.Alignment, Bytes: g.Bytes()}
	}
	p.Tensors[0].Limit = 10
	launch := func(kernel int, names ...string) program.Instr {
		in := program.Instr{Op: ir.OpCall, Kernel: kernel}
		for _, name := range names {
			in.Buffers = append(in.Buffers, at[name])
		}
		return in
	}
	p.Routines = []program.Routine{
		{Name: "forward", Instrs: []program.Instr{launch(0, "i.x", "p.w", "a.sum", "c.loss", "c.bad_index")}},
		{Name: "backward", Instrs: []program.Instr{launch(1, "g.w", "a.sum", "g.w")}},
		{Name: "reduce", Instrs: []program.Instr{
			{Op: ir.OpAllReduce, Buffers: []program.Span{at["g.w"]}, DType: ir.F32, Group: ir.World}, {Op: ir.OpWait},
		}},
		{Name: "update", Instrs: []program.Instr{launch(2, "p.w", "g.w", "c.lr", "p.w", "g.w", "c.grad_norm", "c.skipped")}},
	}
	p.Transitions = []program.Transition{
		{From: program.Start, Call: program.Load, To: "ready"},
		{From: "ready", Call: program.Load, To: "ready"},
		{From: "ready", Call: program.Forward, Run: []string{"forward"}, To: "forwarded"},
		{From: "forwarded", Call: program.Accumulate, Run: []string{"backward"}, To: "ready"},
		{From: "forwarded", Call: program.Backward, Run: []string{"backward", "reduce"}, To: "reduced"},
		{From: "reduced", Call: program.Update, Run: []string{"update"}, To: "ready"},
	}
	if err := runtime.Validate(p, m); err != nil {
		t.Fatal(err)
	}
	return p, m
}

func weight(w float64) runtime.State {
	return runtime.State{{Role: ir.Param, Name: "w"}: ir.TensorOf(ir.TypeOf(ir.F32), w)}
}

func batch(x ...int) runtime.Tensors {
	return runtime.Tensors{"x": ir.TensorOf(ir.TypeOf(ir.I32, len(x)), x...)}
}

// unloaded returns the engine of a world of one.
func unloaded(t *testing.T, accumulation int, o runtime.Options) *runtime.Engine {
	t.Helper()
	p, m := toy(t, 1, accumulation)
	e, err := runtime.NewEngine(p, interpreter.New(p, m), local.New(1, local.Options{})[0], o)
	check(t, err)
	return e
}

func loaded(t *testing.T, accumulation int, o runtime.Options) *runtime.Engine {
	t.Helper()
	e := unloaded(t, accumulation, o)
	check(t, e.Load(t.Context(), weight(100)))
	return e
}

func onRanks(t *testing.T, ranks, accumulation int, run func(context.Context, *runtime.Engine) error) error {
	p, m := toy(t, ranks, accumulation)
	return runtime.RunRanks(t.Context(), local.New(ranks, local.Options{}), func(ctx context.Context, g collective.Group) error {
		e, err := runtime.NewEngine(p, interpreter.New(p, m), g, runtime.Options{})
		if err != nil {
			return err
		}
		defer e.Close()
		if err := e.Load(ctx, weight(100)); err != nil {
			return err
		}
		return run(ctx, e)
	})
}

func microBatch(ctx context.Context, e *runtime.Engine, b runtime.Batch) (runtime.StepResult, error) {
	if _, err := e.Forward(ctx, b); err != nil {
		return runtime.StepResult{}, err
	}
	if err := e.Backward(ctx); err != nil {
		return runtime.StepResult{}, err
	}
	return e.Step(ctx)
}

func read(t *testing.T, e *runtime.Engine, role ir.Role, name string) *ir.Tensor {
	t.Helper()
	value, err := e.Tensor(t.Context(), role, name)
	check(t, err)
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
