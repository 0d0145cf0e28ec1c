package generate

import (
	"context"
	"fmt"
	"math/bits"
	"slices"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// Shapes are static, so a step costs what its span of the cache does, however little of that is filled. Spans are powers of two, so that
// prompts of other lengths find their kernels compiled.
const (
	chunk      = 64  // the tokens of a prefill step
	leastSpan  = 512 // below which attention costs little beside the weights
	spanGrowth = 4
)

// planSteps returns a prefill step for a prompt, and decode steps with growing spans that reach a length. No span is beyond the limit.
func planSteps(prompt, length, limit int) []hf.Step {
	spanFor := func(n int) int { return min(max(1<<bits.Len(uint(n-1)), leastSpan), limit) }
	steps := []hf.Step{{Tokens: chunk, Span: spanFor(prompt)}}
	for span, reached := spanFor(prompt+1), prompt; reached < length; span = min(span*spanGrowth, spanFor(length)) {
		steps, reached = append(steps, hf.Step{Entry: fmt.Sprint("decode.", span), Tokens: 1, Span: span}), span
	}
	return steps
}

// stepped is a pretrained model whose entry points are some steps.
type stepped struct {
	frontend.Pretrained
	steps []hf.Step
}

// Inputs implements [frontend.Model].
func (s stepped) Inputs() []frontend.Input {
	dims := []frontend.Dim{{Size: 1}, {Size: s.steps[0].Tokens}}
	return []frontend.Input{{Name: hf.InputIDs, Dims: dims}, {Name: hf.PositionIDs, Dims: dims}}
}

// Build implements [frontend.Model].
func (s stepped) Build(o frontend.Options) (*ir.Module, error) { return s.BuildSteps(s.steps, o.Warn) }

func compile(model *hf.Model, steps []hf.Step, job driver.Job) (p *driver.Program, err error) {
	job.Loss, job.Ranks = passes.NoLoss, 1
	err = mapfile.Guard(func() error {
		p, err = driver.CompileModel(stepped{frontend.Pretrained{Model: model}, steps}, job)
		return err
	})
	return p, err
}

// withDecoder compiles some steps of a model, and calls use with an empty cache.
func withDecoder(ctx context.Context, model *hf.Model, steps []hf.Step, o Options, use func(context.Context, *decoder) error) error {
	o.Job.Expect(model.Dir(), o.Weights)
	p, err := compile(model, steps, o.Job)
	if err != nil {
		return err
	}
	defer p.Close()
	if o.Weights != "" {
		if err := p.LoadWeights(o.Weights); err != nil {
			return err
		}
	}
	return p.RunAlone(ctx, o.RunOptions, func(ctx context.Context, e *runtime.Engine) error { return use(ctx, &decoder{engine: e, steps: steps}) })
}

// A decoder is an engine whose cache holds the start of one sequence.
type decoder struct {
	engine *runtime.Engine
	steps  []hf.Step
	cached int
	logits []float64
}

// advance caches the rest of a sequence, and returns the logits of the token that follows it. The next call overwrites them.
func (d *decoder) advance(ctx context.Context, sequence []int32) ([]float64, error) {
	step := d.steps[0]
	if d.cached > 0 {
		step = d.steps[slices.IndexFunc(d.steps, func(s hf.Step) bool { return s.Tokens == 1 && s.Span >= len(sequence) })]
	}
	if err := d.engine.SetEntry(step.Entry); err != nil {
		return nil, err
	}
	d.engine.Eval()
	ids, positions := ir.NewTensor(ir.TypeOf(ir.I64, 1, step.Tokens)), ir.NewTensor(ir.TypeOf(ir.I64, 1, step.Tokens))
	for ; d.cached < len(sequence); d.cached = min(d.cached+step.Tokens, len(sequence)) {
		for i := range step.Tokens {
			at := min(d.cached+i, len(sequence)-1)
			ids.SetInt(i, int64(sequence[at]))
			positions.SetInt(i, int64(at))
		}
		if err := context.Cause(ctx); err != nil {
			return nil, err
		}
		if _, err := d.engine.Forward(ctx, runtime.Tensors{hf.InputIDs: ids, hf.PositionIDs: positions}); err != nil {
			return nil, err
		}
	}
	logits, err := d.engine.Output(hf.Logits)
	if err != nil {
		return nil, err
	}
	d.logits = d.logits[:0]
	for i := range logits.Size() {
		d.logits = append(d.logits, logits.Float(i))
	}
	return d.logits, nil
}
