package ir

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Limits on one tensor. They keep every size and offset far from overflow.
const (
	MaxRank     = 12
	MaxElements = 1 << 40
)

// Shape is the extent of each axis, outermost first. Tensors are dense and row-major.
type Shape []int

// Size is the number of elements.
func (s Shape) Size() int {
	n := 1
	for _, d := range s {
		n *= d
	}
	return n
}

// Equal reports whether s and t have the same axes.
func (s Shape) Equal(t Shape) bool { return slices.Equal(s, t) }

// With returns a copy of s in which axis has the given extent.
func (s Shape) With(axis, extent int) Shape {
	t := slices.Clone(s)
	t[axis] = extent
	return t
}

// Strides is the distance, in elements, between neighbours along each axis.
func (s Shape) Strides() []int {
	strides, n := make([]int, len(s)), 1
	for axis := len(s) - 1; axis >= 0; axis-- {
		strides[axis] = n
		n *= s[axis]
	}
	return strides
}

// Repeats is n if stretching s to wide repeats each element n times in a row, and otherwise 0.
func (s Shape) Repeats(wide Shape) int {
	n := 1
	for axis := 1; axis <= len(wide) && (axis > len(s) || s[len(s)-axis] == 1); axis++ {
		n *= wide[len(wide)-axis]
	}
	if n*s.Size() != wide.Size() {
		return 0
	}
	return n
}

// Check refuses a negative extent, and a shape past [MaxRank] or [MaxElements].
func (s Shape) Check() error {
	if len(s) > MaxRank {
		return fmt.Errorf("a shape has %d axes; the limit is %d", len(s), MaxRank)
	}
	n := 1
	for _, d := range s {
		if d < 0 {
			return fmt.Errorf("shape %v has a negative extent", s)
		}
		if d > MaxElements/n {
			return fmt.Errorf("shape %v is over the limit of %d elements", s, MaxElements)
		}
		n *= max(d, 1)
	}
	return nil
}

func (s Shape) String() string {
	words := make([]string, len(s))
	for i, d := range s {
		words[i] = strconv.Itoa(d)
	}
	return "[" + strings.Join(words, ",") + "]"
}

// BroadcastShapes joins shapes by NumPy's rule: aligned at the last axis, with extent 1 stretching.
func BroadcastShapes(shapes ...Shape) (Shape, bool) {
	var joined Shape
	for _, s := range shapes {
		for len(joined) < len(s) {
			joined = slices.Insert(joined, 0, 1)
		}
		tail := joined[len(joined)-len(s):]
		for i, d := range s {
			if tail[i] == 1 {
				tail[i] = d
			} else if d != 1 && d != tail[i] {
				return nil, false
			}
		}
	}
	return joined, true
}
