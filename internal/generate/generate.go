// Package generate continues a prompt with a causal language model, one token at a time. docs/generate.md is the manual.
package generate

import (
	"cmp"
	"context"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/option"
)

// Options say how to run a model, and when to stop.
type Options struct {
	Settings
	driver.RunOptions
	Job     driver.Job // its adapter, precision and target
	Weights string     // replace the model's own
	Ends    []int32    // the tokens that end the text

	OnToken func(id int32) error // hears each token as it is chosen; may be nil
}

// Open returns the model in a folder, if it is one that can generate.
func Open(dir string) (*hf.Model, error) {
	format, err := frontend.Detect(dir)
	if err != nil {
		return nil, err
	} else if format != frontend.HuggingFace {
		return nil, cmp.Or(driver.RefuseAdapter(dir),
			badinput.Errorf("%s is not a Hugging Face model, and no other can generate; give a folder with a config.json, or hf://OWNER/NAME", dir))
	}
	model, err := hf.Open(dir)
	if err == nil && model.Task() != hf.CausalLM {
		return nil, badinput.Errorf("%s is a %s, which cannot generate; give a causal language model", dir, model.Architecture(nil))
	}
	return model, err
}

// Run returns the tokens that follow a prompt, through the end token if one comes. With an error, it returns those that it had chosen.
func Run(ctx context.Context, model *hf.Model, prompt []int32, o Options) ([]int32, error) {
	if err := o.check(); err != nil {
		return nil, badinput.Errorf("%w", err)
	}
	own, err := readSettings(model.Dir(), o.Job.Warn)
	if err != nil {
		return nil, err
	}
	room := model.MaxLength() - len(prompt)
	switch {
	case len(prompt) == 0:
		return nil, badinput.Errorf("the prompt has no tokens; give the model some text to continue")
	case room < 1:
		return nil, badinput.Errorf("the prompt has %d tokens, and the model's context holds %d, with the new ones; shorten the prompt", len(prompt), model.MaxLength())
	case o.MaxNewTokens != nil && *o.MaxNewTokens > room:
		return nil, badinput.Errorf("the model's context holds %d tokens and the prompt has %d, so %d more do not fit; shorten the prompt, or give %v %d",
			model.MaxLength(), len(prompt), *o.MaxNewTokens, option.MaxNewTokens, room)
	}
	length := len(prompt) + min(*cmp.Or(o.MaxNewTokens, own.MaxNewTokens, new(DefaultNewTokens)), room)
	sampler, sequence, ended := newSampler(o.Settings, own, o.Seed), slices.Clone(prompt), false
	for err == nil && !ended && len(sequence) < length { // more than once only if the cache must be filled again
		limit := model.CacheLimit(len(sequence))
		last := min(length-1, limit) // the model does not read the last token
		err = withDecoder(ctx, model, planSteps(len(sequence), last, limit), o, func(ctx context.Context, d *decoder) error {
			for !ended && len(sequence) <= last {
				logits, err := d.advance(ctx, sequence)
				if err != nil {
					return err
				}
				id, err := sampler.next(logits, sequence)
				if err != nil {
					return err
				}
				if sequence, ended = append(sequence, id), slices.Contains(o.Ends, id); o.OnToken != nil {
					if err := o.OnToken(id); err != nil {
						return err
					}
				}
			}
			return nil
		})
	}
	return sequence[len(prompt):], err
}
