package nn

import (
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// Option changes a layer's defaults. Each layer lists those that it takes, and refuses the others.
type Option struct {
	name  string
	apply func(*options)
}

type options struct {
	weight, bias Init // a nil Init is the layer's default
	noBias       bool
	tie          string
	frozen       ir.DType // the storage type of a frozen weight; void for one that is trained
	epsilon      float64
	causal       bool
	dropout      float64

	stride, padding, dilation, extra []int
	groups                           int
	momentum                         float64
}

// WeightInit draws the layer's weights from init.
func WeightInit(init Init) Option { return Option{"WeightInit", func(o *options) { o.weight = init }} }

// BiasInit draws the layer's biases from init.
func BiasInit(init Init) Option { return Option{"BiasInit", func(o *options) { o.bias = init }} }

// NoBias leaves the biases out.
func NoBias() Option { return Option{"NoBias", func(o *options) { o.noBias = true }} }

// Tie makes the layer's weight an earlier parameter, given by its full name. It is trained and
// saved once, under that name.
func Tie(param string) Option {
	return Option{"Tie", func(o *options) {
		require(param != "", "Tie needs the name of a parameter")
		o.tie = param
	}}
}

// Frozen keeps the layer's weight from being trained, and has ranks store it as dtype. See [Builder.FrozenParam].
func Frozen(dtype ir.DType) Option {
	return Option{"Frozen", func(o *options) {
		require(dtype != ir.Void, "Frozen needs a type, such as ir.BF16")
		o.frozen = dtype
	}}
}

// Epsilon is what a norm adds to the variance.
func Epsilon(epsilon float64) Option {
	return Option{"Epsilon", func(o *options) {
		require(0 <= epsilon && epsilon <= 1, "Epsilon is %v; it must be from 0 to 1", epsilon)
		o.epsilon = epsilon
	}}
}

// Causal lets each position attend only to itself and to earlier ones.
func Causal() Option { return Option{"Causal", func(o *options) { o.causal = true }} }

// AttentionDropout drops this share of the attention weights.
func AttentionDropout(rate float64) Option {
	return Option{"AttentionDropout", func(o *options) { o.dropout = rate }}
}

// with applies the options that a layer was given to its defaults.
func (o options) with(given []Option, takes ...string) options {
	for _, option := range given {
		require(slices.Contains(takes, option.name), "this layer does not take the option %q; it takes %s", option.name, strings.Join(takes, ", "))
		option.apply(&o)
	}
	return o
}

func (init Init) or(fallback Init) Init {
	if init == nil {
		return fallback
	}
	return init
}

func (b *Builder) weight(name string, o options, init Init, shape ...int) *ir.Value {
	require(o.tie == "" || o.frozen == ir.Void, "a tied weight is stored as its first layer says; give Frozen to that one")
	if o.frozen != ir.Void {
		return b.FrozenParam(name, o.frozen, o.weight.or(init), shape...)
	} else if o.tie == "" {
		return b.Param(name, o.weight.or(init), shape...)
	}
	w := b.Shared(o.tie)
	require(w.Shape.Equal(shape), "cannot tie a weight of %v to %q, which is %v", ir.Shape(shape), o.tie, w.Shape)
	return w
}

func (b *Builder) addBias(name string, o options, init Init, x *ir.Value) *ir.Value {
	if o.noBias {
		return x
	}
	return b.Add(x, b.Param(name, o.bias.or(init), x.Dim(-1)))
}
