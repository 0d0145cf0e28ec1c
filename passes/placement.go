package passes

import (
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/ir"
)

// placement says where the state of one parameter lives, and when it is gathered and reduced.
// ZeRO's stages and FSDP's strategies each come down to one.
type placement struct {
	group  string   // shares out the master, its moments and its gradient; empty if every rank holds them whole
	across []string // the groups over which a rank's part of the gradient is then summed
	gather gatherPolicy
	eager  bool // each backward pass reduces its own gradient, so that no rank keeps a whole one
}

// gatherPolicy says when sharded masters become the whole weights that the model reads.
type gatherPolicy uint8

const (
	afterUpdate gatherPolicy = iota // and kept
	inForward                       // and kept for backward
	atEachUse                       // by forward, and by backward again
)

func (c *compilation) placementOf(p *ir.Global) (place placement) {
	zero, fsdp, size := c.Config.Sharding, c.Config.FSDP, p.WholeType().Size()
	across := c.dataParallelGroup()
	switch {
	case size == 0:
	case zero.Stage > 0:
		place, across = placement{group: across, eager: zero.Stage >= 2}, ""
		if zero.Stage == 3 && size > zero.Persist {
			place.gather = atEachUse
		}
	case p.Unit != "" && fsdp.Strategy != config.NoShard:
		place, across = placement{group: across, eager: !fsdp.NoSync, gather: atEachUse}, ""
		if fsdp.Strategy == config.HybridShard {
			place.group, across = c.intraNode(), c.interNode()
		}
		if p.Unit == rootUnit || fsdp.Strategy == config.ShardGradOp { // backward begins with the root
			place.gather = inForward
		}
	}
	if place.group == "" {
		place = placement{}
	}
	if across != "" {
		place.across = []string{across}
	}
	if holders := c.ties[p.Name]; holders != nil { // the stages can only meet after their last passes
		place.across, place.eager = append(place.across, c.acrossStages("tie", holders...)), false
	}
	return place
}

// carried returns the parameter whose weights or gradient a collective carries, or nil. Such a
// collective has the parameter's name as its scope; a bucket has its first parameter's.
func (c *compilation) carried(v *ir.Value) *ir.Global {
	if v == nil || v.Op.Class() != ir.Collective {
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
