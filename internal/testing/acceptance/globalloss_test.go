package acceptance

// Under dscc.global_loss, a loss in which samples meet is that of one rank with one micro-batch.

import (
	"fmt"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// meeting is the size of every global batch here.
const meeting = 12

// spanning is a job whose model is built for the global batch, however that is cut.
func spanning(define func(b *nn.Builder)) job {
	return job{define: func(b *nn.Builder, _ int) { define(b) }}.with(sgd)
}

func (j job) globally(ranks, accumulation int) job {
	return j.on(ranks, accumulation, meeting/ranks/accumulation).with("dscc.global_loss=true")
}

func embedder(b *nn.Builder, name string, x *ir.Value) *ir.Value {
	return b.Linear(name+".1", b.Dropout(b.Op(ir.OpTanh, b.Linear(name+".0", x, 6)), 0.25), 4)
}

func similarities(b *nn.Builder, x, y *ir.Value) *ir.Value { return b.MatMul(x, b.SwapAxes(y, 0, 1)) }

func inBatchNegatives(b *nn.Builder, logits *ir.Value) *ir.Value {
	return b.CrossEntropyLoss(logits, b.Iota(ir.TypeOf(ir.I64, meeting), 0))
}

// clip has two towers, a learned temperature in its head, and a loss in each direction.
var clip = spanning(func(b *nn.Builder) {
	images, texts := embedder(b, "image", b.Input("images", ir.F32, meeting, 5)), embedder(b, "text", b.Input("texts", ir.F32, meeting, 3))
	logits := b.Mul(similarities(b, images, texts), b.Op(ir.OpExp, b.Param("scale", nn.Constant(1))))
	b.Output("loss", b.Add(inBatchNegatives(b, logits), inBatchNegatives(b, b.SwapAxes(logits, 0, 1))))
	b.Output("images", images)
})

// supervised draws together the samples of one label, and adds a mean over those that a second label counts. Its encoder has a
// parameter that is stretched over the batch, noise, and a lookup in a table of all samples' rows.
var supervised = spanning(func(b *nn.Builder) {
	x := b.Concat(1, b.Broadcast(b.Param("first", nn.Normal(1), 1, 1, 4), ir.Shape{meeting, 1, 4}), b.Input("x", ir.F32, meeting, 2, 4))
	labels, rows := b.Input("labels", ir.I64, meeting), b.Iota(ir.TypeOf(ir.I64, meeting), 0)
	at := b.Add(b.Scale(rows, 3), b.Gather(b.Iota(ir.TypeOf(ir.I64, 3), 0), labels))
	pooled := b.Gather(b.Reshape(b.SelfAttention("attention", x, 2), meeting*3, 4), at)
	z := embedder(b, "tower", b.Add(pooled, b.Uniform(pooled.Shape)))
	others := b.Op(ir.OpNe, b.Reshape(rows, meeting, 1), rows)
	alike := b.Cast(b.Op(ir.OpAnd, others, b.Op(ir.OpEq, b.Reshape(labels, meeting, 1), labels)), ir.F32)
	shares := b.Op(ir.OpLogSoftmax, b.Select(others, similarities(b, z, z), b.Like(z, -1e4)))
	each := b.Div(b.Sum(b.Mul(alike, shares), 1), b.Op(ir.OpMax, b.Sum(alike, 1), b.Like(z, 1)))
	counted := b.Select(b.Op(ir.OpEq, labels, b.Like(labels, 0)), b.Like(labels, ir.IgnoreLabel), labels)
	b.Output("loss", b.Sub(b.CrossEntropyLoss(b.Linear("classifier", z, 3), counted), b.Reshape(b.Mean(each, 0))))
})

// projected stacks two views of each sample, and has a batch norm, a layer and a dropout after they meet.
var projected = spanning(func(b *nn.Builder) {
	views := b.Concat(0, b.Input("one", ir.F32, meeting, 3), b.Input("other", ir.F32, meeting, 3))
	z := b.BatchNorm("norm", b.Dropout(b.Op(ir.OpTanh, b.Linear("encoder", views, 5)), 0.25))
	z = b.Linear("projector", b.Concat(1, b.Narrow(z, 0, 0, meeting), b.Narrow(z, 0, meeting, meeting)), 4)
	b.Output("loss", inBatchNegatives(b, b.Dropout(similarities(b, z, z), 0.25)))
})

// normed has a batch norm between two convolutions, and takes an attached loss.
var normed = job{Job: dscc.Job{Loss: passes.CrossEntropy}, define: func(b *nn.Builder, _ int) {
	x := b.BatchNorm("norm", b.Conv("first", b.Input("x", ir.F32, meeting, 2, 4), 3, []int{2}))
	b.Output("logits", b.Linear("head", b.Flatten(b.Conv("second", b.ReLU(x), 2, []int{2})), 3))
}}.with(sgd)

// courseOf trains on a short batch, whose last micro-batches are empty, between two whole ones, and then evaluates.
func courseOf(t *testing.T, j job) history {
	t.Helper()
	return agreed(t, j.compile(t), func(r rank) history {
		s := r.Settings()
		upTo := func(end int) runtime.Batches {
			first := r.Progress().Steps * meeting
			return func(micro int) runtime.Batch {
				at := (r.Replica()*s.Accumulation + micro) * s.MicroBatch
				return samples(r.inputs, first+at, min(max(end-at, 0), s.MicroBatch))
			}
		}
		h := r.train(3, func(r rank) runtime.StepResult {
			if r.Progress().Steps == 1 && s.Padding {
				return must(r.TrainBatch(r.ctx, upTo(5)))
			} else if s.Accumulation == 1 {
				return deepSpeedPattern(r)
			}
			return batchPattern(r)
		})
		h.Losses = append(h.Losses, must(r.EvalBatch(r.ctx, r.batches())))
		return h
	})
}

func TestGlobalLossMatchesOneMicroBatch(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		model job
		cuts  []job
	}{
		"clip": {clip, []job{
			clip.globally(2, 2).with(`dscc.ddp_backend="fully_sharded"`),
			clip.globally(1, 2).inStages(2).with(`pipeline.schedule="interleaved"`),
			clip.on(2, 2, 6).with("dscc.global_loss=true tensor_parallel.autotp_size=2"),
		}},
		"supervised": {supervised, []job{supervised.globally(2, 2).with(zero(2))}},
		"projected":  {projected, []job{projected.globally(2, 6).with(zero(3), `dscc.recompute=["encoder"]`)}},
		"normed":     {normed, []job{normed.globally(3, 1)}},
	} {
		subtest(t, name, func(t *testing.T) {
			want := courseOf(t, c.model.on(1, 1, meeting))
			for _, j := range c.cuts {
				wantNear(t, fmt.Sprint(j.Ranks, " ranks, ", j.accumulation, " passes, ", j.Set), courseOf(t, j), want)
			}
		})
	}
}

