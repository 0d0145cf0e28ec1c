package ptxsim

import (
	"math/bits"
	"slices"
)

// Vector clocks say what happens before what. An agent is a thread, a named barrier or an mbarrier of the running block.
// A thread's time starts at 1, and advances whenever it tells others what it has done. A barrier's time is the phases that
// it has completed. Nothing orders blocks.

// agent is a thread's index. The named barriers, and then the mbarriers, are numbered as if they were further warps.
type agent int

func (a agent) warp() int { return int(a) / warpSize }
func (a agent) lane() int { return int(a) % warpSize }

// clock holds the latest time of each agent that is known to be past. Clocks share their rows, and neither ever changes.
type clock []*row

type row [warpSize]uint32

func (c clock) at(a agent) uint32 { return c[a.warp()][a.lane()] }

// with returns c with the given time for some lanes of a warp.
func (c clock) with(warp int, lanes, time uint32) clock {
	r := *c[warp]
	for ; lanes != 0; lanes &= lanes - 1 {
		r[bits.TrailingZeros32(lanes)] = time
	}
	c = slices.Clone(c)
	c[warp] = &r
	return c
}

func (c clock) join(other clock) clock {
	shared := true
	for w, r := range other {
		if r = c[w].join(r); r != c[w] {
			if shared {
				c, shared = slices.Clone(c), false
			}
			c[w] = r
		}
	}
	return c
}

func (r *row) join(other *row) *row {
	if r == other {
		return r
	}
	var latest row
	for i := range latest {
		latest[i] = max(r[i], other[i])
	}
	switch latest {
	case *other:
		return other
	case *r:
		return r
	}
	joined := latest
	return &joined
}

// past is all that happens before some point. It never changes.
type past struct {
	seen   clock
	fenced clock // the part of it that a fence.proxy.async follows
}

func emptyPast(warps int) *past {
	zero := slices.Repeat(clock{new(row)}, warps)
	return &past{zero, zero}
}

func (p *past) join(other *past) *past {
	if p == other {
		return p
	}
	return &past{p.seen.join(other.seen), p.fenced.join(other.fenced)}
}

func (p *past) with(a agent, time uint32) *past {
	return &past{p.seen.with(a.warp(), 1<<a.lane(), time), p.fenced}
}

// release returns all that t has done and seen.
func (t *thread) release() *past {
	t.time++
	return t.past.with(t.agent(), t.time-1)
}

// acquire adds to t's past. Neighbouring threads mostly have one past and acquire the same, so they share the result.
func (t *thread) acquire(p *past) {
	last := &t.launch.lastAcquired
	if last.before != t.past || last.added != p {
		*last = acquisition{t.past, p, t.past.join(p)}
	}
	t.past = last.after
}

type acquisition struct{ before, added, after *past }

// align brings some lanes of a warp to one time, which orders nothing.
func align(lanes *[warpSize]*thread) (time uint32) {
	for _, t := range lanes {
		if t != nil {
			time = max(time, t.time)
		}
	}
	for _, t := range lanes {
		if t != nil {
			t.time = time
		}
	}
	return time
}

// meet orders all that some lanes of a warp have done before all that they will do, and returns it.
func meet(lanes *[warpSize]*thread) *past {
	var all, last *past
	var warp int
	var mask uint32
	for lane, t := range lanes {
		switch {
		case t == nil:
			continue
		case all == nil:
			all, warp = t.past, t.agent().warp()
		case t.past != last:
			all = all.join(t.past)
		}
		last, mask = t.past, mask|1<<lane
	}
	time := align(lanes)
	all = &past{all.seen.with(warp, mask, time), all.fenced}
	for _, t := range lanes {
		if t != nil {
			t.past, t.time = all, time+1
		}
	}
	return all
}

// fence decodes the fences. The one between proxies lets wgmma and bulk copies follow the ordinary accesses to shared
// memory that happen before it, whichever thread made them. The other matters only to clusters, which are not modelled.
func fence(s *statement) {
	if s.require("proxy", "mbarrier_init") == "mbarrier_init" {
		s.require("release")
		s.require("cluster")
		s.act = func(*thread) {}
		return
	}
	s.require("async")
	s.flag("shared::cta")
	s.act = func(t *thread) { t.past = &past{t.past.seen, t.release().seen} }
}
