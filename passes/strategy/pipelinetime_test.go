package strategy

import (
	"fmt"
	"testing"
)

// costs gives whole passes to a stage, which its chunks share. Only zero bubble has a weight pass.
func costs(p Pipeline, forward, backward, weights float64) func(int, Task) float64 {
	if p.Schedule != ZeroBubble {
		backward += weights
	}
	return func(_ int, t Task) float64 {
		return map[Action]float64{ForwardPass: forward, BackwardPass: backward, WeightPass: weights}[t.Action] / float64(p.ChunksPerStage())
	}
}

func TestZeroBubbleIdlesLessAndHoldsNoMore(t *testing.T) {
	const stages, microBatches = 4, 8
	measure := func(schedule PipelineSchedule, until Action) (idle float64, live int) {
		p := Pipeline{Stages: stages, Schedule: schedule}
		line := p.Timeline(microBatches, costs(p, 1, 1, 1))
		for stage := range stages {
			idle, live = max(idle, line.Idle(stage)), max(live, mostLive(line.Passes[stage], until))
		}
		return idle, live
	}
	idle, live := measure(OneForwardOneBackward, BackwardPass)
	if idle != 9 || live != 4 {
		t.Fatalf("1F1B idles for %v and holds %d micro-batches; want 9 and 4", idle, live)
	}
	if ownIdle, ownLive := measure(ZeroBubble, WeightPass); ownIdle > 0.4*idle || ownLive > live {
		t.Errorf("zero bubble idles for %v and holds %d micro-batches, against 1F1B's %v and %d", ownIdle, ownLive, idle, live)
	}
}

// Blocking sends must cost nothing: each bubble is the one that the papers find with buffered sends.
func TestBubblesAreThePublishedOnes(t *testing.T) {
	const forward, backward, weights = 24, 36, 12
	for stages := 2; stages <= 7; stages++ {
		for n := stages; n <= 3*stages+1; n++ {
			for p, each := range map[Pipeline]int{
				{Stages: stages}:                                   forward + backward + weights,
				{Stages: stages, Schedule: ZeroBubble}:             forward + backward - weights,
				{Stages: stages, Schedule: Interleaved, Chunks: 2}: (forward + backward + weights) / 2,
				{Stages: stages, Schedule: Interleaved, Chunks: 3}: (forward + backward + weights) / 3,
			} {
				line := p.Timeline(n, costs(p, forward, backward, weights))
				if got, want := line.Idle(0), float64((stages-1)*each); got != want {
					t.Errorf("%+v, %d micro-batches: idles for %v, want %v", p, n, got, want)
				}
			}
		}
	}
}

func TestEveryPassFollowsTheOneThatFeedsIt(t *testing.T) {
	for stages := 2; stages <= 6; stages++ {
		for n := 1; n <= 2*stages+1; n++ {
			for _, p := range []Pipeline{{}, {Schedule: ZeroBubble}, {Schedule: Interleaved, Chunks: 2}, {Schedule: Interleaved, Chunks: 3}} {
				p.Stages = stages
				if err := checkOrder(p, n); err != nil {
					t.Errorf("%+v, %d micro-batches: %v", p, n, err)
				}
			}
		}
	}
}

func checkOrder(p Pipeline, n int) error {
	type key struct {
		action      Action
		part, micro int
	}
	ran, parts := map[key]TimedPass{}, p.Stages*p.ChunksPerStage()
	for stage, passes := range p.Timeline(n, costs(p, 2, 3, 1)).Passes {
		for _, pass := range passes {
			ran[key{pass.Action, pass.Chunk*p.Stages + stage, pass.MicroBatch}] = pass
		}
	}
	for micro := range n {
		var chain []key
		for part := range parts {
			chain = append(chain, key{ForwardPass, part, micro})
		}
		for part := range parts {
			chain = append(chain, key{BackwardPass, parts - 1 - part, micro})
			if own := (key{WeightPass, part, micro}); p.Schedule == ZeroBubble && ran[own].Begin < ran[key{BackwardPass, part, micro}].End {
				return fmt.Errorf("%+v is missing or early", own)
			}
		}
		for i, k := range chain[1:] {
			if pass, found := ran[k]; !found || pass.Begin < ran[chain[i]].End {
				return fmt.Errorf("%+v is missing, or begins before %+v has ended", k, chain[i])
			}
		}
	}
	return nil
}

// mostLive is the most micro-batches that a stage holds from their forward pass until the end of a later one.
func mostLive(passes []TimedPass, until Action) (most int) {
	live := 0
	for _, pass := range passes {
		switch pass.Action {
		case ForwardPass:
			live++
		case until:
			live--
		}
		most = max(most, live)
	}
	return most
}
