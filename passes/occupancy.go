package passes

import (
	"slices"
	"sort"
)

// interval is the bytes in [begin, end).
type interval struct{ begin, end int }

// intervals is a set of bytes, as sorted intervals that do not touch.
type intervals []interval

func (s intervals) with(added interval) intervals {
	first := sort.Search(len(s), func(i int) bool { return s[i].end >= added.begin })
	last := first
	for ; last < len(s) && s[last].begin <= added.end; last++ {
		added = interval{min(added.begin, s[last].begin), max(added.end, s[last].end)}
	}
	return slices.Replace(s, first, last, added)
}

// skip is the lowest offset, from at on, where so many bytes are outside s.
func (s intervals) skip(at, bytes int) int {
	for i := sort.Search(len(s), func(i int) bool { return s[i].end > at }); i < len(s) && s[i].begin < at+bytes; i++ {
		at = s[i].end
	}
	return at
}

// occupancy says which bytes are in use during which ops. It is a segment tree over the ops, so that finding
// a gap looks at a few merged sets, and not at every buffer. Node 1 is the root, and n has the children 2n and 2n+1.
type occupancy struct {
	ops       int
	always    []intervals // of each node: the bytes of the buffers that live through all its ops, but not all its parent's
	sometimes []intervals // those, and the same of every node below it
}

func newOccupancy(ops int) *occupancy {
	return &occupancy{ops, make([]intervals, 4*ops), make([]intervals, 4*ops)}
}

// walk visits the nodes that meet the ops from first to last, and stops at those that lie within them.
func (o *occupancy) walk(first, last int, visit func(node int, within bool)) {
	var descend func(node, low, high int)
	descend = func(node, low, high int) {
		if last < low || high < first {
			return
		}
		within := first <= low && high <= last
		if visit(node, within); !within {
			descend(2*node, low, (low+high)/2)
			descend(2*node+1, (low+high)/2+1, high)
		}
	}
	descend(1, 0, o.ops-1)
}

// add marks some bytes as in use from one op to another.
func (o *occupancy) add(first, last int, bytes interval) {
	if bytes.begin == bytes.end {
		return
	}
	o.walk(first, last, func(node int, within bool) {
		if o.sometimes[node] = o.sometimes[node].with(bytes); within {
			o.always[node] = o.always[node].with(bytes)
		}
	})
}

// lowestGap is the lowest offset, from base on, where so many bytes are free from one op to another.
func (o *occupancy) lowestGap(first, last, base, bytes int) int {
	var used []intervals
	o.walk(first, last, func(node int, within bool) {
		set := o.always[node]
		if within {
			set = o.sometimes[node]
		}
		if len(set) > 0 {
			used = append(used, set)
		}
	})
	at := base
	for i, agreed := 0, 0; agreed < len(used); i = (i + 1) % len(used) { // until every set in turn leaves it alone
		if next := used[i].skip(at, bytes); next != at {
			at, agreed = next, 0
		}
		agreed++
	}
	return at
}
