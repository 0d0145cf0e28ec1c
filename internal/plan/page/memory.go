package page

import (
	"github.com/dscc-dev/dscc/internal/plan/simulate"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// use is what a buffer that comes and goes is for.
type use int

const (
	activation use = iota
	gathered       // weights, whole, for a moment
	inFlight       // gradients, from when they are computed until they are reduced
	temporary
	uses
)

// life is the instructions between which a buffer holds one value.
type life struct {
	use         use
	bytes       int
	first, last int
}

// liveBytes gives what is in use at each instruction of a routine, beside the state.
func (p *Page) liveBytes(part *program.Program, f *ir.Func, r *program.Routine) [][uses]int {
	stateEnd := 0
	for _, t := range part.Tensors {
		if !t.Transient && t.Offset < part.ArenaBytes {
			stateEnd = max(stateEnd, t.Offset+t.Bytes())
		}
	}
	var lives []*life
	starts := simulate.Collectives(f)
	current, flights := map[program.Span]*life{}, map[int][]*life{}
	for i, in := range r.Instrs {
		reads, read := p.reads(in), map[program.Span]bool{}
		for j, span := range in.Buffers {
			if span.Offset < stateEnd || span.Offset >= part.ArenaBytes {
				continue
			}
			switch read[span] = read[span] || j < reads; {
			case !read[span]:
				current[span] = &life{use: temporary, bytes: span.Bytes, first: i}
				lives = append(lives, current[span])
			case current[span] == nil: // it was there on entry
				current[span] = &life{use: activation, bytes: span.Bytes}
				lives = append(lives, current[span])
			}
			l := current[span]
			if l.last = i; in.Op.IsCollective() || in.Op.IsTransfer() {
				flights[in.Ticket] = append(flights[in.Ticket], l)
			}
			switch {
			case !in.Op.IsCollective() || starts[in.Ticket].Purpose == ir.ForActivations:
			case in.Op == ir.OpAllGather:
				l.use = gathered
			case in.Op == ir.OpAllReduce || in.Op == ir.OpReduceScatter:
				l.use = inFlight
			}
		}
		if in.Op == ir.OpWait {
			for _, l := range flights[in.Ticket] {
				l.last = i
			}
		}
	}
	kept := map[string]bool{}
	for _, v := range f.Values {
		if v.Op == ir.OpStore && v.Global.Role == ir.Activation {
			kept[v.Global.Name] = true
		}
	}
	for _, t := range part.Tensors {
		if l := current[program.Span{Offset: t.Offset, Bytes: t.Bytes()}]; l != nil && t.Role == ir.Activation && kept[t.Name] {
			l.use, l.last = activation, len(r.Instrs)-1
		}
	}
	return sum(lives, len(r.Instrs))
}

// reads is how many of an instruction's buffers it reads. It writes the rest.
func (p *Page) reads(in program.Instr) int {
	if in.Op == ir.OpCall {
		return len(in.Buffers) - len(p.Final.Kernels[in.Kernel].Results)
	}
	read, _ := in.Operands()
	return len(read)
}

func sum(lives []*life, instrs int) [][uses]int {
	live := make([][uses]int, instrs+1)
	for _, l := range lives {
		live[l.first][l.use] += l.bytes
		live[l.last+1][l.use] -= l.bytes
	}
	for i := 1; i < instrs; i++ {
		for u := range uses {
			live[i][u] += live[i-1][u]
		}
	}
	return live[:instrs]
}
