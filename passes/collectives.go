package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// about gives the attributes of a collective that carries something of one parameter.
func about(param string, purpose ir.Purpose, group string) ir.Attrs {
	return ir.Attrs{Group: group, Purpose: purpose, Params: []string{param}}
}

// statisticOver gives the attributes of a collective that belongs to no parameter.
func statisticOver(group string) ir.Attrs { return ir.Attrs{Group: group, Purpose: ir.ForStatistics} }

// gatherWeights is the block of which each rank has computed a shard from its master.
func (c *compilation) gatherWeights(b *ir.Builder, p *ir.Global, shard *ir.Value) *ir.Value {
	return b.AllGather(about(p.Name, ir.ForWeights, p.Group), shard, c.blockOf(p))
}

// paramOf returns the first parameter that v is a collective for, or nil.
func (c *compilation) paramOf(v *ir.Value) *ir.Global {
	if v.Params == nil {
		return nil
	}
	return c.Global(ir.Param, v.Params[0])
}

// fetches reports whether v gathers weights as they stood on entry, and so could start at any time.
func fetches(v *ir.Value) bool {
	computed := func(arg *ir.Value) bool { return arg.Op != ir.OpLoad }
	return v.Op == ir.OpAllGather && v.Purpose != ir.ForActivations && !slices.ContainsFunc(v.Args, computed)
}
