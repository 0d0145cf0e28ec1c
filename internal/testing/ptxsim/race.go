package ptxsim

import (
	"bytes"
	"fmt"
	"math/bits"
)

// Two accesses race if one is a write and neither happens before the other. Writes of the same value do not race with
// each other. An asynchronous access holds its memory until a wait finishes it, and then counts as the waiter's; if an
// mbarrier tracks it, it counts as part of that barrier's phase.
//
// wgmma and bulk copies reach memory through the async proxy. All else, even cp.async, uses the generic proxy, and
// only a fence.proxy.async orders such an access before one of theirs.

// visit is an access by some agents of one warp, which were all at one time.
type visit struct {
	block uint32 // from 1; 0 if there has been no visit
	lanes uint32 // none if it is the warp's as a whole, so that any of its lanes can vouch for it
	time  uint32
	next  uint32 // in launch.visits, an earlier one that need not happen before this; 0 if there is none
	warp  uint8
	async bool
}

func (l *launch) visit(a agent, time uint32, async bool) visit {
	return visit{block: l.block, warp: uint8(a.warp()), lanes: 1 << a.lane(), time: time, async: async}
}

// now is an ordinary access by t.
func (t *thread) now() visit { return t.launch.visit(t.agent(), t.time, false) }

// missing returns an agent whose part in v is not in c, leaving out some lanes.
func (v *visit) missing(c clock, known uint32) (_ agent, found bool) {
	first, times := agent(v.warp)*warpSize, c[v.warp]
	if v.lanes == 0 {
		for _, time := range times {
			if time >= v.time {
				return 0, false
			}
		}
		return first, known == 0
	}
	for lanes := v.lanes &^ known; lanes != 0; lanes &= lanes - 1 {
		if lane := bits.TrailingZeros32(lanes); times[lane] < v.time {
			return first + agent(lane), true
		}
	}
	return 0, false
}

// rival returns an agent whose part in v does not happen before what t does now. It does not follow v.next.
func (v *visit) rival(t *thread) (_ agent, found bool) {
	var own uint32
	switch {
	case v.block == 0:
		return 0, false
	case v.block != t.launch.block:
		return agent(v.warp)*warpSize + agent(bits.TrailingZeros32(v.lanes)%warpSize), true
	case int(v.warp) == t.agent().warp():
		own = 1 << t.agent().lane()
	}
	return v.missing(t.past.seen, own)
}

// add records a further access, which t has made or waited for.
func (v *visit) add(t *thread, latest visit) {
	switch {
	case v.block == 0:
	case v.block != latest.block:
		return // whatever conflicts with the latest conflicts with that one too
	case v.warp == latest.warp && v.time == latest.time && v.async == latest.async && (v.lanes == 0) == (latest.lanes == 0):
		v.lanes |= latest.lanes
		return
	default:
		// An ordinary access stays on record behind one through the async proxy, for it may yet lack its fence.
		if _, unordered := v.rival(t); unordered || latest.async && !v.async {
			latest.next = t.launch.keep(*v)
		} else {
			latest.next = v.next
		}
	}
	*v = latest
}

// keep returns the index of a copy of v, which lasts as long as the block. Neighbouring cells share theirs.
func (l *launch) keep(v visit) uint32 {
	if l.visits[len(l.visits)-1] != v {
		l.visits = append(l.visits, v)
	}
	return uint32(len(l.visits) - 1)
}

// history records who has touched each part of some memory.
type history struct{ pages []page }

const (
	pageSize = 1024
	cellSize = 16
)

// page has a cell for every cellSize bytes, until a narrower access makes it split them.
type page struct {
	cells []cell
	shift int // log2 of the bytes in a cell
}

type cell struct {
	read, write visit
	readers     uint16 // wgmma instructions and bulk copies that read it and have not been waited for
	arriving    bool   // a copy to it has not been waited for
	mbarrier    bool   // it is part of one
}

func newHistory(size int) *history {
	return &history{make([]page, (size+pageSize-1)/pageSize)}
}

// cell returns the cell that starts at offset and has at most size bytes, and how many it has.
func (h *history) cell(offset, size int) (*cell, int) {
	p := &h.pages[uint(offset)/pageSize]
	if shift := bits.TrailingZeros(uint(offset | size | cellSize)); len(p.cells) == 0 || shift < p.shift {
		p.split(shift)
	}
	return &p.cells[uint(offset)%pageSize>>p.shift], 1 << p.shift
}

