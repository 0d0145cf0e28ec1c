package ir

import (
	"fmt"
	"iter"
	"slices"
)

// Sharding says which part of a tensor each rank holds. The zero value says that every rank holds all of it.
//
// Split cuts the whole into blocks, one for each rank of its groups. Group then flattens a block and cuts it into
// equal runs, as ZeRO does. Where a cut is uneven, the last ranks' parts are padded with zeros.
type Sharding struct {
	Whole   Shape    `json:"whole,omitempty"`
	Split   []string `json:"split,omitempty"`   // for each axis of Whole, the group that splits it, or ""
	Deals   []Deal   `json:"deals,omitempty"`   // for each axis, how it is dealt out; nil if each is cut into plain blocks
	Group   string   `json:"group,omitempty"`   // shares out flat runs
	Partial string   `json:"partial,omitempty"` // the value is the sum of what this group's ranks hold
}

// Sharded reports whether a rank holds only some of the elements.
func (s Sharding) Sharded() bool { return s.Group != "" || s.Split != nil }

// DealOf says how a split axis is dealt out. Plain blocks are one segment, whose units are single positions.
func (s Sharding) DealOf(axis int) Deal {
	if axis < len(s.Deals) && s.Deals[axis].Units != 0 {
		return s.Deals[axis]
	}
	return Deal{s.Whole[axis], []int{1}}
}

// WholeOf is the type of the tensor of which a rank holds a shard of the given type.
func (s Sharding) WholeOf(shard Type) Type {
	if s.Sharded() {
		shard.Shape = s.Whole
	}
	return shard
}

// Matches reports whether s and t say the same.
func (s Sharding) Matches(t Sharding) bool {
	if !s.Whole.Equal(t.Whole) || !slices.Equal(s.Split, t.Split) || s.Group != t.Group || s.Partial != t.Partial {
		return false
	}
	for axis := range s.Whole {
		if !s.DealOf(axis).Equal(t.DealOf(axis)) {
			return false
		}
	}
	return true
}

// Slice is a run of elements that lie together both in a whole tensor and in a rank's shard of it.
type Slice struct {
	Whole, Local int // where it starts in each, counted in row-major order
	Len          int
}

// Slices yields, in rising order, what a rank holds of a tensor whose shards have the given shape. The rest of
// the shard is padding. Loading, saving, checkpoints and access by name all find a rank's elements here.
func (m *Mesh) Slices(s Sharding, shard Shape, rank int) iter.Seq[Slice] {
	whole, first := shard, 0
	if s.Sharded() {
		whole = s.Whole
	}
	if s.Group != "" {
		first = m.Index(s.Group, rank) * shard.Size()
	}
	end := first + shard.Size()
	return func(yield func(Slice) bool) {
		for run := range m.blockRuns(whole, s, rank, first, end) {
			begin, end := max(run.Local, first), min(run.Local+run.Len, end)
			if begin < end && !yield(Slice{run.Whole + begin - run.Local, begin - first, end - begin}) {
				return
			}
		}
	}
}

// Block is the shape that is left of a tensor when its axes have been split.
func (m *Mesh) Block(whole Shape, s Sharding) Shape {
	block := slices.Clone(whole)
	for axis, group := range s.Split {
		if group != "" {
			block[axis] = s.DealOf(axis).Extent(whole[axis], m.Size(group))
		}
	}
	return block
}

