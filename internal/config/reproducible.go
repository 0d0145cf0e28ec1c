package config

import (
	"fmt"
	"math"
	"strings"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

const (
	keyReproducible      = "dscc.reproducible"
	keyReproducibleLimit = "dscc.reproducible_limit"
)

// reproducible refuses, in one message, every setting under which the weights would depend on the plan.
func (r resolver) reproducible(c Config) (strategy.Reproducible, error) {
	if !get(r.values, keyReproducible, false) {
		return strategy.Reproducible{}, nil
	}
	var obstacles []string
	if c.Backend == SlowMomentum {
		obstacles = append(obstacles, fmt.Sprintf("SlowMo trains other weights on each node (choose another %s)", keyBackend))
	}
	if c.Splits != (strategy.Splits{}) {
		obstacles = append(obstacles, fmt.Sprintf("a layer that is split over ranks adds up its terms in another order (remove %s, %s and %s)",
			keyTensor, keySequence, keyExperts))
	}
	if c.FP8 > 0 {
		obstacles = append(obstacles, "FP8 takes its scales from each rank's own history (turn msamp.enabled off)")
	}
	if c.GradType != ir.F32 {
		obstacles = append(obstacles, fmt.Sprintf("gradients would be rounded to %s as they accumulate (remove %s, %s or %s)",
			dtypeNames[c.GradType], keyGradType, keyMainGrad, keyLeanFP16))
	}
	if wire := c.Reduction.Wire; wire != ir.F32 && wire != c.GradType {
		obstacles = append(obstacles, fmt.Sprintf("gradients would be rounded to %s between ranks (remove %s or %s)", dtypeNames[wire], keyWire, keyHook))
	}
	if len(obstacles) > 0 {
		return strategy.Reproducible{}, fmt.Errorf("%s cannot keep its promise: %s", keyReproducible, strings.Join(obstacles, "; "))
	}
	if c.Reduction.Predivide != 1 {
		r.note("%s sums gradients exactly, so nothing is divided before the sum", keyReproducible)
	}
	return strategy.Reproducible{On: true, Limit: math.Exp2(math.Ceil(math.Log2(get(r.values, keyReproducibleLimit, 0x1p20))))}, nil
}
