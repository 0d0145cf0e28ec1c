package nn

import (
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// The layers in this file take images of [batch, channels, extents…], with 1 to 3 extents. A size, such as a
// kernel's or a stride, is one number for all extents, or one for each.

// Stride is how far a window moves.
func Stride(n ...int) Option { return Option{"Stride", func(o *options) { o.stride = n }} }

// Padding is added at both ends of each extent.
func Padding(n ...int) Option { return Option{"Padding", func(o *options) { o.padding = n }} }

// Dilation is the distance between a window's taps.
func Dilation(n ...int) Option { return Option{"Dilation", func(o *options) { o.dilation = n }} }

// OutputPadding lengthens the result of a transposed convolution at the far end.
func OutputPadding(n ...int) Option { return Option{"OutputPadding", func(o *options) { o.extra = n }} }

// Groups splits the channels into groups that do not mix.
func Groups(n int) Option { return Option{"Groups", func(o *options) { o.groups = n }} }

// Momentum is the share of a micro-batch's statistics in a batch norm's running ones.
func Momentum(share float64) Option {
	return Option{"Momentum", func(o *options) {
		require(0 <= share && share <= 1, "Momentum is %v; it must be from 0 to 1", share)
		o.momentum = share
	}}
}

func channels(x *ir.Value) int {
	require(x != nil, "the input is nil")
	require(x.DType == ir.F32 && x.Rank() >= 2, "the input is %v; it must be f32[batch, channels, ...]", x.Type)
	return x.Dim(1)
}

// perExtent gives a size one number, of at least least, for each extent of x. That is also the default.
func perExtent(x *ir.Value, name string, sizes []int, least int) []int {
	n := x.Rank() - 2
	require(1 <= n && n <= 3, "the input is %v; it must be [batch, channels] and 1 to 3 extents", x.Type)
	switch len(sizes) {
	case 0:
		return slices.Repeat([]int{least}, n)
	case 1:
		sizes = slices.Repeat(sizes, n)
	}
	require(len(sizes) == n && slices.Min(sizes) >= least, "the %s is %v; it must be 1 or %d numbers, each at least %d", name, sizes, n, least)
	return sizes
}

// sweeps has one position on each extent of x.
func (o options) sweeps(x *ir.Value, kernel []int) (sweeps []ir.Sweep) {
	require(len(kernel) > 0, "the kernel has no size")
	stride, padding, dilation := perExtent(x, "stride", o.stride, 1), perExtent(x, "padding", o.padding, 0), perExtent(x, "dilation", o.dilation, 1)
	for i, taps := range perExtent(x, "kernel", kernel, 1) {
		sweeps = append(sweeps, ir.Sweep{Start: -padding[i], Step: stride[i], Dilation: dilation[i], Positions: 1, Taps: taps})
	}
	return sweeps
}

// fitted has as many positions as fit in x and its padding.
func (o options) fitted(x *ir.Value, kernel []int) []ir.Sweep {
	sweeps := o.sweeps(x, kernel)
	for i, s := range sweeps {
		room := x.Shape[i+2] - 2*s.Start - s.Span()
		require(room >= 0, "a kernel that covers %d does not fit in %v; add Padding", s.Span(), x.Type)
		sweeps[i].Positions += room / s.Step
	}
	return sweeps
}

// kernel declares weights of [many, few/groups, taps…], and returns the distribution of its layer's parameters.
func (b *Builder) kernel(x *ir.Value, o options, many, few int, taps []int) (*ir.Value, Init) {
	require(o.groups > 0 && many%o.groups == 0 && few%o.groups == 0 && few > 0, "%d groups do not divide %d and %d channels", o.groups, many, few)
	shape := append(ir.Shape{many, few / o.groups}, perExtent(x, "kernel", taps, 1)...)
	init := Uniform(1 / math.Sqrt(float64(shape[1:].Size())))
	return b.weight("weight", o, init, shape...), init
}

var convOptions = []string{"Stride", "Padding", "Dilation", "Groups", "WeightInit", "BiasInit", "NoBias", "Tie"}

// Conv is a convolution to out channels. It takes Stride, Padding, Dilation, Groups, WeightInit, BiasInit, NoBias and Tie.
func (b *Builder) Conv(name string, x *ir.Value, out int, kernel []int, opts ...Option) *ir.Value {
	return b.layer("Conv", name, func() *ir.Value {
		o := options{groups: 1}.with(opts, convOptions...)
		w, init := b.kernel(x, o, out, channels(x), kernel)
		return b.ChannelsFirst(b.addBias("bias", o, init, b.Builder.Conv(b.ChannelsLast(x), w, o.fitted(x, kernel))))
	})
}

// ConvTranspose is a transposed convolution to out channels. It takes OutputPadding, and the options of Conv.
func (b *Builder) ConvTranspose(name string, x *ir.Value, out int, kernel []int, opts ...Option) *ir.Value {
	return b.layer("ConvTranspose", name, func() *ir.Value {
		o := options{groups: 1}.with(opts, append(convOptions, "OutputPadding")...)
		w, init := b.kernel(x, o, channels(x), out, kernel)
		sweeps, image := o.sweeps(x, kernel), ir.Shape{x.Dim(0)}
		for i, extra := range perExtent(x, "output padding", o.extra, 0) {
			sweeps[i].Positions = x.Shape[i+2]
			image = append(image, sweeps[i].Span()+2*sweeps[i].Start+extra)
		}
		return b.ChannelsFirst(b.addBias("bias", o, init, b.Builder.ConvTranspose(b.ChannelsLast(x), w, sweeps, append(image, out))))
	})
}

// MaxPool is the greatest element of each window. It takes Stride (the kernel by default), Padding and Dilation.
func (b *Builder) MaxPool(x *ir.Value, kernel []int, opts ...Option) *ir.Value {
	return b.pool(x, kernel, options{stride: kernel}.with(opts, "Stride", "Padding", "Dilation"), b.Builder.MaxPool)
}

// AvgPool is the mean of each window, in which padding counts. It takes Stride (the kernel by default) and Padding.
func (b *Builder) AvgPool(x *ir.Value, kernel []int, opts ...Option) *ir.Value {
	return b.pool(x, kernel, options{stride: kernel}.with(opts, "Stride", "Padding"), func(x *ir.Value, axis int, s ir.Sweep) *ir.Value {
		return b.Scale(b.SumPool(x, axis, s), 1/float64(s.Taps))
	})
}

func (b *Builder) pool(x *ir.Value, kernel []int, o options, reduce func(*ir.Value, int, ir.Sweep) *ir.Value) *ir.Value {
	channels(x)
	y := b.ChannelsLast(x)
	for i, s := range slices.Backward(o.fitted(x, kernel)) {
		y = reduce(y, i+1, s)
	}
	return b.ChannelsFirst(y)
}

// BatchNorm normalises each channel over the micro-batch, and keeps the buffers running_mean and running_var for
// evaluation. It takes Epsilon (1e-5 by default), Momentum (0.1), WeightInit and BiasInit.
func (b *Builder) BatchNorm(name string, x *ir.Value, opts ...Option) *ir.Value {
	return b.layer("BatchNorm", name, func() *ir.Value {
		o, t := options{epsilon: 1e-5, momentum: 0.1}.with(opts, "Epsilon", "Momentum", "WeightInit", "BiasInit"), ir.TypeOf(ir.F32, channels(x))
		mean, variance := b.declare(ir.Buffer, b.path("running_mean"), t), b.declare(ir.Buffer, b.path("running_var"), t)
		mean.Init, variance.Init = Constant(0).source(t, b.seed, mean.Name), Constant(1).source(t, b.seed, variance.Name)
		y, nextMean, nextVariance := b.Builder.BatchNorm(x,
			ir.BatchNorm{Mean: b.Load(mean), Variance: b.Load(variance), Momentum: o.momentum, Epsilon: o.epsilon, Unbiased: true})
		b.Store(mean, nextMean)
		b.Store(variance, nextVariance)
		return b.scaleChannels(y, o)
	})
}

// GroupNorm normalises each group of one sample's channels. With a group for each channel it is an instance norm.
// It takes Epsilon (1e-5 by default), WeightInit and BiasInit.
func (b *Builder) GroupNorm(name string, x *ir.Value, groups int, opts ...Option) *ir.Value {
	return b.layer("GroupNorm", name, func() *ir.Value {
		o := options{epsilon: 1e-5}.with(opts, "Epsilon", "WeightInit", "BiasInit")
		require(groups > 0 && channels(x)%groups == 0, "%d groups do not divide %d channels", groups, channels(x))
		rows := b.Reshape(x, x.Dim(0), groups, x.Shape[1:].Size()/groups)
		return b.scaleChannels(b.Reshape(b.Builder.LayerNorm(rows, o.epsilon), x.Shape...), o)
	})
}

func (b *Builder) scaleChannels(x *ir.Value, o options) *ir.Value {
	w, bias := b.weight("weight", o, Constant(1), x.Dim(1)), b.Param("bias", o.bias.or(Constant(0)), x.Dim(1))
	return b.Add(b.Mul(x, b.PerChannel(w, x)), b.PerChannel(bias, x))
}
