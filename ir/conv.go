package ir

import "slices"

// A convolution is a matmul whose left operand is a view of the image: a row for each position, which holds the
// channels of each tap. Fusion folds that view into the matmul's packing, so the rows are never stored. Channels come
// last, so that a vector of them is contiguous, and lies either inside the image or in its margin.

// Conv slides weights of [out, in/groups, taps…] over x of [batch, extents…, in], with one sweep for each extent.
// The result is [batch, positions…, out].
func (b *Builder) Conv(x, w *Value, sweeps []Sweep) *Value {
	shape := Shape{x.Dim(0)}
	for _, s := range sweeps {
		shape = append(shape, s.Positions)
	}
	return b.convolve(OpConv, x, w, sweeps, append(shape, w.Dim(0)))
}

// ConvTranspose is the adjoint of the [Builder.Conv] that takes an image of the given shape to y.
func (b *Builder) ConvTranspose(y, w *Value, sweeps []Sweep, image Shape) *Value {
	return b.convolve(OpConvTranspose, y, w, sweeps, slices.Clone(image))
}

func (b *Builder) convolve(op Op, x, w *Value, sweeps []Sweep, shape Shape) *Value {
	v := Value{Op: op, Args: []*Value{x, w}, Type: Type{Shape: shape}}
	for _, s := range sweeps {
		v.Start, v.Step, v.Dilation = append(v.Start, s.Start), append(v.Step, s.Step), append(v.Dilation, s.Dilation)
	}
	return b.Emit(v)
}

// convSides returns the shapes that a convolution, transposed or not, slides over and gives.
func (v *Value) convSides() (image, features Shape) {
	if v.Op == OpConvTranspose {
		return v.Shape, v.Args[0].Shape
	}
	return v.Args[0].Shape, v.Shape
}

// Sweeps lists the paths of a convolution's window.
func (v *Value) Sweeps() []Sweep {
	_, features := v.convSides()
	sweeps := make([]Sweep, len(v.Start))
	for i := range sweeps {
		sweeps[i] = Sweep{v.Start[i], v.Step[i], v.Dilation[i], features[i+1], v.Args[1].Shape[i+2]}
	}
	return sweeps
}

func inferConv(v *Value) Type {
	dtype, w := common(v, floats, v.Args...), v.Args[1].Shape
	image, features := v.convSides()
	n := len(w) - 2
	require(v, 1 <= n && n <= 3 && len(image) == n+2 && len(features) == n+2, "needs images of 1 to 3 extents, and weights with taps for each")
	require(v, len(v.Start) == n && len(v.Step) == n && len(v.Dilation) == n, "needs a start, step and dilation for each extent")
	require(v, min(image.Size(), features.Size(), w.Size()) > 0 && image[0] == features[0], "cannot give %v", v.Shape)
	groups := image[n+1] / w[1]
	require(v, groups > 0 && groups*w[1] == image[n+1] && w[0]%groups == 0 && w[0] == features[n+1],
		"the weights do not take %d channels to %d in equal groups", image[n+1], features[n+1])
	for _, s := range v.Sweeps() {
		require(v, s.valid(), "a window cannot sweep %+v", s)
	}
	return Type{dtype.Accumulator(), v.Shape}
}

// convolution builds the three products of one convolution.
type convolution struct {
	*Builder
	sweeps          []Sweep
	groups, in, out int // channels are counted in one group
}

func (b *Builder) convolutionOf(v *Value) convolution {
	image, _ := v.convSides()
	w := v.Args[1].Shape
	groups := image[len(image)-1] / w[1]
	return convolution{b, v.Sweeps(), groups, w[1], w[0] / groups}
}

// depthwise convolutions have no channels to sum over, so their vectors run across the groups.
func (c convolution) depthwise() bool { return c.in == 1 && c.groups > 1 }

// operand prepares a tensor to be read through windows, which would repeat a transposition for each tap.
func (c convolution) operand(x *Value) *Value {
	for v := x; v.Op.Class() == View && len(v.Args) == 1; v = v.Args[0] {
		if v.Op == OpTranspose && v.Axes[v.Rank()-1] != v.Rank()-1 {
			return c.widened(c.Op(OpCopy, x))
		}
	}
	return c.widened(x)
}

