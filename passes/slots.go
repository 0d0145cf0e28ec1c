package passes

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// This is the part of memory that lays out a stage's activations, of which several micro-batches are alive at once.

// tenure is how the training schedule holds a global.
type tenure struct {
	copies   int  // the most micro-batches that have one at once
	deferred bool // the weight pass reads it
}

// rank orders tenures from the shortest.
func (t tenure) rank() int {
	if t.deferred {
		return 2*t.copies + 1
	}
	return 2 * t.copies
}

// tenures follows the training schedule, from the first function that touches each activation to the last.
// It includes the gradients that are received more than a micro-batch ahead.
func (c *compilation) tenures() map[*ir.Global]tenure {
	var order []string
	for name := range c.Schedules[0].Calls() {
		if !slices.Contains(order, name) {
			order = append(order, name)
		}
	}
	type stretch struct{ first, last string }
	stretches := map[*ir.Global]stretch{}
	for _, name := range order {
		for _, v := range c.Func(name).Values {
			if g := v.Global; g != nil && (g.Role == ir.Activation || g.Role == ir.Cotangent) {
				stretches[g] = stretch{cmp.Or(stretches[g].first, name), name}
			}
		}
	}
	tenures, copies := map[*ir.Global]tenure{}, map[stretch]int{}
	for g, s := range stretches {
		if s.last == weightsFunc { // these share one slot, which a micro-batch has from its arrival
			s.first = order[0]
		}
		if copies[s] == 0 {
			copies[s] = mostBetween(c.Schedules[0], s.first, s.last)
		}
		if g.Role == ir.Activation || copies[s] > 1 {
			tenures[g] = tenure{copies[s], s.last == weightsFunc}
		}
	}
	for _, g := range c.WithRole(ir.Activation) {
		tenures[g] = cmp.Or(tenures[g], tenure{copies: 1})
	}
	return tenures
}

// mostBetween is the most micro-batches that have begun one function of a schedule, and not yet ended another.
func mostBetween(s ir.Schedule, first, last string) (most int) {
	between := 0
	for name := range s.Calls() {
		if name == first {
			between++
		}
		if most = max(most, between); name == last {
			between--
		}
	}
	return most
}

// layOutSlots gives the globals of each tenure one slot for each copy, and returns the end of what evaluation is handed in the first ones.
// The fewest copies come last, and temporaries may lie over them if no other pass comes between their own.
func (m *memoryPlan) layOutSlots(tenures map[*ir.Global]tenure) (handedEnd int) {
	var kinds []tenure
	members, lodged := map[tenure][]*ir.Global{}, m.lodgeInWeightPass(tenures)
	for _, g := range m.Globals {
		if t, held := tenures[g]; held {
			if members[t] == nil {
				kinds = append(kinds, t)
			}
			members[t] = append(members[t], g)
		}
	}
	slices.SortFunc(kinds, func(a, b tenure) int { return b.rank() - a.rank() })
	at, next := m.stateEnd, &m.program.Slots
	*next, m.passBase, handedEnd = program.Slots{Span: program.Span{Offset: at}, Count: 1}, at, at
	for i, t := range kinds {
		if i > 0 {
			next.Fewer = new(program.Slots)
			next = next.Fewer
		}
		bytes := 0
		if i == 0 { // if there is a weight pass, these slots last until it
			for g, b := range lodged {
				m.homes[g], bytes = home{at + b.offset, true}, max(bytes, b.offset+footprint(b.bytes))
			}
		}
		for _, g := range members[t] {
			if lodged[g] == nil {
				m.homes[g], bytes = home{at + bytes, true}, bytes+footprint(g.Bytes())
				m.reserve(at + bytes)
			}
			if m.globals = append(m.globals, g); g.Kind == ir.Inbound {
				handedEnd = max(handedEnd, m.homes[g].offset+footprint(g.Bytes()))
			}
		}
		*next = program.Slots{Span: program.Span{Offset: at, Bytes: bytes}, Count: t.copies}
		at += min(bytes, maxArenaBytes/t.copies+1) * t.copies
		if m.reserve(at); t != (tenure{copies: 1}) || m.Strategy.Pipeline.ChunksPerStage() > 1 {
			m.passBase = at
		}
	}
	m.activationsEnd = at
	return handedEnd
}

// lodgeInWeightPass places what @backward leaves for the weight pass, and the activations that can lie in the same room before it.
// Whatever shares with none is held only from @backward on, and its tenure is shortened to that.
func (m *memoryPlan) lodgeInWeightPass(tenures map[*ir.Global]tenure) map[*ir.Global]*buffer {
	if m.Func(weightsFunc) == nil {
		return nil
	}
	backward := m.Func(backwardFunc)
	buffers, _ := bufferise(backward, positions(m.root.Kernels), m.Target.Loops())
	written, lives := writtenBy(backward), map[*ir.Global]*buffer{}
	var left, spent []*buffer
	for _, b := range buffers {
		switch g, life := b.global, lives[b.global]; {
		case g == nil || g.Role != ir.Activation:
		case life != nil:
			life.first, life.last = min(life.first, b.first), max(life.last, b.last)
		case written[g]:
			lives[g], left = b, append(left, b)
		case !tenures[g].deferred:
			lives[g], spent = b, append(spent, b)
		}
	}
	unshared, outside := lodge(left, spent)
	for _, b := range unshared {
		tenures[b.global] = tenure{mostBetween(m.Schedules[0], backwardFunc, weightsFunc), true}
	}
	for _, b := range slices.Concat(unshared, outside) {
		delete(lives, b.global)
	}
	return lives
}

// lodge gives offsets in one room to the buffers that a function leaves behind, and to those that it has spent before the
// former are written there. It returns those of each kind that share with none. The latest come first, so the free part is always a prefix.
func lodge(left, spent []*buffer) (unshared, outside []*buffer) {
	slices.SortStableFunc(left, func(a, b *buffer) int { return b.first - a.first })
	slices.SortStableFunc(spent, func(a, b *buffer) int { return b.last - a.last })
	at := 0
	for _, b := range left {
		b.offset, at = at, at+footprint(b.bytes)
	}
	at, free, later := 0, 0, left
	for _, b := range spent {
		for ; len(later) > 0 && later[0].first > b.last; later = later[1:] {
			free += footprint(later[0].bytes)
		}
		if at+footprint(b.bytes) > free {
			outside = append(outside, b)
		} else {
			b.offset, at = at, at+footprint(b.bytes)
		}
	}
	return slices.DeleteFunc(left, func(b *buffer) bool { return b.offset < at }), outside
}
