package page

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/dscc-dev/dscc/passes/strategy"
)

// maxMicroBatches is the most whose passes a page draws.
const maxMicroBatches = 128

// timeline is when the stages of a pipeline run their passes, under one schedule.
type timeline struct {
	Schedule strategy.PipelineSchedule `json:"schedule"`
	Compiled bool                      `json:"compiled"` // it is the program's, and not a sketch from the times of the program's passes
	Seconds  float64                   `json:"seconds"`
	Idle     float64                   `json:"idle"`  // the share of those, in the mean stage
	Shown    float64                   `json:"shown"` // the seconds that are drawn
	Stages   [][]timedPass             `json:"stages"`
}

type timedPass struct {
	Kind       string  `json:"kind"`
	Chunk      int     `json:"chunk"`
	MicroBatch int     `json:"micro_batch"`
	Begin      float32 `json:"begin"`
	End        float32 `json:"end"`
}

// passKinds names the routine of each pass.
var passKinds = map[strategy.Action]string{strategy.ForwardPass: "forward", strategy.BackwardPass: "backward", strategy.WeightPass: "backward.weights"}

// timelines gives that of the program, and then those of the other schedules.
func (p *Page) timelines(stages []*stage) []timeline {
	if len(stages) == 1 {
		return []timeline{}
	}
	compiled := strategy.Timeline{}
	forward, backward := make([]float64, len(stages)), make([]float64, len(stages)) // seconds for a micro-batch
	n := p.Program.Settings.Accumulation
	for i, s := range stages {
		passes := s.passes()
		for _, pass := range passes {
			if compiled.End = max(compiled.End, pass.End); pass.Action == strategy.ForwardPass {
				forward[i] += (pass.End - pass.Begin) / float64(n)
			} else {
				backward[i] += (pass.End - pass.Begin) / float64(n)
			}
		}
		compiled.Passes = append(compiled.Passes, passes)
	}
	own := cmp.Or(p.Pipeline.Schedule, strategy.OneForwardOneBackward)
	all := []timeline{timelineOf(own, compiled)}
	all[0].Compiled = true
	for _, schedule := range []strategy.PipelineSchedule{strategy.OneForwardOneBackward, strategy.Interleaved, strategy.ZeroBubble} {
		if other := (strategy.Pipeline{Stages: len(stages), Schedule: schedule, Chunks: 2}); schedule != own {
			all = append(all, timelineOf(schedule, other.Timeline(n, func(stage int, t strategy.Task) float64 {
				switch {
				case t.Action == strategy.ForwardPass:
					return forward[stage] / float64(other.ChunksPerStage())
				case passKinds[t.Action] == "":
					return 0
				case schedule == strategy.ZeroBubble:
					return backward[stage] / 2
				}
				return backward[stage] / float64(other.ChunksPerStage())
			})))
		}
	}
	return all
}

// passes lists the runs that are passes, each from its first kernel to its last.
func (s *stage) passes() (passes []strategy.TimedPass) {
	earlier := map[strategy.Task]int{}
	for _, run := range s.Runs {
		r := s.Routines[run.Routine]
		name, chunk, _ := strings.Cut(r.Name, ".chunk")
		for action, kind := range passKinds {
			if kind != name {
				continue
			}
			pass := strategy.TimedPass{Task: strategy.Task{Action: action}, Begin: -1}
			pass.Chunk, _ = strconv.Atoi(chunk) // the first has no number
			for i, in := range r.Instrs {
				if in.Op == "call" {
					if pass.End = float64(run.Times[2*i+1]); pass.Begin < 0 {
						pass.Begin = float64(run.Times[2*i])
					}
				}
			}
			if pass.MicroBatch = earlier[pass.Task]; pass.Begin >= 0 {
				passes = append(passes, pass)
			}
			earlier[pass.Task]++
		}
	}
	return passes
}

func timelineOf(schedule strategy.PipelineSchedule, line strategy.Timeline) timeline {
	t := timeline{Schedule: schedule, Seconds: line.End, Shown: line.End}
	if cut := slices.IndexFunc(line.Passes[0], func(pass strategy.TimedPass) bool { return pass.MicroBatch == maxMicroBatches }); cut >= 0 {
		t.Shown = line.Passes[0][cut].Begin
	}
	for stage, passes := range line.Passes {
		t.Idle += line.Idle(stage) / cmp.Or(line.End, 1) / float64(len(line.Passes))
		shown := []timedPass{}
		for _, pass := range passes {
			if pass.Begin < t.Shown {
				shown = append(shown, timedPass{passKinds[pass.Action], pass.Chunk, pass.MicroBatch, float32(pass.Begin), float32(pass.End)})
			}
		}
		t.Stages = append(t.Stages, shown)
	}
	return t
}
