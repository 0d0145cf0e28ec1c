package ir

import "slices"

// Deal says how the positions along a split axis go to the ranks. The axis is a series of segments, and each segment has the
// same number of units, such as heads. Rank r takes the r-th block of every segment's units, and stores those blocks in order.
//
// Twelve heads of 64 are {12, [64]}, and so is a fused projection of all their queries, keys and values. With only four heads
// of keys and values, it is {4, [192, 64, 64]}.
type Deal struct {
	Units  int   `json:"units,omitempty"`
	Widths []int `json:"widths,omitempty"` // of a unit in each segment; the pattern repeats until it fills the axis
}

// Share is how many units of each segment a rank has room for. Where the last ranks have fewer, the rest is padding.
func (d Deal) Share(ranks int) int { return (d.Units + ranks - 1) / ranks }

// Extent is what a rank stores of an axis of n positions.
func (d Deal) Extent(n, ranks int) int { return n / max(d.Units, 1) * d.Share(ranks) }

// Period is the length of the pattern of segments.
func (d Deal) Period() (n int) {
	for _, width := range d.Widths {
		n += d.Units * width
	}
	return n
}

// Equal reports whether d and e are spelt alike. See [Deal.Coarsest].
func (d Deal) Equal(e Deal) bool { return d.Units == e.Units && slices.Equal(d.Widths, e.Widths) }

// Coarsest is the one spelling of what d does on some ranks that has the fewest units and the shortest pattern.
func (d Deal) Coarsest(ranks int) Deal {
	n := 1
	for len(d.Widths)%n != 0 || !slices.Equal(d.Widths[n:], d.Widths[:len(d.Widths)-n]) {
		n++
	}
	out := Deal{d.Units, slices.Clone(d.Widths[:n])}
	if d.Units%ranks == 0 {
		for i := range out.Widths {
			out.Widths[i] *= d.Units / ranks
		}
		out.Units = ranks
	}
	return out
}