func (c convolution) widened(x *Value) *Value {
	if c.depthwise() {
		return c.Cast(x, x.DType.Accumulator())
	}
	return x
}

// weights views w as [groups, out, taps, in], stored in that order.
func (c convolution) weights(w *Value) *Value {
	w = c.SwapAxes(c.Reshape(c.widened(w), c.groups, c.out, c.in, w.Shape[2:].Size()), 2, 3)
	if c.in > 1 && w.Dim(2) > 1 {
		return c.Op(OpCopy, w)
	}
	return w
}

// patches is an image viewed as [groups, batch·positions, lines·stored]. A line is the channels of the taps along the
// last extent. Its length may be stored rounded up, with other parts of the image in the excess.
type patches struct {
	*Value
	lines, length, stored int
}

func (c convolution) patches(x *Value, sweeps []Sweep) patches {
	const cacheLine = 64
	n, channels, vector := len(sweeps), x.Dim(-1)/c.groups, cacheLine/x.DType.Size()
	last, rows := sweeps[n-1], x.Dim(0)
	p := patches{lines: 1, length: last.Taps * channels, stored: last.Taps * channels}
	// Where a vector would straddle taps, as it does those of red, green and blue, it may instead run on along the line.
	if whole := (p.length + vector - 1) / vector * vector; c.groups == 1 && channels%vector != 0 && last.Taps > 1 && last.Dilation == 1 && whole <= 4*p.length {
		x = c.Frame(x, n, last.Start, last.Span()+(whole-p.length+channels-1)/channels)
		x = c.Reshape(c.Op(OpCopy, x), append(x.Shape.With(n, x.Shape[n]*channels)[:n+1], 1)...)
		sweeps = append(slices.Clone(sweeps[:n-1]), Sweep{Step: last.Step * channels, Dilation: 1, Positions: last.Positions, Taps: whole})
		p.stored = whole
	}
	x = c.Reshape(x, append(x.Shape.With(n+1, c.groups), x.Dim(-1)/c.groups)...)
	positions, taps := []int{0}, []int{}
	for i, s := range sweeps {
		x = c.Windows(x, 2*i+1, s)
		positions, taps, rows = append(positions, 2*i+1), append(taps, 2*i+2), rows*s.Positions
	}
	p.lines = x.Size() / (c.groups * rows * p.stored)
	if c.depthwise() {
		x = c.Reshape(c.Transpose(x, slices.Concat(positions, taps, []int{2*n + 2, 2*n + 1})...), rows, p.lines*p.stored, c.groups)
		p.Value = c.Transpose(x, 2, 0, 1)
	} else {
		p.Value = c.Reshape(c.Transpose(x, slices.Concat([]int{2*n + 1}, positions, taps, []int{2*n + 2})...), c.groups, rows, p.lines*p.stored)
	}
	return p
}

// apply multiplies patches by weights of [groups, taps·channels, n].
func (c convolution) apply(p patches, w *Value) *Value {
	switch n := w.Dim(2); {
	case c.depthwise():
		w = c.Transpose(c.Op(OpCopy, c.Transpose(w, 1, 2, 0)), 2, 0, 1)
	case p.stored > p.length:
		w = c.Op(OpCopy, c.Reshape(c.Frame(c.Reshape(w, p.lines, p.length, n), 1, 0, p.stored), 1, p.Dim(2), n))
	}
	return c.product(p.Value, w)
}

// product multiplies [groups, m, k] by [groups, k, n].
func (c convolution) product(x, y *Value) *Value {
	if !c.depthwise() {
		return c.MatMul(x, y)
	}
	m, k, n := x.Dim(1), x.Dim(2), y.Dim(2)
	terms := c.Mul(c.Reshape(c.Transpose(x, 1, 2, 0), m, k, 1, c.groups), c.Transpose(y, 1, 2, 0))
	return c.Transpose(c.Reshape(c.Sum(terms, 1), m, n, c.groups), 2, 0, 1)
}

