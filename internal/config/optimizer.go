package config

import (
	"errors"
	"fmt"

	"github.com/dscc-dev/dscc/passes/strategy"
)

func (r resolver) optimizer() (o strategy.Optimizer, err error) {
	if r.hasFile && !r.stated(keyOptimizer) {
		r.note("there is no %s, so the optimizer is AdamW", keyOptimizer)
	}
	o = strategy.Optimizer{
		Algorithm:   strategy.Algorithm(get(r.values, keyOptimizer, string(strategy.AdamW))),
		WeightDecay: get(r.values, keyDecay, 0.0),
		NoDecay:     get(r.values, "dscc.no_decay", false),
	}
	if o.Groups, err = readGroups(get[any](r.values, keyGroups, []any{})); err != nil {
		return o, err
	}
	if hasBetas(o.Algorithm) {
		o.Betas = get(r.values, keyBetas, [2]float64{0.9, 0.999})
	}
	switch o.Algorithm {
	case strategy.Adam, strategy.AdamW:
		o.Epsilon = get(r.values, optimizerParams+"eps", 1e-8)
		o.BiasCorrection = get(r.values, optimizerParams+"bias_correction", true)
		if get(r.values, optimizerParams+"adam_w_mode", true) {
			o.Algorithm = strategy.AdamW
		} else if o.Algorithm == strategy.AdamW {
			r.overrule(optimizerParams+"adam_w_mode", "%s is AdamW and not Adam", keyOptimizer)
		}
		if get(r.values, optimizerParams+"torch_adam", false) {
			r.torchAdam(&o)
		}
	case strategy.SGD:
		o.Momentum = get(r.values, optimizerParams+"momentum", 0.0)
		o.Nesterov = get(r.values, optimizerParams+"nesterov", false)
		if o.Nesterov && o.Momentum == 0 {
			err = errors.New("optimizer.params.nesterov needs momentum; set optimizer.params.momentum above 0")
		}
	case strategy.Lamb:
		o.Epsilon = get(r.values, optimizerParams+"eps", 1e-8)
		o.EpsilonInsideSqrt = get(r.values, optimizerParams+"eps_inside_sqrt", false)
		o.BiasCorrection = get(r.values, optimizerParams+"bias_correction", true)
		o.MinTrust = get(r.values, optimizerParams+"min_coeff", 0.01)
		o.MaxTrust = get(r.values, optimizerParams+"max_coeff", 10.0)
		if o.MinTrust > o.MaxTrust {
			err = fmt.Errorf("optimizer.params.min_coeff is %g, above max_coeff, %g; change one", o.MinTrust, o.MaxTrust)
		}
	case strategy.Adagrad:
		o.Epsilon = get(r.values, optimizerParams+"eps", 1e-10)
		o.InitialSum = get(r.values, optimizerParams+"initial_accumulator_value", 0.0)
	}
	return o, err
}

// torchAdam makes o torch.optim's Adam or AdamW. The rule is the same as DeepSpeed's own, and one default is not.
func (r resolver) torchAdam(o *strategy.Optimizer) {
	switch {
	case o.Algorithm == strategy.Adam && get(r.values, optimizerParams+"decoupled_weight_decay", false):
		o.Algorithm = strategy.AdamW
	case o.Algorithm == strategy.AdamW && !r.stated(keyDecay) && !r.isAuto(keyDecay):
		o.WeightDecay = 0.01
		r.note("there is no %s, so it is %g, as in the torch.optim.AdamW that torch_adam selects", keyDecay, o.WeightDecay)
	}
}

func hasBetas(a strategy.Algorithm) bool { return a != strategy.SGD && a != strategy.Adagrad }

func defaultLR(a strategy.Algorithm) float64 {
	if a == strategy.Adagrad {
		return 1e-2
	}
	return 1e-3
}
