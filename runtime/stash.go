package runtime

import (
	"context"
	"fmt"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// StashWeights copies this rank's part of the trained parameters and the buffers to the host's memory, in place of any
// earlier copy. That is far less than a [Snapshot], and it does not communicate.
func (e *Engine) StashWeights(ctx context.Context) error {
	if _, err := e.next(program.Clear); err != nil {
		return err
	}
	if e.stash == nil {
		e.stash = map[Key]*ir.Tensor{}
	}
	for _, t := range e.catalogue {
		v, held := e.tensors[t.key()]
		if !held || !changesInTraining(t) || e.program.Joint && v.layout.Offset < e.program.CommonBytes && e.Rank() != 0 {
			continue
		}
		shard, err := e.shard(ctx, v)
		if err != nil {
			return err
		}
		if e.stash[t.key()] == nil {
			e.stash[t.key()] = ir.NewTensor(shard.Stored())
		}
		if err := shard.ReadAt(e.stash[t.key()].Data, 0); err != nil {
			return err
		}
	}
	return nil
}

// UnstashWeights goes back to the weights that [Engine.StashWeights] copied. The optimizer's state and the progress stay as they are.
func (e *Engine) UnstashWeights(ctx context.Context) error {
	if _, err := e.next(program.Load); err != nil {
		return err
	} else if e.stash == nil {
		return fmt.Errorf("%w: UnstashWeights needs a StashWeights before it", ErrOrder)
	}
	for _, t := range e.catalogue {
		v, held := e.tensors[t.key()]
		if !held || !changesInTraining(t) {
			continue
		}
		shard := weights.Join(v.Type, nil) // of state that the ranks share, only rank 0's is read
		if own := e.stash[t.key()]; own != nil {
			shard = own
		}
		if err := e.setShard(ctx, t, shard, nil, true); err != nil {
			return e.fail(err)
		}
	}
	return e.finishLoad(ctx)
}

func changesInTraining(t namedTensor) bool {
	return t.Role == ir.Param && !t.Frozen || t.Role == ir.Buffer
}
