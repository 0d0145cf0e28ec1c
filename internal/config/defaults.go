package config

import (
	"fmt"
	"strings"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// noteDefaults says which value the run uses wherever a file leaves out a key whose default is not
// the same in dscc and in every release of DeepSpeed. Bucket sizes, which only change the speed, are left out.
func (r resolver) noteDefaults(c Config) {
	var used []string
	uses := func(matters bool, value any, upstream string, paths ...string) {
		for _, path := range paths {
			matters = matters && !r.stated(path) && !r.isAuto(path)
		}
		if _, name := splitPath(paths[0]); matters {
			used = append(used, fmt.Sprintf("%s = %v (%s)", name, value, upstream))
		}
	}
	narrow, reduces := c.Precision != ir.F32, c.Replicas() > 1
	uses(true, c.Clip, "0 in older releases, 1 in newer ones", keyClipping)
	uses(!ownsRate(c.Schedule.Kind), c.Schedule.MaxLR, "the training script's", keyLR, keyOptimizer, keyMaxLR)
	uses(c.Schedule.Kind == program.WarmupLR, c.Schedule.MaxLR, "0.001 in older releases, the optimizer's lr in newer ones", keyMaxLR)
	uses(c.Schedule.Kind == program.WarmupDecayLR, c.Schedule.MaxLR, "0.001", keyMaxLR)
	uses(c.LossScale.Dynamic, 16, "16, or 32 under ZeRO in older releases", "fp16.initial_scale_power")
	uses(narrow && c.GradType == ir.F32, "fp32", "the model's type", keyGradType)
	uses(narrow && reduces && c.Reduction.Wire == ir.F32, "fp32", "the model's type", keyWire)
	if r.hasFile && used != nil {
		r.note("defaults in use, with DeepSpeed's in brackets: %s", strings.Join(used, ", "))
	}
}