func TestGlobalLossScalesInFloat16(t *testing.T) {
	t.Parallel()
	const halfRounding = 0x1p-9 // each micro-batch's gradient is rounded on its own
	wantWithin(t, "fp16", courseOf(t, clip.globally(2, 2).with(fp16)), courseOf(t, clip.on(1, 1, meeting).with(fp16)), halfRounding)
}

func TestGlobalLossRunsItsHeadOnce(t *testing.T) {
	t.Parallel()
	comparers := func(j job) (names []string) {
		compares := func(v *ir.Value) bool { return v.Shape.Equal(ir.Shape{meeting, meeting}) }
		j.AfterPass = func(pass string, m *ir.Module) {
			for _, f := range m.Funcs {
				if pass == "split" && slices.ContainsFunc(f.Values, compares) {
					names = append(names, f.Name)
				}
			}
		}
		j.compile(t)
		return names
	}
	wantSame(t, "with one micro-batch", comparers(clip.globally(2, 1)), []string{"forward", "backward", "evaluate"})
	wantSame(t, "with two", comparers(clip.globally(2, 2)), []string{"head", "head.evaluate"})
	run(t, clip.globally(2, 2).with(fp16).compile(t), func(r rank) {
		wantError(t, errorOf(r.Forward(r.ctx, r.batch(0, 0))), runtime.ErrOrder, "dscc.global_loss", "call TrainBatch")
		wantSame(t, "the gathers of two embeddings and of the real rows", batchPattern(r).Traffic[collective.AllGather].Calls, 3)
	})
}

func TestGlobalLossLeavesOtherModelsAlone(t *testing.T) {
	t.Parallel()
	final := func(j job) (text string) {
		j.AfterPass = func(_ string, m *ir.Module) { text = m.String() }
		j.compile(t)
		return text
	}
	wantSame(t, "the final IR", final(chain.with("dscc.global_loss=true")), final(chain))
}

func TestGlobalLossIsNamedOrRefused(t *testing.T) {
	t.Parallel()
	var warnings []string
	local := clip.on(2, 1, meeting)
	local.Warn = func(message string) { warnings = append(warnings, message) }
	local.compile(t)
	wantSame(t, "the notice", warnings, []string{"the model's matmul compares samples with each other, but only the 12 of its micro-batch, " +
		"so the loss depends on the ranks and the accumulation; set dscc.global_loss to true for all 24 of the batch"})
	for phrase, j := range map[string]job{
		"a first axis of 24":      local.with("dscc.global_loss=true"),
		`conv in "second" comes`:  normed.globally(2, 2),
		"under SlowMo":            clip.globally(2, 1).with(`dscc.ddp_backend="slowmo" dscc.nprocs_per_node=1`),
		"cannot keep its promise": clip.globally(2, 1).with("dscc.reproducible=true"),
	} {
		wantError(t, errorOf(j.tryCompile()), dscc.ErrBadInput, "dscc.global_loss", phrase)
	}
}
