package ir

import (
	"math"
	"slices"
)

// Window cuts one axis of x into two, positions and taps, with x[i·step + j·dilation] at (i, j).
// It takes as many positions as fit.
func (b *Builder) Window(x *Value, axis, taps, step, dilation int) *Value {
	axis = x.axis(axis)
	if !within(1, taps, step, dilation) || !fits(taps, dilation, x.Shape[axis]) {
		Fail("no window of %d taps, %d apart, moves by %d along axis %d of %v", taps, dilation, step, axis, x.Type)
	}
	positions := (x.Shape[axis]-1-(taps-1)*dilation)/step + 1
	shape := slices.Insert(x.Shape.With(axis, positions), axis+1, taps)
	if step == taps && (dilation == 1 || taps == 1) { // the windows tile the axis
		return b.Reshape(b.Narrow(x, axis, 0, positions*taps), shape...)
	}
	return b.view(OpWindow, x, shape, Attrs{Axis: axis, Step: []int{step, dilation}})
}

// Frame is [Builder.Narrow] that may reach past either end of the axis, where it has zeros.
func (b *Builder) Frame(x *Value, axis, first, n int) *Value {
	axis = x.axis(axis)
	from, to := max(first, 0), min(first+n, x.Shape[axis])
	if from >= to {
		return b.Full(Type{x.DType, x.Shape.With(axis, n)}, 0)
	}
	return b.Spread(b.Narrow(x, axis, from, to-from), axis, from-first, 1, n)
}

// Spread is [Builder.Pad] on one axis, which gets the extent n.
func (b *Builder) Spread(x *Value, axis, first, step, n int) *Value {
	if axis = x.axis(axis); first == 0 && step == 1 && n == x.Shape[axis] {
		return x
	}
	return b.Pad(x, make(Shape, x.Rank()).With(axis, first), ones(x.Rank()).With(axis, step), x.Shape.With(axis, n))
}

// Reverse turns one axis of x round.
func (b *Builder) Reverse(x *Value, axis int) *Value {
	axis = x.axis(axis)
	return b.Slice(x, make(Shape, x.Rank()).With(axis, x.Shape[axis]-1), ones(x.Rank()).With(axis, -1), x.Shape)
}

// ChannelsLast views [batch, channels, …] as [batch, …, channels].
func (b *Builder) ChannelsLast(x *Value) *Value {
	return b.Transpose(x, slices.Concat([]int{0}, AxisRange(2, x.Rank()), []int{1})...)
}

// ChannelsFirst undoes [Builder.ChannelsLast].
func (b *Builder) ChannelsFirst(x *Value) *Value {
	return b.Transpose(x, slices.Concat([]int{0, x.Rank() - 1}, AxisRange(1, x.Rank()-1))...)
}

// Sweep is the path of a window along one axis: tap j of position i lies at Start + i·Step + j·Dilation.
type Sweep struct {
	Start, Step, Dilation int
	Positions, Taps       int
}

// Span is the distance from the first tap of the first position to just past the last tap of the last.
func (s Sweep) Span() int { return (s.Positions-1)*s.Step + (s.Taps-1)*s.Dilation + 1 }

func (s Sweep) valid() bool {
	return within(1, s.Step, s.Dilation, s.Positions, s.Taps) && within(-MaxElements, s.Start) &&
		fits(s.Positions, s.Step, MaxElements) && fits(s.Taps, s.Dilation, MaxElements)
}

// Windows is [Builder.Window] for a sweep, which reads zeros past the ends of the axis.
func (b *Builder) Windows(x *Value, axis int, s Sweep) *Value {
	if !s.valid() {
		Fail("a window cannot sweep %+v", s)
	}
	return b.Window(b.Frame(x, axis, s.Start, s.Span()), axis, s.Taps, s.Step, s.Dilation)
}

// MaxPool is the greatest element of each window along an axis. As in PyTorch, only the first of equal ones gets a gradient.
func (b *Builder) MaxPool(x *Value, axis int, s Sweep) *Value {
	axis = x.axis(axis)
	taps, along := b.Windows(x, axis, s), axis+1
	if s.Start < 0 || s.Start+s.Span() > x.Shape[axis] {
		inside := b.Windows(b.Full(TypeOf(Bool, ones(x.Rank()).With(axis, x.Shape[axis])...), 1), axis, s)
		taps = b.Select(inside, taps, b.Like(x, math.Inf(-1)))
	}
	wins := b.Op(OpOr, b.Op(OpEq, taps, b.Reduce(OpReduceMax, taps, along)), b.Op(OpNe, taps, taps))
	countdown := b.Sub(b.Scalar(I32, float64(s.Taps)), b.Iota(TypeOf(I32, ones(taps.Rank()).With(along, s.Taps)...), along))
	first := b.Op(OpEq, countdown, b.Reduce(OpReduceMax, b.Where(wins, countdown), along))
	return b.Reshape(b.Sum(b.Where(first, taps), along), x.Shape.With(axis, s.Positions)...)
}

// SumPool is the sum of each window along an axis.
func (b *Builder) SumPool(x *Value, axis int, s Sweep) *Value {
	axis = x.axis(axis)
	return b.Reshape(b.Sum(b.Windows(x, axis, s), axis+1), x.Shape.With(axis, s.Positions)...)
}

func inferWindows(v *Value) Type {
	x, axis := v.Args[0], v.Axis
	require(v, 0 <= axis && axis < x.Rank() && v.Rank() == x.Rank()+1 && x.Shape[:axis].Equal(v.Shape[:axis]) && x.Shape[axis+1:].Equal(v.Shape[axis+2:]),
		"%v does not have two axes in place of axis %d", v.Shape, axis)
	require(v, len(v.Step) == 2, "needs a step between positions, and one between taps")
	s := Sweep{Step: v.Step[0], Dilation: v.Step[1], Positions: v.Shape[axis], Taps: v.Shape[axis+1]}
	require(v, s.valid() && s.Span() <= x.Shape[axis], "%d windows of %d taps by %v leave axis %d", s.Positions, s.Taps, v.Step, axis)
	return Type{x.DType, v.Shape}
}

// within reports whether each number lies from least to [MaxElements].
func within(least int, numbers ...int) bool {
	return least <= slices.Min(numbers) && slices.Max(numbers) <= MaxElements
}

// fits reports whether n elements, step apart, fit in an extent.
func fits(n, step, extent int) bool { return extent > 0 && n-1 <= (extent-1)/step }

func ones(n int) Shape { return slices.Repeat(Shape{1}, n) }