func (b *Builder) decomposeConv(v *Value) *Value {
	c, w := b.convolutionOf(v), v.Args[1]
	columns := c.SwapAxes(c.Reshape(c.weights(w), c.groups, c.out, w.Shape[1:].Size()), 1, 2)
	return c.Reshape(c.SwapAxes(c.apply(c.patches(c.operand(v.Args[0]), c.sweeps), columns), 0, 1), v.Shape...)
}

// ConvWeightGradient is the gradient of the weights of a convolution, transposed or not, from that of its result.
func (b *Builder) ConvWeightGradient(v, g *Value) *Value {
	c, image, features, w := b.convolutionOf(v), v.Args[0], g, v.Args[1]
	if v.Op == OpConvTranspose {
		image, features = features, image
	}
	p := c.patches(c.operand(image), c.sweeps)
	sums := c.product(c.Transpose(c.Reshape(c.operand(features), p.Dim(1), c.groups, c.out), 1, 2, 0), p.Value)
	sums = c.Narrow(c.Reshape(c.Cast(sums, w.DType), w.Dim(0), p.lines, p.stored), 2, 0, p.length)
	return c.Reshape(c.SwapAxes(c.Reshape(sums, w.Dim(0), w.Shape[2:].Size(), c.in), 1, 2), w.Shape...)
}

// decomposeConvTranspose gathers, and so needs no atomics. On each axis, the position start + q·step + r of the image
// hears tap j·step + r of position q − j. So each phase r is a convolution with a step of 1 and the taps reversed.
// The phases are computed side by side, as further channels, and then interleaved.
func (b *Builder) decomposeConvTranspose(v *Value) *Value {
	c, n := b.convolutionOf(v), v.Rank()-2
	w := c.Reshape(c.weights(v.Args[1]), slices.Concat([]int{c.groups, c.out}, v.Args[1].Shape[2:], []int{c.in})...)
	var (
		back               []Sweep
		positions, phases  Shape
		tapAxes, phaseAxes []int
	)
	for i, s := range c.sweeps {
		axis, dilation := 2*i+2, s.Dilation
		if s.Step > 1 { // a dilation would mix the phases, so it becomes taps that are zero
			w, dilation = c.Spread(w, axis, 0, dilation, (s.Taps-1)*dilation+1), 1
		}
		taps, count := (w.Shape[axis]+s.Step-1)/s.Step, min(s.Step, w.Shape[axis])
		w = c.Reverse(c.Window(c.Frame(w, axis, 0, taps*count), axis, count, count, 1), axis)
		first, last := floorDiv(-s.Start, s.Step), floorDiv(v.Shape[i+1]-1-s.Start, s.Step)
		back = append(back, Sweep{Start: first - (taps-1)*dilation, Step: 1, Dilation: dilation, Positions: last - first + 1, Taps: taps})
		positions, phases = append(positions, last-first+1), append(phases, count)
		tapAxes, phaseAxes = append(tapAxes, axis), append(phaseAxes, axis+1)
	}
	w = c.Transpose(w, slices.Concat([]int{0}, tapAxes, []int{1}, phaseAxes, []int{2*n + 2})...)
	x := c.apply(c.patches(c.operand(v.Args[0]), back), c.Reshape(w, c.groups, w.Shape[1:n+2].Size(), phases.Size()*c.in))

	order := []int{1}
	for i := range n {
		order = append(order, i+2, i+2+n)
	}
	x = c.Reshape(x, slices.Concat(Shape{c.groups, v.Dim(0)}, positions, phases, Shape{c.in})...)
	x = c.Transpose(x, append(order, 0, 2*n+2)...)
	for i, s := range c.sweeps {
		x = c.Frame(x, i+2, 0, s.Step)
		x = c.Reshape(x, slices.Delete(x.Shape.With(i+1, positions[i]*s.Step), i+2, i+3)...)
		x = c.Frame(x, i+1, -s.Start-floorDiv(-s.Start, s.Step)*s.Step, v.Shape[i+1])
	}
	return c.Reshape(x, v.Shape...)
}

func floorDiv(a, n int) int { return (a - (a%n+n)%n) / n }
