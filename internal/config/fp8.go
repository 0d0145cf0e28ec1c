package config

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// fp8Levels names the levels from 1.
var fp8Levels = []string{"O1", "O2", "O3"}

// fp8 needs c's backend, sharding, precision and optimizer.
func (r resolver) fp8(c Config) (strategy.FP8Level, error) {
	if !get(r.values, keyFP8, false) {
		return 0, nil
	}
	level := strategy.FP8Level(1 + slices.Index(fp8Levels, get(r.values, keyFP8Level, fp8Levels[0])))
	const wholeWeights = "a scaled weight must stay whole, and the same on every replica"
	switch a := c.Optimizer.Algorithm; {
	case a != strategy.Adam && a != strategy.AdamW:
		return 0, r.conflict(keyFP8, keyOptimizer, "only Adam and AdamW have an FP8 form")
	case c.Sharding.Stage == 3:
		return 0, r.conflict(keyFP8, keyStage, wholeWeights)
	case c.Backend.ownsWeights():
		return 0, r.conflict(keyFP8, r.backendKey(), wholeWeights)
	case c.AMP.Level != strategy.NoLevel:
		return 0, r.conflict(keyFP8, keyLevel, "each chooses the precision of matmuls and weights")
	case r.hook() != ir.Void:
		return 0, r.conflict(keyFP8, keyHook, "gradients already travel in FP8")
	case c.GradType != ir.F32:
		narrower := keyGradType
		if get(r.values, keyLeanFP16, false) {
			narrower = keyLeanFP16
		}
		return 0, r.conflict(keyFP8, narrower, "FP8 needs gradients summed in float32")
	case level == 3 && c.Sharding.Stage == 0:
		return 0, fmt.Errorf("%s O3 requires ZeRO 1 or 2; set %s, or use O2", keyFP8Level, keyStage)
	}
	return level, nil
}
