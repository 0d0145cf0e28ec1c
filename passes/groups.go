package passes

import (
	"fmt"

	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// These name the groups of ranks that collectives run in. A group of one rank needs none, and is "".

// world is all ranks.
func (c *compilation) world() string { return c.group(ir.World, c.Config.Ranks, 1) }

// replicas is the ranks that run the same part of the model.
func (c *compilation) replicas() string {
	return c.group(fmt.Sprint("stage.", c.stage), c.Config.Replicas(), 1)
}

// allStages is this replica's ranks.
func (c *compilation) allStages() string {
	if !c.staged() {
		return ""
	}
	c.groups[program.Pipeline] = program.Group{Size: len(c.stages), Stages: ir.AxisRange(0, len(c.stages))}
	return program.Pipeline
}

// acrossStages is this replica's ranks in some stages. Each purpose has a group of its own, so that
// the collectives of one keep no order with those of another.
func (c *compilation) acrossStages(purpose string, stages ...int) string {
	name := purpose
	for _, stage := range stages {
		name += fmt.Sprint(".", stage)
	}
	c.groups[name] = program.Group{Size: len(stages), Stages: stages}
	return name
}

// node is the consecutive ranks that form a node.
func (c *compilation) node() string { return c.group("node", c.Config.NodeRanks, 1) }

// nodes is the ranks that have the same place in each node.
func (c *compilation) nodes() string {
	return c.group("nodes", c.Config.Ranks/c.Config.NodeRanks, c.Config.NodeRanks)
}

// averagers is the ranks whose gradients are averaged.
func (c *compilation) averagers() string {
	if c.Config.Backend == config.SlowMomentum {
		return c.node()
	}
	return c.replicas()
}

// drifts reports whether replicas train different weights.
func (c *compilation) drifts() bool {
	return c.Config.Backend == config.SlowMomentum && c.nodes() != ""
}

func (c *compilation) group(name string, size, stride int) string {
	switch {
	case size <= 1:
		return ""
	case size == c.Config.Ranks:
		return ir.World
	}
	c.groups[name] = program.Group{Size: size, Stride: stride}
	return name
}

func (c *compilation) groupSize(name string) int {
	if name == ir.World {
		return c.Config.Ranks
	}
	return max(c.groups[name].Size, 1)
}
