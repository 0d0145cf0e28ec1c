package acceptance

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
)

var draws = flag.Int("draws", 8, "how many random jobs to compare with one rank")

func TestAnyShardingMatchesOneRank(t *testing.T) {
	t.Parallel()
	const steps, globalBatch = 3, 60
	want := train(t, awkward.on(1, 1, globalBatch).compile(t), steps, deepSpeedPattern)
	for seed := range *draws {
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		divisor := func(n, most int) int {
			for {
				if d := 1 + random.IntN(most); n%d == 0 {
					return d
				}
			}
		}
		elements := func() int { return 1 << random.IntN(9) }
		stage, ranks := seed%4, divisor(globalBatch, 12)
		accumulation := divisor(globalBatch/ranks, 5)
		j := awkward.on(ranks, accumulation, globalBatch/ranks/accumulation).with(zero(stage), bucketOf(elements()),
			fmt.Sprint("zero_optimization.allgather_bucket_size=", elements()),
			fmt.Sprint("zero_optimization.stage3_prefetch_bucket_size=", elements()),
			fmt.Sprint("zero_optimization.stage3_param_persistence_threshold=", elements()-1),
			fmt.Sprint("gradient_predivide_factor=", 1+random.IntN(3)))
		step := deepSpeedPattern
		if stage < 2 && random.IntN(2) == 0 {
			step = paddlePattern
		}
		subtest(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			wantNear(t, fmt.Sprintf("%d ranks × %d passes with %q", ranks, accumulation, j.Set), train(t, j.compile(t), steps, step), want)
		})
	}
}
