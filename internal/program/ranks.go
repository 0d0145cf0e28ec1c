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
	// Fewer is further slots, for the values that fewer micro-batches hold at once.
	Fewer *Slots `json:"fewer,omitempty"`
}

// Total is the bytes of all the slots.
func (s *Slots) Total() (bytes int) {
	for ; s != nil; s = s.Fewer {
		bytes += s.Count * s.Bytes
	}
	return bytes
}

// holding returns the slots in whose first a span lies, or nil.
func (s *Slots) holding(span Span) *Slots {
	for s != nil && (span.Offset < s.Offset || span.Offset >= s.Offset+s.Bytes) {
		s = s.Fewer
	}
	return s
}

// In moves a span to a micro-batch's slot, if it lies in a first one.
func (s *Slots) In(micro int, span Span) Span {
	if own := s.holding(span); own != nil {
		span.Offset += micro % own.Count * own.Bytes
	}
	return span
}

// Last moves a span to the last slot, if it lies in a first one.
func (s *Slots) Last(span Span) Span {
	if own := s.holding(span); own != nil {
		return own.In(own.Count-1, span)
	}
	return span
}

// Period is after how many micro-batches a routine is back in the same slots, or the limit if that is less.
func (s *Slots) Period(r *Routine, limit int) int {
	period := 1
	for _, in := range r.Instrs {
		for _, span := range in.Buffers {
			for own, step := s.holding(span), period; own != nil && period%own.Count != 0 && period < limit; {
				period += step
			}
		}
	}
	return min(period, limit)
}

// Pipeline names the group of one replica's ranks, in all stages.
const Pipeline = "pipeline"

// Slices yields what a rank holds of a tensor.
func (p *Program) Slices(t *Tensor, rank int) iter.Seq[ir.Slice] {
	return p.Mesh.Slices(t.Sharding, t.Shape, rank)
}
