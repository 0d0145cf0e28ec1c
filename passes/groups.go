package passes

import (
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
	"github.com/dscc-dev/dscc/passes/config"
)

// These name the groups of ranks that collectives run in. A group of one rank needs none, and is "".

// world is all ranks.
func (c *compilation) world() string { return c.group(ir.World, c.Config.Ranks, 1) }

// replicas is the ranks that run the same part of the model.
func (c *compilation) replicas() string { return c.group("replicas", c.Config.Replicas(), 1) }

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
