package passes

import (
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// placement is a [strategy.Placement] for one parameter, in the groups of the mesh.
type placement struct {
	group  string   // shares out the master, its moments and its gradient; empty if every rank holds them whole
	across []string // the groups over which a rank's part of the gradient is then summed
	gather strategy.Gather
	eager  bool
}

func (c *compilation) placementOf(p *ir.Global) (place placement) {
	s, size := &c.Strategy, p.WholeType().Size()
	asked := s.Placement
	switch {
	case size == 0:
		asked = strategy.Placement{}
	case p.Unit != "":
		if asked = s.Units.Placement; p.Unit == rootUnit && asked.Gather == strategy.AtEachUse { // backward begins with the root
			asked.Gather = strategy.InForward
		}
	case size <= s.Persist:
		asked.Gather = strategy.AfterUpdate
	}
	shards, across := "", c.dataParallelGroup()
	switch asked.Shard {
	case strategy.Replicas:
		shards, across = across, ""
	case strategy.NodeRanks:
		shards, across = c.intraNode(), c.interNode()
	}
	if shards != "" {
		place = placement{group: shards, gather: asked.Gather, eager: asked.Eager}
	}
	if across != "" {
		place.across = []string{across}
	}
	if holders := c.tiedStages(p.Name); holders != nil { // the stages can only meet after their last passes
		place.across, place.eager = append(place.across, c.acrossStages("tie", holders...)), false
	}
	return place
}

// tiedStages lists the stages that hold a parameter, if there are several.
func (c *compilation) tiedStages(param string) (holders []int) {
	for i, stage := range c.stages {
		if stage.Global(ir.Param, param) != nil {
			holders = append(holders, i)
		}
	}
	if len(holders) < 2 {
		return nil
	}
	return holders
}
