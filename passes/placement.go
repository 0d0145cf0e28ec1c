package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// placement is a [strategy.Placement] for one parameter, in the groups of the mesh.
type placement struct {
	group  string   // shares out the master, its moments and its gradient; empty if each rank holds its whole block of them
	across []string // the groups over which a rank's part of the gradient is then summed
	gather strategy.Gather
	eager  bool
}

func (c *compilation) placementOf(p *ir.Global) (place placement) {
	s, size := &c.Strategy, c.blockOf(p).Size()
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
	var shardAxes []string
	switch asked.Shard {
	case strategy.Replicas:
		shardAxes = []string{ir.NodeAxis, ir.DataAxis, ir.ExpertAxis, ir.SequenceAxis}
	case strategy.NodeRanks:
		shardAxes = []string{ir.DataAxis, ir.ExpertAxis, ir.SequenceAxis}
	}
	holders := c.holderAxes(p)
	rest := without(holders, shardAxes)
	shards, across := c.over(without(holders, rest)...), c.over(rest...)
	if shards != "" {
		place = placement{group: shards, gather: asked.Gather, eager: asked.Eager}
	}
	if across != "" {
		place.across = []string{across}
	}
	if stages := c.tiedStages(p.Name); stages != nil { // the stages can only meet after their last passes
		place.across, place.eager = append(place.across, c.acrossStages("tie", stages...)), false
	}
	return place
}

// holderAxes lists the axes along which ranks train the same block of a parameter. Its gradient is the sum of all of theirs.
func (c *compilation) holderAxes(p *ir.Global) []string {
	return without(append(c.axesOf(c.dataParallelGroup()), ir.SequenceAxis, ir.TensorAxis), c.axesOf(p.Split...))
}

// blockOf is the shape in which a rank's model sees g: the whole, but for the axes that are split.
func (c *compilation) blockOf(g *ir.Global) ir.Shape {
	return c.mesh.Block(g.WholeType().Shape, g.Sharding)
}

func without(axes, others []string) []string {
	return slices.DeleteFunc(slices.Clone(axes), func(axis string) bool { return slices.Contains(others, axis) })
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
