package runtime

import (
	"context"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// This file saves the histories of amaxes that FP8's delayed scaling keeps. They belong to a rank, and
// not to the model, so they only mean something to the job that wrote them.

// splitsOf is the sizes of a mesh's expert, sequence and tensor axes, or nil if it has none of them. Histories are numbered in the
// order of a rank's matmuls, and follow its part of their operands, so under other splits they would belong to other tensors.
func splitsOf(m *ir.Mesh) ir.Shape {
	if splits := (ir.Shape{m.Extent(ir.ExpertAxis), m.Extent(ir.SequenceAxis), m.Extent(ir.TensorAxis)}); splits.Size() > 1 {
		return splits
	}
	return nil
}

// historyName is the name of a stage's history in checkpoints. A job with other stages or splits does not find it, and starts a new one.
func historyName(whole *program.Program, stage int, t *program.Tensor) string {
	name := fmt.Sprintf("stage.%d.of.%d/%s", stage, max(len(whole.Stages), 1), t.Name)
	if splits := splitsOf(&whole.Mesh); splits != nil {
		name += fmt.Sprint("/split.", splits)
	}
	return name
}

// layersOf stands for the layers of a stage, which another partition or schedule changes.
func layersOf(stage *program.Program) uint32 {
	return crc32.ChecksumIEEE(fmt.Append(nil, stage.Modules))
}

// historyType has a row for each rank, with room for the histories of any stage. The splits are axes of it, so that it fits no job with others.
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
	splits := splitsOf(&whole.Mesh)
	return ir.TypeOf(ir.F32, slices.Concat([]int{whole.Settings.Ranks / splits.Size()}, splits, []int{longest})...)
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
