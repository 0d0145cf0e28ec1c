package config

import (
	"errors"
	"fmt"
)

func (r resolver) optimizer() (o Optimizer, err error) {
	if r.hasFile && !r.stated(keyOptimizer) {
		r.note("there is no %s, so the optimizer is AdamW", keyOptimizer)
	}
	o = Optimizer{
		Algorithm:   Algorithm(get(r.values, keyOptimizer, string(AdamW))),
		WeightDecay: get(r.values, keyDecay, 0.0),
		NoDecay:     get(r.values, "dscc.no_decay", false),
	}
	if o.Groups, err = readGroups(get[any](r.values, keyGroups, []any{})); err != nil {
		return o, err
	}
	if o.Algorithm.hasBetas() {
		o.Betas = get(r.values, keyBetas, [2]float64{0.9, 0.999})
	}
	switch o.Algorithm {
	case Adam, AdamW:
		o.Epsilon = get(r.values, optimizerParams+"eps", 1e-8)
		o.BiasCorrection = get(r.values, optimizerParams+"bias_correction", true)
		if get(r.values, optimizerParams+"adam_w_mode", true) {
			o.Algorithm = AdamW
		} else if o.Algorithm == AdamW {
			r.overrule(optimizerParams+"adam_w_mode", "%s is AdamW and not Adam", keyOptimizer)
		}
		if get(r.values, optimizerParams+"torch_adam", false) {
			r.torchAdam(&o)
		}
	case SGD:
		o.Momentum = get(r.values, optimizerParams+"momentum", 0.0)
		o.Nesterov = get(r.values, optimizerParams+"nesterov", false)
		if o.Nesterov && o.Momentum == 0 {
			err = errors.New("optimizer.params.nesterov needs momentum; set optimizer.params.momentum above 0")
		}
	case Lamb:
		o.Epsilon = get(r.values, optimizerParams+"eps", 1e-8)
		o.EpsilonInsideSqrt = get(r.values, optimizerParams+"eps_inside_sqrt", false)
		o.BiasCorrection = get(r.values, optimizerParams+"bias_correction", true)
		o.MinTrust = get(r.values, optimizerParams+"min_coeff", 0.01)
		o.MaxTrust = get(r.values, optimizerParams+"max_coeff", 10.0)
		if o.MinTrust > o.MaxTrust {
			err = fmt.Errorf("optimizer.params.min_coeff is %g, above max_coeff, %g; change one", o.MinTrust, o.MaxTrust)
		}
	case Adagrad:
		o.Epsilon = get(r.values, optimizerParams+"eps", 1e-10)
		o.InitialSum = get(r.values, optimizerParams+"initial_accumulator_value", 0.0)
	}
	return o, err
}

// torchAdam makes o torch.optim's Adam or AdamW. The rule is the same as DeepSpeed's own, and one default is not.
func (r resolver) torchAdam(o *Optimizer) {
	switch {
	case o.Algorithm == Adam && get(r.values, optimizerParams+"decoupled_weight_decay", false):
		o.Algorithm = AdamW
	case o.Algorithm == AdamW && !r.stated(keyDecay) && !r.isAuto(keyDecay):
		o.WeightDecay = 0.01
		r.note("there is no %s, so it is %g, as in the torch.optim.AdamW that torch_adam selects", keyDecay, o.WeightDecay)
	}
}

func (a Algorithm) hasBetas() bool { return a != SGD && a != Adagrad }

func (a Algorithm) defaultLR() float64 {
	if a == Adagrad {
		return 1e-2
	}
	return 1e-3
}
