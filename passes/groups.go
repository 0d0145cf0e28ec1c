package passes

import (
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

var replicaAxes = []string{ir.NodeAxis, ir.DataAxis, ir.ExpertAxis}

// These declare the groups that collectives run in, and return their names. A group of one rank needs none, and is "".

// world is all ranks.
func (c *compilation) world() string {
	return c.group(ir.World, ir.PipelineAxis, ir.NodeAxis, ir.DataAxis, ir.ExpertAxis, ir.SequenceAxis, ir.TensorAxis)
}

// replicas is the ranks that run the same part of the model, each on its own samples.
func (c *compilation) replicas() string { return c.over(replicaAxes...) }

// batchGroup has one rank for each stage of each replica, so a sum over it counts each of a step's tallies once.
func (c *compilation) batchGroup() string {
	return c.over(ir.PipelineAxis, ir.NodeAxis, ir.DataAxis, ir.ExpertAxis)
}

// tensorGroup is the ranks of a replica that share out its weights.
func (c *compilation) tensorGroup() string { return c.group("tensor", ir.TensorAxis) }

// sequenceGroup is the ranks of a replica that share out its tokens.
func (c *compilation) sequenceGroup() string { return c.group("sequence", ir.SequenceAxis) }

// expertGroup is the replicas that share out a layer's experts.
func (c *compilation) expertGroup() string { return c.group("experts", ir.ExpertAxis) }

// interNode is the ranks that have the same position in each node.
func (c *compilation) interNode() string { return c.group("inter_node", ir.NodeAxis) }

// allStages is this replica's ranks.
func (c *compilation) allStages() string {
	if !c.staged() {
		return ""
	}
	return c.mesh.Declare(ir.Group{Name: program.Pipeline, Axes: []string{ir.PipelineAxis}})
}

// acrossStages is this replica's ranks in some stages. Each purpose has a group of its own, so that
// the collectives of one keep no order with those of another.
func (c *compilation) acrossStages(purpose string, stages ...int) string {
	name := purpose
	for _, stage := range stages {
		name += fmt.Sprint(".", stage)
	}
	return c.mesh.Declare(ir.Group{Name: name, Axes: []string{ir.PipelineAxis}, Stages: stages})
}

// ownReplicas is [compilation.replicas] for a collective that must run even if there is only one.
func (c *compilation) ownReplicas() string {
	if group := c.replicas(); group != "" {
		return group
	}
	return c.mesh.Declare(ir.Group{Name: "replicas"})
}

// dataParallelGroup is the ranks whose gradients are averaged.
func (c *compilation) dataParallelGroup() string {
	if c.Strategy.SlowMo != nil {
		return c.over(ir.DataAxis, ir.ExpertAxis)
	}
	return c.replicas()
}

// spreadOf is the ranks of a stage that have each element of g once between them.
func (c *compilation) spreadOf(g *ir.Global) string {
	return c.over(slices.Concat(c.axesOf(g.Split...), c.axesOf(g.Group))...)
}

// replicasDiverge reports whether replicas train different weights.
func (c *compilation) replicasDiverge() bool {
	return c.Strategy.SlowMo != nil && c.interNode() != ""
}

// over is the ranks along some axes. Its name follows from those alone, so collectives of the same ranks can be merged.
func (c *compilation) over(axes ...string) string {
	along := func(axes ...string) (present []string) {
		for _, axis := range c.mesh.Axes {
			if slices.Contains(axes, axis.Name) {
				present = append(present, axis.Name)
			}
		}
		return present
	}
	axes = along(axes...)
	name := strings.Join(axes, ".")
	switch {
	case slices.Equal(axes, along(replicaAxes...)):
		name = "replicas"
	case slices.Equal(axes, along(ir.DataAxis, ir.ExpertAxis)):
		name = "intra_node"
	case name == ir.NodeAxis:
		name = "inter_node"
	case name == ir.ExpertAxis:
		return c.expertGroup()
	}
	return c.group(name, axes...)
}

func (c *compilation) group(name string, axes ...string) string {
	g, size := ir.Group{Name: name}, 1
	for _, axis := range axes {
		if extent := c.mesh.Extent(axis); extent > 1 {
			g.Axes, size = append(g.Axes, axis), size*extent
		}
	}
	switch size {
	case 1:
		return ""
	case c.mesh.Ranks():
		return ir.World
	}
	return c.mesh.Declare(g)
}

// axesOf lists the axes of some groups.
func (c *compilation) axesOf(groups ...string) (axes []string) {
	for _, name := range groups {
		g, _ := c.mesh.Group(name)
		axes = append(axes, g.Axes...)
	}
	return axes
}

// indexIn is [ir.Mesh.Index] for the rank that runs the code, as an i64 scalar.
func (c *compilation) indexIn(b *ir.Builder, group string) *ir.Value {
	index := b.Scalar(ir.I64, 0)
	for _, axis := range c.axesOf(group) {
		index = b.Add(b.Scale(index, float64(c.mesh.Extent(axis))), b.Cast(b.Position(c.mesh, axis), ir.I64))
	}
	return index
}
