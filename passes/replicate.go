package passes

import (
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// replicateBuffers adds @replicate, which gives every replica the first one's buffers. It runs before
// each forward pass that does not follow an unsynchronised one. Only buffers that forward writes can differ.
func replicateBuffers(c *compilation) {
	if !c.Config.BroadcastBuffers || c.Config.Replicas() == 1 {
		return
	}
	written := map[ir.DType][]*ir.Global{}
	for _, v := range c.Func(forwardFunc).Values {
		if v.Op == ir.OpStore && v.Global.Role == ir.Buffer {
			written[v.Global.DType] = append(written[v.Global.DType], v.Global)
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
		for i, first := range b.Await(b.Start(ir.OpReplicate, c.replicas(), own...)) {
			b.Store(written[dtype][i], first)
		}
	}
}
