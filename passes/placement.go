package passes

import "github.com/dscc-dev/dscc/ir"

// placement says where the state of one parameter lives. Every data-parallel strategy comes down to one.
type placement struct {
	group   string // shares out the master, its moments and its gradient; empty if every rank holds them whole
	weights bool   // the weights that the model reads are shared out too, and gathered for each use
	eager   bool   // each backward pass reduces its own gradient, so that no rank keeps a whole one
}

func (c *compilation) placementOf(p *ir.Global) placement {
	zero := c.Config.Sharding
	if zero.Stage == 0 || c.Config.Ranks == 1 || p.WholeType().Size() == 0 {
		return placement{}
	}
	return placement{group: ir.World, eager: zero.Stage >= 2, weights: zero.Stage == 3 && p.WholeType().Size() > zero.Persist}
}

// world names the group of all ranks, unless there is only one.
func (c *compilation) world() string {
	if c.Config.Ranks == 1 {
		return ""
	}
	return ir.World
}

func (c *compilation) groupSize(string) int { return c.Config.Ranks }

// carried returns the parameter whose weights or gradient a collective carries, or nil. Until they
// are bucketed, such collectives have the parameter's name as their scope.
func (c *compilation) carried(v *ir.Value) *ir.Global {
	if v.Op.Class() != ir.Collective || len(v.Args) != 1 {
		return nil
	}
	return c.Global(ir.Param, v.Scope)
}

// startOf returns the collective that v is a result of, or nil.
func startOf(v *ir.Value) *ir.Value {
	if v.Op == ir.OpResult && v.Args[0].Op == ir.OpWait {
		return v.Args[0].Args[0]
	}
	return nil
}