// blockRuns yields the runs of a rank's block, skipping the rows that lie outside its elements from first to end.
// Each run spans the axes after the last one that is split.
func (m *Mesh) blockRuns(whole Shape, s Sharding, rank, first, end int) iter.Seq[Slice] {
	last := len(s.Split) - 1
	for last >= 0 && s.Split[last] == "" {
		last--
	}
	if last < 0 || whole.Size() == 0 {
		return func(yield func(Slice) bool) { yield(Slice{Len: whole.Size()}) }
	}
	wholeStrides, blockStrides := whole.Strides(), m.Block(whole, s).Strides()
	held := make([][]Slice, last+1)
	for axis, group := range s.Split[:last+1] {
		held[axis] = s.DealOf(axis).hand(whole[axis], m.Size(group), m.Index(group, rank))
	}
	var walk func(axis int, from Slice, yield func(Slice) bool) bool
	walk = func(axis int, from Slice, yield func(Slice) bool) bool {
		wholeStride, blockStride := wholeStrides[axis], blockStrides[axis]
		for _, span := range held[axis] {
			at := Slice{from.Whole + span.Whole*wholeStride, from.Local + span.Local*blockStride, span.Len * wholeStride}
			if axis == last {
				if !yield(at) {
					return false
				}
				continue
			}
			for i := max(first-at.Local, 0) / blockStride; i < span.Len && at.Local+i*blockStride < end; i++ {
				if !walk(axis+1, Slice{Whole: at.Whole + i*wholeStride, Local: at.Local + i*blockStride}, yield) {
					return false
				}
			}
		}
		return true
	}
	return func(yield func(Slice) bool) { walk(0, Slice{}, yield) }
}

// hand lists the positions that one of some ranks is dealt of an axis of n: a span of each segment, or none if the units run out before its turn.
func (d Deal) hand(n, ranks, index int) (spans []Slice) {
	share := d.Share(ranks)
	units := min(share, d.Units-index*share)
	for segment, before := 0, 0; units > 0 && before*d.Units < n; segment++ { // before is the sum of the earlier segments' widths
		width := d.Widths[segment%len(d.Widths)]
		spans = append(spans, Slice{before*d.Units + index*share*width, before * share, units * width})
		before += width
	}
	return spans
}

// fills reports whether a whole number of d's patterns make an axis of n positions.
func (d Deal) fills(n int) bool {
	pattern := 0
	for _, width := range d.Widths {
		if width < 1 || width > n-pattern {
			return false
		}
		pattern += width
	}
	return d.Units > 0 && pattern > 0 && n%d.Units == 0 && n/d.Units%pattern == 0
}

// CheckSharding refuses a sharding that is ill formed, or whose shards do not cover the whole. Without
// a mesh, the sizes of groups are unknown, and only the form is checked.
func (m *Mesh) CheckSharding(s Sharding, shard Shape) error {
	switch {
	case s.Whole.Check() != nil || s.Group != "" && len(shard) != 1:
		return fmt.Errorf("a shard in a group must be flat, and part of a tensor within the limits")
	case s.Split != nil && len(s.Split) != len(s.Whole):
		return fmt.Errorf("a split needs a group, or \"\", for each axis of %v", s.Whole)
	case s.Deals != nil && len(s.Deals) != len(s.Split):
		return fmt.Errorf("deals need a split, and one of them for each axis of %v", s.Whole)
	}
	for axis, deal := range s.Deals {
		if deal.Units != 0 && !deal.fills(s.Whole[axis]) {
			return fmt.Errorf("%d units of widths %v do not fill axis %d of %v", deal.Units, Shape(deal.Widths), axis, s.Whole)
		}
	}
	if m == nil {
		return nil
	}
	taken := map[string]bool{}
	for _, group := range slices.Concat(s.Split, []string{s.Group, s.Partial}) {
		g, declared := m.Group(group)
		if !declared && group != "" {
			return fmt.Errorf("there is no group %q", group)
		}
		for _, axis := range g.Axes {
			if taken[axis] {
				return fmt.Errorf("mesh axis %q is used twice", axis)
			}
			taken[axis] = true
		}
	}
	switch block := m.Block(s.Whole, s); {
	case s.Group != "" && shard.Size() < (block.Size()+m.Size(s.Group)-1)/m.Size(s.Group):
		return fmt.Errorf("shards of %v in group %q do not cover %v", shard, s.Group, block)
	case s.Group == "" && s.Sharded() && !shard.Equal(block):
		return fmt.Errorf("this split of %v leaves %v, not %v", s.Whole, block, shard)
	}
	return nil
}
