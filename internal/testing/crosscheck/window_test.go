package crosscheck

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// sweep chooses a path over an extent of n, on which every window has a tap inside it.
func (g *graph) sweep(n int) ir.Sweep {
	s := ir.Sweep{Step: 1 + g.choose(3), Dilation: min(1+g.choose(2), n), Taps: 1 + g.choose(3)}
	s.Start = -g.choose(s.Taps) * s.Dilation
	s.Positions = (n-1-s.Start)/s.Step + 1
	return s
}

// convolve takes the last axis of x for channels, and the first for the batch.
func convolve(g *graph, x *ir.Value) *ir.Value {
	if x.Rank() > 5 {
		return x
	}
	for x.Rank() < 3 {
		x = g.Reshape(x, slices.Insert(slices.Clone(x.Shape), 0, 1)...)
	}
	channels := x.Dim(-1)
	groups := []int{1, 1, 2 - channels%2, channels}[g.choose(4)]
	others, image, taps := g.extent(32/groups), ir.Shape{x.Dim(0)}, ir.Shape{}
	var sweeps []ir.Sweep
	for _, n := range x.Shape[1 : x.Rank()-1] {
		s := g.sweep(n)
		sweeps, taps = append(sweeps, s), append(taps, s.Taps)
	}
	terms := taps.Size() * channels / groups
	if g.choose(3) > 0 {
		return g.shrink(g.Conv(x, g.param(append([]int{groups * others, channels / groups}, taps...)...), sweeps), terms)
	}
	for i := range sweeps {
		sweeps[i].Positions = x.Shape[i+1]
		image = append(image, max(sweeps[i].Span()+sweeps[i].Start-g.choose(2), 1))
	}
	return g.shrink(g.ConvTranspose(x, g.param(append([]int{channels, others}, taps...)...), sweeps, append(image, groups*others)), terms)
}

// convolveChannelsFirst gives the pass that keeps channels last something to move.
func convolveChannelsFirst(g *graph, x *ir.Value) *ir.Value {
	if x.Rank() < 3 {
		return convolve(g, x)
	}
	return g.ChannelsFirst(convolve(g, g.ChannelsLast(x)))
}

func pool(g *graph, x *ir.Value) *ir.Value {
	axis := g.choose(x.Rank())
	if x.Rank() == ir.MaxRank {
		return x
	}
	s := g.sweep(x.Shape[axis])
	if g.choose(2) == 0 {
		return g.shrink(g.SumPool(x, axis, s), s.Taps)
	}
	return g.MaxPool(g.Add(x, g.param(x.Shape...)), axis, s) // the parameter breaks ties
}
