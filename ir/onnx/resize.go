package onnx

import (
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// resampler turns the attributes of a Resize into the positions that each result is mixed from.
type resampler struct {
	mode, coordinates, rounding string
	cubic                       float64
	antialias, onlyInside       bool
}

// resize works on one axis after another, since every mode is separable.
func resize(c *call) *ir.Value {
	x := c.in(0)
	r := resampler{
		mode:        c.choice("mode", "nearest", "linear", "cubic"),
		coordinates: c.choice("coordinate_transformation_mode", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
		rounding:    c.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
		cubic:       c.floatAttr("cubic_coeff_a", -0.75), antialias: c.flag("antialias"), onlyInside: c.flag("exclude_outside"),
	}
	// These two concern only tf_crop_and_resize.
	c.optional(1)
	c.floatAttr("extrapolation_value", 0)
	if r.mode != "nearest" && !x.DType.IsFloat() {
		ir.Fail("mode=%q needs floats, not %v", r.mode, x.Type)
	}

	shape, scales := c.resized(x)
	order := ir.AxisRange(0, x.Rank())
	image := x.Rank() > 2 && scales[1] == 1
	if image {
		x, order = c.ChannelsLast(x), slices.Concat(order[:1], order[2:], order[1:2])
	}
	for position, axis := range order {
		if scales[axis] != 1 || shape[axis] != x.Shape[position] {
			x = c.resample(r, x, position, shape[axis], scales[axis])
		}
	}
	if image {
		return c.ChannelsFirst(x)
	}
	return x
}

// resized gives each axis its new extent and its scale, from whichever of the two the node has.
func (c *call) resized(x *ir.Value) (shape ir.Shape, scales []float64) {
	axes := axesOf(c.intsAttr("axes", ir.AxisRange(0, x.Rank())), x.Rank())
	policy := c.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
	shape, scales = slices.Clone(x.Shape), slices.Repeat([]float64{1}, x.Rank())
	var factors []float64
	if c.optional(2) != nil {
		factors = c.constant(2).Floats()
	}
	sizes := c.intsOr(3, nil)
	if len(factors)+len(sizes) != len(axes) || len(factors)*len(sizes) > 0 || len(axes) == 0 {
		ir.Fail("needs either a scale or a size for each of %d axes", len(axes))
	}
	for i, size := range sizes {
		factors = append(factors, float64(size)/float64(x.Shape[axes[i]]))
	}
	for i, axis := range axes {
		n := float64(x.Shape[axis])
		switch scales[axis] = factors[i]; {
		case len(sizes) == 0:
			n *= scales[axis]
		case policy == "stretch":
			n = float64(sizes[i])
		case policy == "not_larger":
			scales[axis] = slices.Min(factors)
			n = n*scales[axis] + 0.5
		default:
			scales[axis] = slices.Max(factors)
			n = n*scales[axis] + 0.5
		}
		if old := float64(x.Shape[axis]); !(1 <= min(n, old) && max(n, old) <= maxResized) {
			ir.Fail("axis %d of %v would get the extent %v; both must be from 1 to %d", axis, x.Type, math.Floor(n), maxResized)
		}
		shape[axis] = int(n)
	}
	return shape, scales
}

// maxResized bounds the tables that a Resize needs.
const maxResized = 1 << 20

// resample gives one axis the extent n.
func (c *call) resample(r resampler, x *ir.Value, axis, n int, scale float64) *ir.Value {
	old := x.Shape[axis]
	var positions, weights []float64
	repeats := r.mode == "nearest" && n%old == 0
	for i := range n {
		first, taps := r.taps(r.source(float64(i), float64(old), float64(n), scale), scale, old)
		for j := range taps {
			positions = append(positions, min(max(first+float64(j), 0), float64(old-1)))
		}
		weights, repeats = append(weights, taps...), repeats && int(positions[i]) == i*old/n
	}
	table := func(dtype ir.DType, values []float64) *ir.Value {
		return c.Const(ir.TensorOf(ir.TypeOf(dtype, n, len(values)/n), values...))
	}
	if repeats { // a view, whose gradient needs no scatter
		return c.repeat(x, axis, axis+1, n/old)
	}
	mixed := c.take(x, axis, table(ir.I64, positions))
	if r.mode != "nearest" {
		mixed = c.Sum(c.Mul(mixed, c.addAxes(table(ir.F32, weights), ir.AxisRange(2, mixed.Rank()-axis)...)), axis+1)
	}
	return c.dropAxes(mixed, axis+1)
}

// source is where position i of n lies on the old axis.
func (r resampler) source(i, old, n, scale float64) float64 {
	switch {
	case r.coordinates == "asymmetric":
		return i / scale
	case n == 1 && (r.coordinates == "align_corners" || r.coordinates == "pytorch_half_pixel"):
		return 0
	case r.coordinates == "align_corners":
		return i * (old - 1) / (n - 1)
	case r.coordinates == "half_pixel_symmetric":
		return (i+0.5)/scale - 0.5 + (old-n/scale)/2
	}
	return (i+0.5)/scale - 0.5
}

// taps weighs the elements around a point of the old axis, from the first on. They may lie outside it.
func (r resampler) taps(point, scale float64, old int) (first float64, weights []float64) {
	if r.mode == "nearest" {
		return r.nearest(point), []float64{1}
	}
	radius, narrowing, total := 1.0, 1.0, 0.0
	if r.mode == "cubic" {
		radius = 2
	}
	if r.antialias {
		narrowing = min(scale, 1)
	}
	reach := math.Ceil(radius / narrowing)
	first, weights = math.Floor(point)+1-reach, make([]float64, 2*int(reach))
	for j := range weights {
		if position := first + float64(j); !r.onlyInside || 0 <= position && position < float64(old) {
			weights[j] = r.kernel(math.Abs(position-point) * narrowing)
			total += weights[j]
		}
	}
	for j := range weights {
		weights[j] /= total
	}
	return first, weights
}

func (r resampler) nearest(point float64) float64 {
	switch r.rounding {
	case "floor":
		return math.Floor(point)
	case "ceil":
		return math.Ceil(point)
	case "round_prefer_ceil":
		return math.Floor(point + 0.5)
	}
	return math.Ceil(point - 0.5)
}

// kernel is a triangle, or Keys's cubic, at a distance d.
func (r resampler) kernel(d float64) float64 {
	switch a := r.cubic; {
	case r.mode == "linear":
		return max(1-d, 0)
	case d <= 1:
		return ((a+2)*d-(a+3))*d*d + 1
	case d < 2:
		return a * (((d-5)*d+8)*d - 4)
	}
	return 0
}

// blocks reads the size of the squares that DepthToSpace and SpaceToDepth trade for channels, and their order.
func (c *call) blocks(x *ir.Value) (size int, channelsFirst bool) {
	size = int(c.required("blocksize", kindInt).integer)
	if x.Rank() != 4 || size < 1 || size > maxResized {
		ir.Fail("%v has no blocks of %d; it must be [batch, channels, height, width]", x.Type, size)
	}
	return size, c.choice("mode", "DCR", "CRD") == "CRD"
}

func depthToSpace(c *call) *ir.Value {
	x := c.in(0)
	size, channelsFirst := c.blocks(x)
	n, channels, h, w := x.Dim(0), x.Dim(1)/(size*size), x.Dim(2), x.Dim(3)
	if channelsFirst {
		x = c.Transpose(c.Reshape(x, n, channels, size, size, h, w), 0, 1, 4, 2, 5, 3)
	} else {
		x = c.Transpose(c.Reshape(x, n, size, size, channels, h, w), 0, 3, 4, 1, 5, 2)
	}
	return c.Reshape(x, n, channels, h*size, w*size)
}

func spaceToDepth(c *call) *ir.Value {
	x := c.in(0)
	size, channelsFirst := c.blocks(x)
	n, channels, h, w := x.Dim(0), x.Dim(1), x.Dim(2)/size, x.Dim(3)/size
	order := []int{0, 3, 5, 1, 2, 4}
	if channelsFirst {
		order = []int{0, 1, 3, 5, 2, 4}
	}
	return c.Reshape(c.Transpose(c.Reshape(x, n, channels, h, size, w, size), order...), n, channels*size*size, h, w)
}
