package config

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// dtypeNames spells element types as DeepSpeed does.
var dtypeNames = map[ir.DType]string{ir.F32: "fp32", ir.F16: "fp16", ir.BF16: "bf16"}

func (r resolver) dtype(path string, fallback ir.DType) ir.DType {
	chosen := get(r.values, path, dtypeNames[fallback])
	for dtype, name := range dtypeNames {
		if name == chosen {
			return dtype
		}
	}
	return fallback
}

func (r resolver) amp() (strategy.AMP, error) {
	a := strategy.AMP{
		Level: strategy.Level(get(r.values, keyLevel, string(strategy.NoLevel))),
		White: get[[]string](r.values, keyWhiteList, nil),
		Black: get[[]string](r.values, keyBlackList, nil),
	}
	if a.Level == strategy.NoLevel && len(a.White)+len(a.Black) > 0 {
		return a, fmt.Errorf("%s and %s need a level; set %s to O1 or O2", keyWhiteList, keyBlackList, keyLevel)
	}
	for _, name := range a.White {
		if slices.Contains(a.Black, name) {
			return a, fmt.Errorf("%s is in both %s and %s; remove it from one", show(name), keyWhiteList, keyBlackList)
		}
	}
	return a, nil
}

func (r resolver) precision(level strategy.Level) (ir.DType, error) {
	lean := get(r.values, keyLeanFP16, false)
	switch bf16, fp16 := get(r.values, "bf16.enabled", false), get(r.values, "fp16.enabled", false); {
	case bf16 && fp16:
		return ir.Void, errors.New("bf16.enabled and fp16.enabled are both true; turn one off")
	case bf16 && lean:
		return ir.Void, r.conflict(keyLeanFP16, "bf16.enabled", "it means fp16")
	case lean:
		r.note("%s means fp16 with gradients accumulated in fp16; the master weights stay float32", keyLeanFP16)
		return ir.F16, nil
	case bf16:
		return ir.BF16, nil
	case fp16:
		return ir.F16, nil
	case level != strategy.NoLevel:
		r.note("%s is %s, and neither bf16 nor fp16 is enabled, so the precision is bf16", keyLevel, level)
		return ir.BF16, nil
	}
	return ir.F32, nil
}

// checkDataTypes reads the keys that, in DeepSpeed too, can only confirm the precision, or that ask for less of it.
func (r resolver) checkDataTypes(precision ir.DType) error {
	if r.dtype(keyBufferType, ir.F32) != ir.F32 {
		r.overrule(keyBufferType, "buffers keep the model's own type")
	}
	if r.dtype(keyParamType, precision) != precision {
		return fmt.Errorf("%s, but the precision is %s; remove it, or make bf16.enabled and fp16.enabled agree with it", r.quote(keyParamType), dtypeNames[precision])
	}
	return nil
}

func (r resolver) lossScale(precision ir.DType) (s program.LossScale, err error) {
	if precision != ir.F16 {
		return s, nil
	}
	if s.Initial = get(r.values, "fp16.loss_scale", 0.0); s.Initial != 0 {
		if s.Initial < program.MinLossScale {
			err = fmt.Errorf("fp16.loss_scale is %g; make it at least %.3g, or 0 for a dynamic scale", s.Initial, program.MinLossScale)
		}
		return s, err
	}
	power := get(r.values, "fp16.initial_scale_power", 16)
	s = program.LossScale{
		Initial:     math.Ldexp(1, power),
		Dynamic:     true,
		Window:      get(r.values, "fp16.loss_scale_window", 1000),
		Hysteresis:  max(get(r.values, "fp16.hysteresis", 2), 1), // 0 acts as 1, and marks a scale that is static
		Consecutive: get(r.values, "fp16.consecutive_hysteresis", false),
		Min:         max(get(r.values, "fp16.min_loss_scale", 1.0), program.MinLossScale), // 0 asks for no floor
	}
	switch {
	case s.Window == 0:
		err = errors.New("fp16.loss_scale_window is 0; make it at least 1, or set fp16.loss_scale for a static scale")
	case s.Min > s.Initial:
		err = fmt.Errorf("fp16.min_loss_scale is %g, above the first scale, 2^%d; lower it, or raise fp16.initial_scale_power", s.Min, power)
	}
	return s, err
}

// gradType reconciles DeepSpeed's key with Paddle's and fairseq's.
func (r resolver) gradType(precision ir.DType, level strategy.Level) (ir.DType, error) {
	if get(r.values, keyLeanFP16, false) {
		const why = "it accumulates gradients in fp16"
		switch {
		case r.dtype(keyGradType, ir.F16) != ir.F16:
			return ir.Void, r.conflict(keyLeanFP16, keyGradType, why)
		case get(r.values, keyMainGrad, false):
			return ir.Void, r.conflict(keyLeanFP16, keyMainGrad, why)
		}
		return ir.F16, nil
	}
	mainGrad, implied := get(r.values, keyMainGrad, true), ir.F32
	switch {
	case mainGrad:
	case level == strategy.O2:
		implied = precision
	default:
		r.overrule(keyMainGrad, "%s is not O2", keyLevel)
		return r.dtype(keyGradType, ir.F32), nil
	}
	dtype := r.dtype(keyGradType, implied)
	if dtype != implied && r.stated(keyMainGrad) {
		return dtype, fmt.Errorf("%s = %t accumulates gradients in %s, but %s is %s; remove one",
			keyMainGrad, mainGrad, dtypeNames[implied], keyGradType, dtypeNames[dtype])
	}
	return dtype, nil
}
