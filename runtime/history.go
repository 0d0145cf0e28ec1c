package runtime

import (
	"context"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// This file saves the histories of amaxes that FP8's delayed scaling keeps. They belong to a rank, and
// not to the model, so they only mean something to the job that wrote them.

// historyType has a row for each rank, with room for the histories of any stage.
func historyType(whole *program.Program) ir.Type {
	longest := 0
	for _, part := range whole.Parts() {
		length := 0
		for i := range part.Tensors {
			if t := &part.Tensors[i]; t.Kind.IsHistory() {
				length += t.Bytes() / ir.F32.Size()
			}
		}
		longest = max(longest, length)
	}
	return ir.TypeOf(ir.F32, whole.Settings.Ranks, longest)
}

// gatherHistories returns those of all ranks, or nil if there are none.
func (e *Engine) gatherHistories(ctx context.Context) (*ir.Tensor, error) {
	if e.histories.Size() == 0 {
		return nil, nil
	}
	all := weights.Zeros(e.histories)
	row := make([]byte, len(all.Data)/e.group.Size())
	rest := row
	for _, t := range e.catalogue {
		if t.Kind.IsHistory() {
			if err := e.readDevice(ctx, t.Offset, rest[:t.Bytes()]); err != nil {
				return nil, e.fail(err)
			}
			rest = rest[t.Bytes():]
		}
	}
	return all, e.communicate(ctx, ir.World, &collective.Call{Kind: collective.AllGather, DType: ir.F32, In: [][]byte{row}, Out: [][]byte{all.Data}})
}

// restoreHistories takes this rank's row. If the histories do not fit this job, they start again.
func (e *Engine) restoreHistories(all *ir.Tensor) {
	if all == nil || !all.Type.Equal(e.histories) || len(all.Data) != all.Bytes() {
		all = ir.NewTensor(e.histories)
	}
	rest := all.Data[e.Rank()*len(all.Data)/e.group.Size():]
	for _, t := range e.catalogue {
		if t.Kind.IsHistory() {
			e.writeDevice(t.Offset, rest[:t.Bytes()])
			rest = rest[t.Bytes():]
		}
	}
}
