package passes

import (
	"github.com/dscc-dev/dscc/ir"
)

// shard cuts each parameter's state among the ranks, as its placement says, and adds the collectives
// that the cut calls for. It assumes @forward and @backward. The optimizer then works on whatever a rank holds.
//
//	stage 1  store grad w, add(load grad w, g)  →  s = add(load pending w, g); store pending w, s
//	                                               store grad w, reduce_scatter(s)
//	stage 2                                     →  store grad w, add(load grad w, reduce_scatter(g))
//	stage 3  load working w                     →  all_gather(load working w), in each function that needs w
func shard(c *compilation) {
	replaced := map[*ir.Global]*ir.Global{}
	for _, p := range c.WithRole(ir.Param) {
		place, grad, working := c.placementOf(p), c.Global(ir.Grad, p.Name), c.Global(ir.Working, p.Name)
		if place.group == "" || grad == nil && working == nil && !place.weights {
			continue
		}
		if working == nil && !place.weights {
			replaced[p] = c.Declare(ir.Working, p.Name, p.Type)
		} else if working != nil && place.weights {
			c.cut(working, place.group)
		}
		if grad != nil {
			if !place.eager {
				replaced[grad] = c.Declare(ir.Pending, p.Name, grad.Type)
			}
			c.cut(grad, place.group)
		}
		c.cut(p, place.group)
	}

	for _, f := range c.Funcs {
		f.Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			g := v.Global
			if g == nil || !g.Sharded() {
				return nil
			}
			b.Scope = g.Name
			switch {
			case v.Op == ir.OpStore:
				return storeShard(b, g, replaced[g], v.Args[0])
			case replaced[g] != nil:
				return b.Load(replaced[g])
			case g.Role == ir.Grad:
				return b.Full(v.Type, 0)
			}
			return b.AllGather(g.Shard, b.Load(g))
		})
	}
}

// storeShard gives a gradient its shard of a local sum. A pending sum covers the whole step so far.
func storeShard(b *ir.Builder, grad, pending *ir.Global, sum *ir.Value) *ir.Value {
	if pending != nil {
		b.Store(pending, sum)
		return b.Store(grad, b.ReduceScatter(grad.Group, sum, grad.Size()))
	}
	fresh := b.ReduceScatter(grad.Group, sum, grad.Size())
	return b.Store(grad, b.Add(b.Load(grad), fresh))
}

// cut makes g one rank's shard of what it was.
func (c *compilation) cut(g *ir.Global, group string) {
	ranks := c.groupSize(group)
	length := (g.Size() + ranks - 1) / ranks
	if length >= longReduction { // padded, so that its norm can be summed in runs
		length = (length + shortestRun - 1) / shortestRun * shortestRun
	}
	g.Shard, g.Shape = ir.Shard{Group: group, Whole: g.Shape}, ir.Shape{length}
}
