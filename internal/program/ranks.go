package program

import "github.com/dscc-dev/dscc/ir"

// Parts returns the programs that ranks run, each complete: one for each stage, or else p itself.
func (p *Program) Parts() []*Program {
	if len(p.Stages) == 0 {
		return []*Program{p}
	}
	parts := make([]*Program, len(p.Stages))
	for i, stage := range p.Stages {
		part := *stage
		part.Target, part.HostTarget, part.Settings, part.Kernels, parts[i] = p.Target, p.HostTarget, p.Settings, p.Kernels, &part
	}
	return parts
}

// PartOf returns the program that a rank runs.
func (p *Program) PartOf(rank int) *Program { return p.Parts()[rank/p.Settings.Replicas()] }

// Slots says that a stage has room for the activations of several micro-batches, one after another.
// Instructions name the first. Micro-batch n uses slot n mod Count.
type Slots struct {
	Span
	Count int `json:"count"`
}

// In moves a span to a slot, if it lies in the first.
func (s Slots) In(slot int, span Span) Span {
	if s.Offset <= span.Offset && span.Offset < s.Offset+s.Bytes {
		span.Offset += slot * s.Bytes
	}
	return span
}

// Pipeline names the group of one replica's ranks, in all stages.
const Pipeline = "pipeline"

// Group is a way to deal the ranks into sets of Size. Their members are Stride apart, or else they are
// the same replica in each of some Stages.
type Group struct {
	Size   int   `json:"size"`
	Stride int   `json:"stride,omitempty"`
	Stages []int `json:"stages,omitempty"`
}

// Members lists the set that a rank belongs to.
func (g Group) Members(rank, replicas int) []int {
	members := make([]int, g.Size)
	for i := range members {
		if g.Stages != nil {
			members[i] = g.Stages[i]*replicas + rank%replicas
		} else {
			members[i] = rank + (i-rank/g.Stride%g.Size)*g.Stride
		}
	}
	return members
}

// Group returns the group with this name. Its size is 0 if there is none.
func (p *Program) Group(name string) Group {
	if name == ir.World {
		return Group{Size: p.Settings.Ranks, Stride: 1}
	}
	return p.Groups[name]
}
