package config

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

const (
	mebibyte           = 1 << 20
	defaultBucketBytes = 25 * mebibyte
	defaultMicroBatch  = 8
)

// resolver applies the defaults, and the rules that tie keys together.
type resolver struct {
	*values
	Options
	hasFile bool
}

func (r resolver) resolve() (c Config, err error) {
	c = Config{Ranks: r.Ranks, Precision: ir.F32, Clip: get(r.values, "gradient_clipping", 0.0), BucketBytes: r.bucketBytes()}
	if get(r.values, "bf16.enabled", false) {
		c.Precision = ir.BF16
	}
	if c.MicroBatch, c.Accumulation, err = r.batch(); err != nil {
		return c, err
	}
	if c.Optimizer, err = r.optimizer(); err != nil {
		return c, err
	}
	c.Schedule, err = r.schedule()
	return c, err
}

// batch completes the triple: batch = micro × accumulation × ranks.
func (r resolver) batch() (micro, accumulation int, err error) {
	stated := func(path string) int {
		n, _ := r.byPath[path].(int)
		return n
	}
	batch, micro, accumulation := stated(keyBatch), stated(keyMicroBatch), stated(keyAccumulation)
	free := !r.hasFile || r.isAuto(keyMicroBatch) || r.isAuto(keyBatch)
	switch {
	case micro > 0:
	case batch == 0 && !free:
		return 0, 0, fmt.Errorf("there is no batch size; set %s or %s", keyMicroBatch, keyBatch)
	case batch == 0:
		micro = cmp.Or(r.DefaultMicroBatch, defaultMicroBatch)
	case free && accumulation == 0 && r.DefaultMicroBatch > 0:
		micro = r.DefaultMicroBatch
	default:
		accumulation = cmp.Or(accumulation, 1)
		if unit := accumulation * r.Ranks; batch%unit != 0 {
			return 0, 0, indivisible(batch, keyAccumulation, accumulation, r.Ranks)
		}
		micro = batch / (accumulation * r.Ranks)
	}
	if accumulation == 0 && batch%(micro*r.Ranks) != 0 {
		return 0, 0, indivisible(batch, keyMicroBatch, micro, r.Ranks)
	}
	accumulation = cmp.Or(accumulation, batch/(micro*r.Ranks), 1)

	product := float64(micro) * float64(accumulation) * float64(r.Ranks) // an int could overflow
	sum := fmt.Sprintf("%s %d × %s %d × %d ranks = %.0f", keyMicroBatch, micro, keyAccumulation, accumulation, r.Ranks, product)
	switch {
	case batch > 0 && float64(batch) != product:
		return 0, 0, fmt.Errorf("%s is %d, but %s; change one, or leave one out to have it derived", keyBatch, batch, sum)
	case !within(product, 1, math.MaxInt32):
		return 0, 0, fmt.Errorf("%s samples a step, and the limit is %d; lower one", sum, math.MaxInt32)
	}
	r.byPath[keyBatch], r.byPath[keyMicroBatch], r.byPath[keyAccumulation] = int(product), micro, accumulation
	return micro, accumulation, nil
}

func indivisible(batch int, path string, factor, ranks int) error {
	unit := factor * ranks
	below := batch / unit * unit
	choices := fmt.Sprint(below + unit)
	if below > 0 {
		choices = fmt.Sprint(below, " or ", choices)
	}
	return fmt.Errorf("%s %d is not a multiple of %s %d × %d ranks = %d; make it %s", keyBatch, batch, path, factor, ranks, unit, choices)
}

func (r resolver) bucketBytes() int {
	bytes := 4 * get(r.values, keyReduceBucket, defaultBucketBytes/4)
	if r.stated(keyBucketCap) {
		if r.stated(keyReduceBucket) {
			r.note("%s has no effect, as %s is set", keyReduceBucket, keyBucketCap)
		}
		bytes = int(math.Ceil(get(r.values, keyBucketCap, 0.0) * mebibyte))
	}
	return max(bytes, 1)
}

func (r resolver) optimizer() (Optimizer, error) {
	if r.hasFile && !r.stated(keyOptimizer) {
		r.note("there is no %s, so the optimizer is AdamW", keyOptimizer)
	}
	o := Optimizer{
		Algorithm:   Algorithm(get(r.values, keyOptimizer, string(AdamW))),
		WeightDecay: get(r.values, "optimizer.params.weight_decay", 0.0),
	}
	if o.Algorithm == SGD {
		o.Momentum = get(r.values, "optimizer.params.momentum", 0.0)
		o.Nesterov = get(r.values, "optimizer.params.nesterov", false)
		if o.Nesterov && o.Momentum == 0 {
			return o, errors.New("optimizer.params.nesterov needs momentum; set optimizer.params.momentum above 0")
		}
		return o, nil
	}
	o.Betas = get(r.values, "optimizer.params.betas", [2]float64{0.9, 0.999})
	o.Epsilon = get(r.values, "optimizer.params.eps", 1e-8)
	o.BiasCorrection = get(r.values, "optimizer.params.bias_correction", true)
	if get(r.values, "optimizer.params.adam_w_mode", true) {
		o.Algorithm = AdamW
	} else if o.Algorithm == AdamW {
		r.note("optimizer.params.adam_w_mode has no effect unless %s is Adam", keyOptimizer)
	}
	return o, nil
}

func (r resolver) schedule() (program.Schedule, error) {
	lr := get(r.values, keyLR, 1e-3)
	if !r.stated(keyScheduler) {
		if r.mentions("scheduler") {
			return program.Schedule{}, fmt.Errorf("the scheduler has params but no type; set %s to WarmupLR", keyScheduler)
		}
		return program.Schedule{MaxLR: lr}, nil
	}
	s := program.Schedule{
		Kind:         program.WarmupLR,
		MinLR:        get(r.values, "scheduler.params.warmup_min_lr", 0.0),
		MaxLR:        get(r.values, keyMaxLR, lr),
		WarmupSteps:  get(r.values, keyWarmupSteps, 1000),
		LinearWarmup: get(r.values, "scheduler.params.warmup_type", "log") == "linear",
	}
	if r.stated(keyLR) && lr != s.MaxLR {
		r.note("%s = %g has no effect, as the scheduler sets the rate from %s = %g", keyLR, lr, keyMaxLR, s.MaxLR)
	}
	if 0 < r.TotalSteps && r.TotalSteps < s.WarmupSteps {
		r.note("the run ends at step %d, still warming up: %s is %d", r.TotalSteps, keyWarmupSteps, s.WarmupSteps)
	}
	return s, nil
}
