package runtime

import (
	"cmp"

	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/ir"
)

// persistent is a tensor that carries training from one step to the next.
type persistent struct {
	stored checkpoint.Tensor // where this job's checkpoints have it
	tensor namedTensor       // zero if it is another stage's history
	view   view              // where this rank has it; zero if it is another stage's
}

// shortestRun keeps a small tensor that all replicas hold from being cut among them.
const shortestRun = 1 << 14

// persistent lists those of all stages, in the same order on every rank. A shard is written by the first
// rank that holds it, and the ranks that hold a whole tensor share out the work.
func (e *Engine) persistent() (all []persistent) {
	s, seen := &e.program.Settings, map[Key]bool{}
	for stage, part := range e.whole.Parts() {
		for i := range part.Tensors {
			t := &part.Tensors[i]
			key, holders := Key{t.Role, t.Name}, min(cmp.Or(t.SharedBy, s.StageRanks()), s.StageRanks())
			next := persistent{tensor: e.named[key], view: e.tensors[key], stored: checkpoint.Tensor{
				Role: t.Role, Name: t.Name, Of: t.Of, Type: valueType(t), Optional: t.Optional, First: s.FirstRank(stage, 0), Copies: s.StageRanks() / holders, Stride: holders,
			}}
			if t.Sharded() {
				next.stored.Sharding, next.stored.Shard = t.Sharding, t.Shape
			} else {
				next.stored.Run = max((t.Size()+holders-1)/holders, shortestRun)
			}
			switch {
			case t.Kind.IsHistory(): // each stage numbers its own
				if next.stored.Name, next.stored.Layers = historyName(e.whole, stage, t), layersOf(part); stage != e.Stage() {
					next.view, next.tensor = view{}, namedTensor{}
				}
			case !persists(t.Role) || seen[key]:
				continue
			}
			all, seen[key] = append(all, next), true
		}
	}
	return all
}

// sourceCopies says which of a checkpoint's copies this rank takes the mean of. That is its own, if there are
// as many as it would write. If not, weights and moments merge, a buffer is the first rank's, and a history starts again.
func (e *Engine) sourceCopies(own, saved *checkpoint.Tensor) []int {
	switch {
	case saved.Layers != 0 && saved.Layers != own.Layers:
		return nil
	case saved.Copies == own.Copies:
		return []int{e.Rank() % e.program.Settings.StageRanks() / own.Stride}
	case own.Role == ir.Scaling:
		return nil
	case own.Role == ir.Buffer:
		return []int{0}
	}
	return ir.AxisRange(0, saved.Copies)
}
