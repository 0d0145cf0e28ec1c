package ptxsim

import (
	"bytes"
	"fmt"
	"math/bits"
)

// Two accesses race if different threads make them, one is a write, and nothing orders them. A barrier orders the
// accesses of a block. A shuffle or a warp barrier orders those of a warp, if every lane takes part. Nothing orders blocks.
// Writes of the same value do not race with each other.

// visit sums up the latest reads, or writes, of one location: those that nothing orders among themselves.
// Warps and blocks are ranges of threads, so the range of the visitors is all that need be kept.
type visit struct {
	first, last uint32 // thread ids, which start at 1
	time        uint32
}

// before reports whether v is ordered before what t does now.
func (v *visit) before(t *thread) bool {
	return v.first == 0 || v.first == t.id && v.last == t.id || t.warp.orders(v) || t.launch.block.orders(v)
}

func (v *visit) add(t *thread) {
	if v.before(t) {
		v.first, v.last = t.id, t.id
	}
	*v = visit{min(v.first, t.id), max(v.last, t.id), t.launch.clock}
}

// group is a warp or a block.
type group struct {
	first, last uint32
	met         uint32 // the time at which all its threads last met
}

func (g *group) orders(v *visit) bool {
	return v.time < g.met && g.first <= v.first && v.last <= g.last
}

// meet orders all that g's threads have done before all that they will do.
func (l *launch) meet(g *group) {
	l.clock++
	g.met = l.clock
}

// history records who has touched each part of some memory.
type history struct{ pages []page }

const pageSize = 1024

// page has a cell for every four bytes, until a narrower access makes it split them.
type page struct {
	cells []cell
	shift int // log2 of the bytes in a cell
}

type cell struct {
	read, write visit
	arriving    bool   // a cp.async to it has not been waited for
	stored      bool   // its last write was not a cp.async
	readers     uint16 // wgmma instructions that read it and have not been waited for
}

func newHistory(size int) *history {
	return &history{make([]page, (size+pageSize-1)/pageSize)}
}

// cell returns the cell that starts at offset and has at most size bytes, and how many it has.
func (h *history) cell(offset, size int) (*cell, int) {
	p := &h.pages[offset/pageSize]
	shift := bits.TrailingZeros(uint(offset | size | 4))
	if p.cells == nil || shift < p.shift {
		cells := make([]cell, pageSize>>shift)
		if p.cells != nil {
			for i := range cells {
				cells[i] = p.cells[i>>(p.shift-shift)]
			}
		}
		*p = page{cells, shift}
	}
	return &p.cells[offset%pageSize>>p.shift], 1 << p.shift
}

func (a *array) eachCell(offset, size int, visit func(*cell)) {
	for end := offset + size; offset < end; {
		c, n := a.history.cell(a.offset+offset, end-offset)
		visit(c)
		offset += n
	}
}

func (a *array) checkRead(t *thread, offset, size int, coherent bool) {
	for end := offset + size; offset < end; {
		c, n := a.history.cell(a.offset+offset, end-offset)
		switch written := c.write.first != 0; {
		case c.arriving:
			failf("not waited for: a cp.async is still writing offset %d of %s", offset, a.name)
		case !c.write.before(t):
			a.race(t, offset, "reads what %s writes", c.write)
		case !written && a.space == sharedSpace:
			failf("uninitialised: nothing has written offset %d of %s", offset, a.name)
		case written && !coherent:
			failf("non-coherent load: the launch has written offset %d of %s", offset, a.name)
		}
		c.read.add(t)
		offset += n
	}
}

func (a *array) checkWrite(t *thread, offset int, value []byte) {
	for len(value) > 0 {
		c, n := a.history.cell(a.offset+offset, len(value))
		switch {
		case c.arriving || c.readers > 0:
			failf("not waited for: a cp.async or a wgmma is still using offset %d of %s", offset, a.name)
		case !c.read.before(t):
			a.race(t, offset, "writes what %s reads", c.read)
		case !c.write.before(t) && !bytes.Equal(value[:n], a.data[offset:offset+n]):
			a.race(t, offset, "and %s write different values", c.write)
		}
		c.write.add(t)
		c.stored = true
		offset, value = offset+n, value[n:]
	}
}

func (a *array) race(t *thread, offset int, conflict string, earlier visit) {
	other := earlier.first
	if other == t.id {
		other = earlier.last
	}
	failf("race on %s memory at offset %d of %s: this thread %s", a.space, offset, a.name, fmt.Sprintf(conflict, t.launch.describe(other)))
}
