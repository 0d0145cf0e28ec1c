package passes

import (
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// replicateBuffers adds @replicate, which gives every replica the first one's buffers. It runs before
// each forward pass that does not follow an unsynchronised one. Only buffers that forward writes can differ.
func replicateBuffers(c *compilation) {
	if !c.Strategy.BroadcastBuffers || c.Strategy.Replicas() == 1 {
		return
	}
	written := map[ir.DType][]*ir.Global{}
	writes := writtenBy(c.Funcs...)
	for _, g := range c.WithRole(ir.Buffer) {
		if writes[g] {
			written[g.DType] = append(written[g.DType], g)
		}
	}
	if len(written) == 0 {
		return
	}
	b := c.NewFunc(replicateFunc)
	for _, dtype := range slices.Sorted(maps.Keys(written)) {
		var own []*ir.Value
		for _, g := range written[dtype] {
			own = append(own, b.Load(g))
		}
		for i, first := range b.Communicate(ir.OpReplicate, statisticOver(c.replicas()), own...) {
			b.Store(written[dtype][i], first)
		}
	}
}
