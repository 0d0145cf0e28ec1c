package runtime

import (
	"context"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// Any reports, on every rank, whether any of them said yes. It is how ranks agree to stop, or to save,
// when a signal or a clock reaches only some of them.
func (e *Engine) Any(ctx context.Context, yes bool) (bool, error) {
	if e.vote == nil {
		e.vote = &collective.Call{Kind: collective.AllMax, DType: ir.I32, In: [][]byte{make([]byte, ir.I32.Size())}}
	}
	vote := e.vote.In[0]
	if vote[0] = 0; yes {
		vote[0] = 1
	}
	err := e.communicate(ctx, ir.World, e.vote)
	return vote[0] != 0, err
}
