package train

import (
	"cmp"
	"context"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/runtime"
)

// heldOut is the data that a training run is evaluated on. A nil one is never due.
type heldOut struct {
	*sweep
	every int // steps
	warn  func(string)
}

func newHeldOut(p *driver.Program, o *Options, perEpoch int) (*heldOut, error) {
	switch {
	case o.EvalEvery < 0:
		return nil, badinput.Errorf("%v is %d; it must not be negative", option.EvalEvery, o.EvalEvery)
	case o.EvalData == nil && o.EvalEvery > 0:
		return nil, badinput.Errorf("%v needs data to evaluate on; give it with %v", option.EvalEvery, option.EvalData.Taking("FILE"))
	case o.EvalData == nil:
		return nil, nil
	}
	v, err := newEvaluator(p, o.EvalData)
	return &heldOut{v, cmp.Or(o.EvalEvery, perEpoch), p.Warn}, err
}

// after evaluates the weights that a step left, if that is due. Every rank calls it.
func (h *heldOut) after(ctx context.Context, engine *runtime.Engine, step, last int) (*Evaluation, error) {
	if h == nil || step%h.every != 0 && step != last {
		return nil, nil
	}
	result, err := h.evaluate(ctx, engine)
	if err != nil {
		return nil, err
	}
	if !driver.IsFinite(result.Loss) && engine.Rank() == 0 {
		h.warn(notFiniteInData(h.locate(result, engine)).Error())
	}
	return &result.Evaluation, nil
}
