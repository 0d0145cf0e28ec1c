package dscc

import (
	"context"

	"github.com/dscc-dev/dscc/internal/train"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime/data"
)

// TrainOptions says how long to train, in what order, and what to save. It embeds [RunOptions].
// [train.Options] documents the fields:
//   - Steps and Epochs end training, and closing Stop ends it early.
//   - NoShuffle and DropLast say how an epoch goes through the data.
//   - EvalData, EvalEvery and EvalOften evaluate on held-out data as training goes, and Patience ends it once that shows no gain.
//   - Checkpoints, Save, Fallback, DiscardWeights and AllowDivergence say what is stored.
//   - OnResume, OnStart, OnStep and OnEval are called on rank 0.
type TrainOptions = train.Options

// Checkpoints says where and when training saves all of its state: Dir, Every and Keep. With Resume it goes on from the
// newest checkpoint, whose job may differ as AllowChange says. [train.Checkpoints] documents the fields.
type Checkpoints = train.Checkpoints

// Change is a way in which a job may differ from the one that wrote a checkpoint. Resuming refuses each unless it is allowed.
type Change = train.Change

// The changes.
const (
	ChangeData      Change = train.ChangeData
	ChangeShuffle   Change = train.ChangeShuffle // the order of the data, or the seed
	ChangeSchedule  Change = train.ChangeSchedule
	ChangeOptimizer Change = train.ChangeOptimizer // its settings; the state that it keeps must be the same
	ChangeModel     Change = train.ChangeModel     // its ops or its loss; its tensors must be the same
)

// Step describes one optimizer step. It embeds [runtime.StepResult], which has the step's number, its loss and its Accuracy
// or Perplexity, and adds Samples, Tokens, Length, Duration and Eval. [train.Step] documents the fields.
type Step = train.Step

// Score is the [Evaluation] of the weights that a Step left, on held-out data. See [train.Score].
type Score = train.Score

// Summary is the outcome of training: its Steps, how many were Skipped, whether it was Stopped, the Course of its loss, how it did on
// HeldOut data, the Weights with their WeightsStep and SHA256, and the paths Saved and Checkpoint. [train.Summary] documents the fields.
type Summary = train.Summary

// Train trains on a data set, on the ranks that [Program.Run] gives this process. The program then has the trained
// weights, so a second Train goes on from them with a new optimizer, unless o.KeepInitialWeights is set.
//
// A run that fails with sound weights, as when its data changes, still stores them, and returns a summary with the error.
// It replaces no file at o.Save, and the program has those weights.
func (p *Program) Train(ctx context.Context, source *data.Source, o TrainOptions) (*Summary, error) {
	return train.Train(ctx, p.compiled, source, o)
}

// EvalOptions embeds [RunOptions], and adds OnProgress, which is called after each global batch. See [train.EvalOptions].
type EvalOptions = train.EvalOptions

// Evaluation is a model's mean Loss on a data set, the number of Samples that it covers, and a classifier's Accuracy or a
// language model's Perplexity. See [train.Evaluation].
type Evaluation = train.Evaluation

// Evaluate computes the loss of p's weights on a data set, without dropout. Each sample counts once.
// For a given micro-batch size, the result has the same bits on any number of ranks. It is nil in a
// process that does not hold rank 0. A loss that is not finite is [ErrNotFinite].
func (p *Program) Evaluate(ctx context.Context, source *data.Source, o EvalOptions) (*Evaluation, error) {
	return train.Evaluate(ctx, p.compiled, source, o)
}

// Prediction is the model's Outputs, by name, for some consecutive samples from the position First. See [train.Prediction].
type Prediction = train.Prediction

// Predict runs p's weights over a data set, without dropout, and calls each on rank 0 with all the
// samples' outputs, a few at a time and in order. The tensors are reused once each returns. The data
// needs no labels. An output that has no row for each sample, such as a loss, is left out.
func (p *Program) Predict(ctx context.Context, source *data.Source, o EvalOptions, each func(Prediction) error) error {
	return train.Predict(ctx, p.compiled, source, o, each)
}

// SavePredictions is [Program.Predict] to a safetensors file, which is written whole or not at all, and
// may be larger than memory. It returns the type of each output, or nil in a process that does not hold rank 0.
// An output with a NaN is [ErrNotFinite], and nothing is written. An infinity may be a masked score, and is kept.
func (p *Program) SavePredictions(ctx context.Context, source *data.Source, path string, o EvalOptions) (map[string]ir.Type, error) {
	return train.SavePredictions(ctx, p.compiled, source, path, o)
}
