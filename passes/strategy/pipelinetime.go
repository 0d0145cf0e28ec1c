package strategy

import "slices"

// Timeline is when the stages of a pipeline run their passes in one step.
type Timeline struct {
	Passes [][]TimedPass // of each stage, in order
	End    float64
}

// TimedPass is one pass of one micro-batch.
type TimedPass struct {
	Task
	MicroBatch int
	Begin, End float64
}

// Timeline plays [Pipeline.Training] with the given duration of each task. A transfer begins when both its stages
// have reached it, and takes what its send costs. The work is linear in the passes.
func (p Pipeline) Timeline(microBatches int, cost func(stage int, t Task) float64) Timeline {
	line := Timeline{Passes: make([][]TimedPass, p.Stages)}
	todo, now, runs := make([][]Task, p.Stages), make([]float64, p.Stages), make([][WeightPass + 1]int, p.Stages*p.ChunksPerStage())
	for stage := range todo {
		todo[stage] = slices.Concat(p.Training(stage, microBatches)...)
	}
	advance := func(stage int) bool {
		t := todo[stage][0]
		switch peer, theirs, meets := p.Peer(stage, t); {
		case !meets:
			micro, begin := &runs[t.Chunk*p.Stages+stage][t.Action], now[stage]
			now[stage] += cost(stage, t)
			line.Passes[stage] = append(line.Passes[stage], TimedPass{t, *micro, begin, now[stage]})
			*micro++
		case t.Action == Receive || t.Action == ReceiveGrad || todo[peer][0] != theirs:
			return false
		default:
			now[stage] = max(now[stage], now[peer]) + cost(stage, t)
			now[peer], todo[peer] = now[stage], todo[peer][1:]
		}
		todo[stage] = todo[stage][1:]
		return true
	}
	for moved := true; moved; {
		moved = false
		for stage := range todo {
			for len(todo[stage]) > 0 && advance(stage) {
				moved = true
			}
		}
	}
	line.End = slices.Max(now)
	return line
}

// Idle is how long a stage runs no pass.
func (l Timeline) Idle(stage int) float64 {
	idle := l.End
	for _, pass := range l.Passes[stage] {
		idle -= pass.End - pass.Begin
	}
	return idle
}
