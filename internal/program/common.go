package program

import "slices"

// Share is one of several equal shares of a kernel's tasks. The zero value is all of them.
type Share struct{ Index, Of int }

// Range is the share's part of n tasks.
func (s Share) Range(n int) (begin, end int) {
	of := max(s.Of, 1)
	return s.Index * n / of, (s.Index + 1) * n / of
}

// JointBytes is the size of an arena that all of p's ranks run in: the common state once, and then the rest for each in turn.
func (p *Program) JointBytes() int { return p.Own(p.Settings.Ranks - 1).End() }

// Own is the part of that arena which only one rank uses.
func (p *Program) Own(rank int) Span {
	bytes := (p.ArenaBytes - p.CommonBytes + Alignment - 1) / Alignment * Alignment
	return Span{p.CommonBytes + rank*bytes, bytes}
}

// End is the offset after a span.
func (s Span) End() int { return s.Offset + s.Bytes }

// InJointArena is p as one rank runs it there. Its own buffers have moved, and it does only its share of each write to the common state.
func (p *Program) InJointArena(rank int) *Program {
	shift := p.Own(rank).Offset - p.CommonBytes
	move := func(offset *int) {
		if *offset >= p.CommonBytes {
			*offset += shift
		}
	}
	moveAll := func(tensors []Tensor) []Tensor {
		tensors = slices.Clone(tensors)
		for i := range tensors {
			move(&tensors[i].Offset)
		}
		return tensors
	}
	q := *p
	q.Joint, q.Tensors, q.Entries, q.Routines = true, moveAll(p.Tensors), slices.Clone(p.Entries), slices.Clone(p.Routines)
	for i, entry := range p.Entries {
		q.Entries[i].Tensors = moveAll(entry.Tensors)
	}
	for i, r := range p.Routines {
		q.Routines[i].Instrs = slices.Clone(r.Instrs)
		for j := range r.Instrs {
			in := &q.Routines[i].Instrs[j]
			in.Buffers = slices.Clone(in.Buffers)
			for k := range in.Buffers {
				move(&in.Buffers[k].Offset)
			}
			if in.WritesCommon {
				in.Share = Share{rank, p.Settings.Ranks}
			}
		}
	}
	return &q
}
