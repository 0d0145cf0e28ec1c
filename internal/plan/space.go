package plan

import (
	"cmp"
	"fmt"
	"iter"
	"math"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// A knob is one thing that a search chooses.
type knob int

const (
	stageCount knob = iota
	schedule        // an index into schedules
	tensorRanks
	sequenceRanks
	expertRanks
	zeroStage // or ownBackend
	recompute // 0 or 1
	microBatch
	accumulation // it follows from the rest
	knobs
)

// ownBackend is the zeroStage that keeps a job's FSDP, SlowMo or other backend.
const ownBackend = -1

var schedules = []strategy.PipelineSchedule{strategy.OneForwardOneBackward, strategy.ZeroBubble, strategy.Interleaved}

// knobKeys are the config keys that turn each knob. A search assigns the first.
var knobKeys = [knobs][]string{
	stageCount:    {"pipeline.stages"},
	schedule:      {"pipeline.schedule"},
	tensorRanks:   {"tensor_parallel.autotp_size", "tensor_parallel.tp_size", "tensor_parallel.tp.tp_size", "tensor_parallel.enabled"},
	sequenceRanks: {"sequence_parallel_size"},
	expertRanks:   {"expert_parallel.autoep_size"},
	zeroStage:     {"zero_optimization.stage", "dscc.ddp_backend", "dscc.tpu", "dscc.sharding_strategy", "dscc.wrap"},
	recompute:     {"dscc.recompute", "activation_checkpointing", "pipeline.activation_checkpoint_interval"},
	microBatch:    {"train_micro_batch_size_per_gpu"},
	accumulation:  {"gradient_accumulation_steps"},
}

// A point is a setting of every knob.
type point [knobs]int

func pointOf(c config.Config) point {
	p := point{
		stageCount: c.Pipeline.Stages, schedule: max(slices.Index(schedules, c.Pipeline.Schedule), 0),
		tensorRanks: max(c.Splits.Tensor, 1), sequenceRanks: max(c.Splits.Sequence, 1), expertRanks: max(c.Splits.Experts, 1),
		zeroStage: c.Sharding.Stage, microBatch: c.MicroBatch, accumulation: c.Accumulation,
	}
	if c.Backend != config.DDP {
		p[zeroStage] = ownBackend
	}
	if recomputes(c) {
		p[recompute] = 1
	}
	return p
}

func recomputes(c config.Config) bool { return c.Recompute.Blocks || len(c.Recompute.Modules) > 0 }

func (p point) with(k knob, value int) point {
	p[k] = value
	return p
}

// replicaRanks is the number of ranks that work on the same samples.
func (p point) replicaRanks() int { return p[stageCount] * p[tensorRanks] * p[sequenceRanks] }

// family is what p shares with the points that only trade time for the memory of activations.
func (p point) family() point { return p.with(recompute, 0).with(microBatch, 0).with(accumulation, 0) }

// distance is small between points that a [sketch] is likely to misjudge alike.
func (p point) distance(q point) (d float64) {
	for _, k := range []knob{stageCount, tensorRanks, sequenceRanks, expertRanks, microBatch} {
		d += math.Abs(math.Log2(float64(p[k]) / float64(q[k])))
	}
	for _, k := range []knob{schedule, zeroStage, recompute} {
		d += 2 * math.Abs(float64(p[k]-q[k]))
	}
	return d
}

// complexity orders points that are equally fast.
func (p point) complexity() (n int) {
	for _, k := range []knob{stageCount, tensorRanks, sequenceRanks, expertRanks} {
		n += 2 * min(p[k]-1, 1)
	}
	return n + p[schedule] + max(p[zeroStage], 0) + p[recompute]
}

// space is the points that train a job's model on its ranks, with its global batch.
type space struct {
	own          config.Config
	ranks, batch int
	set          []string   // the job's assignments
	most         [knobs]int // the largest size of a mesh axis, where that is limited
	held         [knobs]bool
	sameReplicas bool
}

// assigns reports whether the job's own assignments give a key, or an object that has it.
func (s *space) assigns(key string) bool {
	return slices.ContainsFunc(s.set, func(assignment string) bool {
		path, value, _ := strings.Cut(assignment, "=")
		path = strings.TrimSpace(path)
		inner, isInside := strings.CutPrefix(key, path+".")
		return strings.HasPrefix(path+".", key+".") || isInside && strings.Contains(value, inner[strings.LastIndex(inner, ".")+1:])
	})
}

// points lists those that leave the knobs that are held, and any that are pinned, as the job has them.
func (s *space) points(pinned [knobs]bool) iter.Seq[point] {
	own := pointOf(s.own)
	return func(yield func(point) bool) {
		var turn func(p point, k knob) bool
		turn = func(p point, k knob) bool {
			if k == knobs {
				return yield(p)
			}
			for _, p[k] = range s.settings(p, k) {
				allowed := p[k] == own[k] || !s.held[k] && !pinned[k] && p[k] <= cmp.Or(s.most[k], p[k])
				if allowed && !turn(p, k+1) {
					return false
				}
			}
			return true
		}
		turn(point{stageCount: 1, tensorRanks: 1, sequenceRanks: 1}, 0)
	}
}

// settings lists the values that a knob can have, given those of the knobs before it.
func (s *space) settings(p point, k knob) []int {
	replicas := s.ranks / p.replicaRanks()
	switch k {
	case schedule:
		return []int{0, 1, 2}[:min(2*p[stageCount]-1, len(schedules))]
	case expertRanks:
		if s.batch%replicas != 0 || s.sameReplicas && replicas != s.own.Replicas() {
			return nil
		}
		return divisors(replicas)
	case zeroStage:
		stages := []int{0, 1, 2, 3}
		if replicas*p[sequenceRanks] == 1 { // there is nobody to share with
			stages = slices.Compact([]int{0, s.own.Sharding.Stage})
		}
		if s.own.Backend != config.DDP {
			stages = append(stages, ownBackend)
		}
		return stages
	case recompute:
		return []int{0, 1}
	case microBatch:
		return divisors(s.batch / replicas)
	case accumulation:
		return []int{s.batch / replicas / p[microBatch]}
	}
	return divisors(replicas)
}

func divisors(n int) (all []int) {
	for d := 1; d*d <= n; d++ {
		if n%d == 0 {
			all = append(all, d, n/d)
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// assignments turn the job into a point on some ranks. They leave alone what the job already has, such as its own modules to recompute.
func (s *space) assignments(p point, ranks int) (set []string) {
	own := pointOf(s.own)
	assign := func(key string, value any) { set = append(set, fmt.Sprint(key, "=", value)) }
	assign("train_batch_size", ranks/p.replicaRanks()*p[microBatch]*p[accumulation])
	for k := range knobs {
		if p[k] == own[k] && k < microBatch {
			continue
		}
		var value any = p[k]
		switch k {
		case stageCount:
			if own[k] == 1 && !s.assigns("pipeline.partition") {
				assign("pipeline.partition", strategy.ByCost)
			}
		case schedule:
			value = schedules[p[k]]
		case expertRanks:
			assign("expert_parallel.enabled", p[k] > 1)
		case recompute:
			value = p[k] == 1
		}
		for _, other := range knobKeys[k][1:] {
			assign(other, "null")
		}
		assign(knobKeys[k][0], value)
	}
	return set
}