func (p *page) split(shift int) {
	old, n := p.cells, pageSize>>shift
	if cap(old) < n {
		p.cells = make([]cell, n)
	} else if p.cells = old[:n]; len(old) == 0 {
		clear(p.cells)
	}
	if len(old) > 0 {
		for i := n - 1; i >= 0; i-- {
			p.cells[i] = old[i>>(p.shift-shift)]
		}
	}
	p.shift = shift
}

func (h *history) forget() {
	for i := range h.pages {
		h.pages[i].cells = h.pages[i].cells[:0]
	}
}

func (a *array) eachCell(offset, size int, visit func(*cell)) {
	for end := offset + size; offset < end; {
		c, n := a.history.cell(a.offset+offset, end-offset)
		visit(c)
		offset += n
	}
}

// checkRead checks and records a read that t makes or starts.
func (a *array) checkRead(t *thread, by visit, offset, size int, coherent bool) {
	for end := offset + size; offset < end; {
		c, n := a.history.cell(a.offset+offset, end-offset)
		if c.write.block != 0 || a.space == sharedSpace {
			a.checkReadable(t, c, offset, by.async)
			if !coherent {
				failf("non-coherent load: the launch has written offset %d of %s", offset, a.name)
			}
		}
		c.read.add(t, by)
		offset += n
	}
}

// hold checks a read of shared memory through the async proxy, and keeps writers away until the caller lets go.
func (a *array) hold(t *thread, offset, size int) {
	for end := offset + size; offset < end; {
		c, n := a.history.cell(offset, end-offset)
		a.checkReadable(t, c, offset, true)
		c.readers++
		offset += n
	}
}

func (a *array) letGo(t *thread, by visit, offset, size int) {
	a.eachCell(offset, size, func(c *cell) {
		c.readers--
		c.read.add(t, by)
	})
}

func (a *array) checkReadable(t *thread, c *cell, offset int, async bool) {
	switch {
	case c.arriving:
		failf("not waited for: a copy is still writing offset %d of %s", offset, a.name)
	case c.mbarrier:
		failf("offset %d of %s holds an mbarrier", offset, a.name)
	case c.write.block == 0:
		failf("uninitialised: nothing has written offset %d of %s", offset, a.name)
	}
	a.follow(t, &c.write, offset, async, "reads what %s writes")
}

// checkWrite checks and records a write that t makes or starts.
func (a *array) checkWrite(t *thread, by visit, offset int, value []byte) {
	for len(value) > 0 {
		c, n := a.history.cell(a.offset+offset, len(value))
		switch {
		case c.arriving || c.readers > 0:
			failf("not waited for: a copy or a wgmma is still using offset %d of %s", offset, a.name)
		case c.mbarrier:
			failf("offset %d of %s holds an mbarrier", offset, a.name)
		}
		if c.read.block != 0 {
			// A bulk store may replace global memory that its values were computed from, with no fence for that space.
			a.follow(t, &c.read, offset, by.async && a.space == sharedSpace, "writes what %s reads")
			c.read.next, c.read.async = 0, c.read.async || by.async // whatever follows this write follows those reads
		}
		switch {
		case c.write.block == 0:
			c.write = by
		case !by.async && !c.write.async && bytes.Equal(value[:n], a.data[offset:offset+n]):
			c.write.add(t, by)
		default:
			a.follow(t, &c.write, offset, by.async, "and %s write different values")
			c.write = by
		}
		offset, value = offset+n, value[n:]
	}
}

// follow demands that v, and the visits behind it, happen before an access by t.
func (a *array) follow(t *thread, v *visit, offset int, async bool, conflict string) {
	for l := t.launch; ; v = &l.visits[v.next] {
		if other, found := v.rival(t); found {
			failf("race on %s memory at offset %d of %s: this thread %s", a.space, offset, a.name, fmt.Sprintf(conflict, l.describe(v.block, other)))
		}
		if async && !v.async {
			if other, found := v.missing(t.past.fenced, 0); found || a.space != sharedSpace {
				failf("no fence.proxy.async follows the access to offset %d of %s by %s", offset, a.name, l.describe(v.block, other))
			}
		}
		if v.next == 0 {
			return
		}
	}
}
