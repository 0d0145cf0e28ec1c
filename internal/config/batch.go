package config

import (
	"cmp"
	"fmt"
	"math"

	"github.com/dscc-dev/dscc/ir"
)

const (
	defaultMicroBatch = 8
	maxFactor         = ir.MaxRepeats // of a batch
)

// batch completes the triple: batch = micro × accumulation × replicas.
func (r resolver) batch(c Config) (micro, accumulation int, err error) {
	replicas := c.Replicas()
	batch, micro, accumulation := get(r.values, keyBatch, 0), get(r.values, keyMicroBatch, 0), get(r.values, keyAccumulation, 0)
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
		if unit := accumulation * replicas; batch%unit != 0 {
			return 0, 0, c.indivisible(batch, keyAccumulation, accumulation)
		}
		micro = batch / (accumulation * replicas)
	}
	if accumulation == 0 && batch%(micro*replicas) != 0 {
		return 0, 0, c.indivisible(batch, keyMicroBatch, micro)
	}
	accumulation = cmp.Or(accumulation, batch/(micro*replicas), 1)

	product := float64(micro) * float64(accumulation) * float64(replicas) // an int could overflow
	sum := fmt.Sprintf("%s %d × %s %d × %s = %.0f", keyMicroBatch, micro, keyAccumulation, accumulation, c.sharers(), product)
	switch {
	case batch > 0 && float64(batch) != product:
		return 0, 0, fmt.Errorf("%s is %d, but %s; change one, or leave one out to have it derived", keyBatch, batch, sum)
	case !within(product, 1, math.MaxInt32):
		return 0, 0, fmt.Errorf("%s samples a step, and the limit is %d; lower one", sum, math.MaxInt32)
	case max(micro, accumulation) > maxFactor:
		return 0, 0, fmt.Errorf("%s, and for each factor the limit is %d; lower it", sum, maxFactor)
	}
	r.byPath[keyBatch], r.byPath[keyMicroBatch], r.byPath[keyAccumulation] = int(product), micro, accumulation
	return micro, accumulation, nil
}

func (c Config) indivisible(batch int, path string, factor int) error {
	unit := factor * c.Replicas()
	below := batch / unit * unit
	choices := fmt.Sprint(below + unit)
	if below > 0 {
		choices = fmt.Sprint(below, " or ", choices)
	}
	return fmt.Errorf("%s %d is not a multiple of %s %d × %s = %d; make it %s", keyBatch, batch, path, factor, c.sharers(), unit, choices)
}
