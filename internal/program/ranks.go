package program

import (
	"iter"

	"github.com/dscc-dev/dscc/ir"
)

// Parts returns the programs that ranks run, each complete: one for each stage, or else p itself.
func (p *Program) Parts() []*Program {
	if len(p.Stages) == 0 {
		return []*Program{p}
	}
	parts := make([]*Program, len(p.Stages))
	for i, stage := range p.Stages {
		part := *stage
		part.Target, part.HostTarget, part.Settings, part.Kernels = p.Target, p.HostTarget, p.Settings, p.Kernels
		part.Mesh, parts[i] = p.Mesh, &part
	}
	return parts
}

// PartOf returns the program that a rank runs.
func (p *Program) PartOf(rank int) *Program { return p.Parts()[p.Settings.StageOf(rank)] }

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

// Slices yields what a rank holds of a tensor.
func (p *Program) Slices(t *Tensor, rank int) iter.Seq[ir.Slice] {
	return p.Mesh.Slices(t.Sharding, t.Shape, rank)
}
