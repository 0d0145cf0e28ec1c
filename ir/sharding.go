package ir

import (
	"fmt"
	"iter"
	"slices"
)

// Sharding says which part of a tensor each rank holds. The zero value says that every rank holds all of it.
//
// Split cuts the whole into blocks, one for each rank of its groups. Group then flattens a block and cuts it into
// equal runs, as ZeRO does. Where a cut is uneven, the last ranks' parts end in zeros.
type Sharding struct {
	Whole   Shape    `json:"whole,omitempty"`
	Split   []string `json:"split,omitempty"`   // for each axis of Whole, the group that splits it, or ""
	Deals   []Deal   `json:"deals,omitempty"`   // for each axis, how it is dealt out; nil if each is cut into plain blocks
	Group   string   `json:"group,omitempty"`   // shares out flat runs
	Partial string   `json:"partial,omitempty"` // the value is the sum of what this group's ranks hold
}

// Sharded reports whether a rank holds only some of the elements.
func (s Sharding) Sharded() bool { return s.Group != "" || s.Split != nil }

// DealOf says how a split axis is dealt out.
func (s Sharding) DealOf(axis int) Deal {
	if s.Deals == nil || s.Deals[axis].Units == 0 {
		return Deal{s.Whole[axis], []int{1}}
	}
	return s.Deals[axis]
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
	return s.Whole.Equal(t.Whole) && slices.Equal(s.Split, t.Split) && s.Group == t.Group && s.Partial == t.Partial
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
	return func(yield func(Slice) bool) {
		for run := range m.blockRuns(whole, s, rank) {
			begin, end := max(run.Local, first), min(run.Local+run.Len, first+shard.Size())
			if begin < end && !yield(Slice{run.Whole + begin - run.Local, begin - first, end - begin}) {
				return
			}
		}
	}
}

// block is the shape that is left of a tensor when its axes have been split.
func (m *Mesh) block(whole Shape, s Sharding) Shape {
	block := slices.Clone(whole)
	for axis, group := range s.Split {
		if group != "" {
			block[axis] = s.DealOf(axis).Extent(whole[axis], m.Size(group))
		}
	}
	return block
}

// blockRuns yields the runs of a rank's block. Each spans the axes after the last one that is split.
func (m *Mesh) blockRuns(whole Shape, s Sharding, rank int) iter.Seq[Slice] {
	block, last := m.block(whole, s), len(s.Split)-1
	for last >= 0 && s.Split[last] == "" {
		last--
	}
	wholeStrides, blockStrides := whole.Strides(), block.Strides()
	var walk func(axis int, at Slice, yield func(Slice) bool) bool
	walk = func(axis int, at Slice, yield func(Slice) bool) bool {
		if last < 0 {
			return yield(Slice{Len: whole.Size()})
		}
		first := m.Index(s.Split[axis], rank) * block[axis]
		held := max(min(block[axis], whole[axis]-first), 0)
		if at.Whole += first * wholeStrides[axis]; axis == last {
			return yield(Slice{at.Whole, at.Local, held * wholeStrides[axis]})
		}
		for i := range held {
			if !walk(axis+1, Slice{Whole: at.Whole + i*wholeStrides[axis], Local: at.Local + i*blockStrides[axis]}, yield) {
				return false
			}
		}
		return true
	}
	return func(yield func(Slice) bool) { walk(0, Slice{}, yield) }
}

// CheckSharding refuses a sharding that is ill formed, or whose shards do not cover the whole. Without
// a mesh, the sizes of groups are unknown, and only the form is checked.
func (m *Mesh) CheckSharding(s Sharding, shard Shape) error {
	switch {
	case s.Whole.Check() != nil || s.Group != "" && len(shard) != 1:
		return fmt.Errorf("a shard in a group must be flat, and part of a tensor within the limits")
	case s.Split != nil && len(s.Split) != len(s.Whole):
		return fmt.Errorf("a split needs a group, or \"\", for each axis of %v", s.Whole)
	case m == nil:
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
	switch block := m.block(s.Whole, s); {
	case s.Group != "" && shard.Size() < (block.Size()+m.Size(s.Group)-1)/m.Size(s.Group):
		return fmt.Errorf("shards of %v in group %q do not cover %v", shard, s.Group, block)
	case s.Group == "" && s.Sharded() && !shard.Equal(block):
		return fmt.Errorf("this split of %v leaves %v, not %v", s.Whole, block, shard)
	}
	return nil
}
