package acceptance

// A skipped step changes no state.

import (
	"context"
	"math"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

const statefulLength = 4

// defineStateful writes buffers of every kind, in its first layer and in its last. The input "watched"
// reaches only the buffer "average", so it can make that infinite and leave the gradient finite.
func defineStateful(b *nn.Builder, batch, length int) {
	update := func(name string, first *ir.Tensor, next func(old *ir.Value) *ir.Value) {
		g := b.Module.Declare(ir.Buffer, name, first.Type)
		g.Init = first
		b.Store(g, next(b.Load(g)))
	}
	x := b.Linear("first", b.Reshape(b.Input("x", ir.F32, batch, length, 3), batch*length, 3), 4)
	update("count", ir.NewTensor(ir.TypeOf(ir.I64)), func(n *ir.Value) *ir.Value { return b.Add(n, b.Like(n, 1)) })
	update("seen", ir.NewTensor(ir.TypeOf(ir.Bool)), func(*ir.Value) *ir.Value { return b.Op(ir.OpLt, b.Like(x, 1e10), b.Total(b.Mul(x, x))) })
	update("least", ir.TensorOf(ir.TypeOf(ir.F32), math.Inf(1)), func(least *ir.Value) *ir.Value { return b.Op(ir.OpMin, least, b.Like(least, math.Inf(1))) })
	update("average", ir.NewTensor(ir.TypeOf(ir.F16)), func(mean *ir.Value) *ir.Value {
		return b.Cast(b.Add(b.Scale(b.Cast(mean, ir.F32), 0.5), b.Total(b.Input("watched", ir.F32, batch))), ir.F16)
	})
	x = b.BatchNorm("norm", b.Linear("second", x, 4))
	b.Output("y", b.Reshape(b.Linear("third", x, 2), batch, length, 2))
}

var stateful = job{
	Job:    dscc.Job{Loss: passes.MSE},
	define: func(b *nn.Builder, batch int) { defineStateful(b, batch, statefulLength) },
}.on(2, 2, 2)

// ownState is this rank's snapshot, with the buffers as this rank has them.
func (r rank) ownState() *runtime.Snapshot {
	s := must(r.Snapshot(r.ctx))
	for _, name := range []string{"count", "seen", "least", "average", "norm.running_mean", "norm.running_var"} {
		s.State[runtime.Key{Role: ir.Buffer, Name: name}] = must(r.Tensor(r.ctx, ir.Buffer, name))
	}
	s.Progress = runtime.Progress{Updates: s.Progress.Updates}
	return s
}

// poisoned takes a step in which one input of the last replica's last micro-batch holds a value.
func (r rank) poisoned(input string, value float64) runtime.StepResult {
	s := r.Settings()
	return must(r.TrainBatch(r.ctx, func(micro int) runtime.Batch {
		batch := r.batch(r.Progress().Steps, micro)
		if micro == s.Accumulation-1 && r.Replica() == s.Replicas()-1 {
			batch[input].SetFloat(0, value)
		}
		return batch
	}))
}

func (r rank) wantSkipsToChangeNothing(t *testing.T) {
	t.Helper()
	for range 2 { // before any update, and after one
		before := r.ownState()
		wantSame(t, "a gradient that is not finite is skipped", r.poisoned("x", math.Inf(1)).Overflow, true)
		wantSame(t, "a huge sample is skipped", r.poisoned("x", 1e30).Skipped, true)
		scale := r.Progress().Scaler
		result := r.poisoned("watched", 1e6)
		wantSame(t, "skipped, for a buffer, and for an overflow", []bool{result.Skipped, result.BadBuffer, result.Overflow}, []bool{true, true, false})
		wantSame(t, "the loss scale after a bad buffer", r.Progress().Scaler, scale)
		wantSame(t, "the state", r.ownState(), before)
		wantSame(t, "an ordinary step is skipped", batchPattern(r).Skipped, false)
	}
	wantSame(t, "the passes that count", must(r.Tensor(r.ctx, ir.Buffer, "count")).Int(0), int64(2*r.Settings().Accumulation))
}

func TestASkippedStepChangesNoState(t *testing.T) {
	t.Parallel()
	for name, j := range map[string]job{
		"one rank":          stateful.alone(),
		"DDP":               stateful,
		"broadcast_buffers": stateful.with("dscc.broadcast_buffers=true", zero(2)),
		"ZeRO 3 in fp16":    stateful.with(zero(3), fp16),
		"FSDP":              stateful.with("dscc.wrap=second dscc.recompute=norm"),
		"a pipeline":        stateful.inStages(3),
		"SlowMo":            stateful.with("dscc.ddp_backend=slow_mo"),
		"FP8":               stateful.with(fp8(2)),
	} {
		subtest(t, name, func(t *testing.T) {
			run(t, j.compile(t), func(r rank) { r.wantSkipsToChangeNothing(t) })
		})
	}
}

func TestASkippedStepAtAShorterLengthChangesNoState(t *testing.T) {
	t.Parallel()
	model := func(length int) *ir.Module {
		return must(nn.Build(1, func(b *nn.Builder) { defineStateful(b, 2, length) }))
	}
	p := must(dscc.Compile(model(2*statefulLength), dscc.Job{Loss: passes.MSE}, model(statefulLength)))
	defer p.Close()
	inputs := stateful.compile(t).Inputs()
	check(p.Run(t.Context(), dscc.RunOptions{Threads: 1}, func(ctx context.Context, e *runtime.Engine) error {
		wantSame(t, "the length", e.SetLength(statefulLength), statefulLength)
		return drive(ctx, e, inputs, func(r rank) { r.wantSkipsToChangeNothing(t) })
	}))
}

func TestASkippedStepReturnsToRestoredState(t *testing.T) {
	t.Parallel()
	run(t, stateful.with(fp8(2)).compile(t), func(r rank) {
		batchPattern(r)
		snapshot := must(r.Snapshot(r.ctx))
		batchPattern(r)
		r.pass(r.batch(2, 0))
		check(r.Restore(r.ctx, snapshot))
		before := r.ownState()
		r.poisoned("x", math.NaN())
		wantSame(t, "the state", r.ownState(), before)
	})
}

func TestOnlyWrittenStateIsBackedUp(t *testing.T) {
	t.Parallel()
	backsUp := func(j job) (found bool) {
		j.AfterPass = func(_ string, m *ir.Module) { found = found || m.Func("backup") != nil }
		j.compile(t)
		return found
	}
	wantSame(t, "with buffers, and without", []bool{backsUp(stateful), backsUp(regression)}, []bool{true, false})
}

func TestAnEvaluationWithNoLabelHasNoLoss(t *testing.T) {
	t.Parallel()
	run(t, regression.compile(t), func(r rank) {
		loss := must(r.EvalBatch(r.ctx, func(int) runtime.Batch { return samples(r.inputs, 0, 0) }))
		wantSame(t, "the loss is NaN, and not a perfect 0", math.IsNaN(loss), true)
	})
}
