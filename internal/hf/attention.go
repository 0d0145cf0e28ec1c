package hf

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

// selfAttention is layer i's attention over x, with its projections.
func (g *graph) selfAttention(i int, x *ir.Value) *ir.Value {
	n, c := &g.family.names, g.config
	return g.module(g.family.class+"Attention", n.attention, func() *ir.Value {
		q, k, v := g.projectQKV(x)
		q, k = g.norm(n.queryNorm, q), g.norm(n.keyNorm, k)
		if n.positions == "" && c.rotates(i) {
			r := g.rotations[c.layerType(i)]
			q, k = g.rotate(q, r), g.rotate(k, r)
		}
		y := g.attend(i, g.SwapAxes(q, 1, 2), g.SwapAxes(k, 1, 2), g.SwapAxes(v, 1, 2))
		y = g.Reshape(g.SwapAxes(y, 1, 2), x.Dim(0), x.Dim(1), c.Heads*c.HeadWidth)
		return g.linear(n.output, y, c.Width, c.AttentionBias && !g.family.plainOutput)
	})
}

// projectQKV returns queries, keys and values of [batch, length, heads, head width].
func (g *graph) projectQKV(x *ir.Value) (q, k, v *ir.Value) {
	n, c := &g.family.names, g.config
	project := func(name string, heads, width int) *ir.Value {
		return g.Reshape(g.linear(name, x, heads*width, c.AttentionBias), x.Dim(0), x.Dim(1), heads, width)
	}
	switch d := c.HeadWidth; {
	case n.fusedQKV == "":
		return project(n.query, c.Heads, d), project(n.key, c.KeyHeads, d), project(n.value, c.KeyHeads, d)
	case g.family.qkvByHead:
		all := project(n.fusedQKV, c.Heads, 3*d)
		return g.Narrow(all, 3, 0, d), g.Narrow(all, 3, d, d), g.Narrow(all, 3, 2*d, d)
	default:
		all := project(n.fusedQKV, c.Heads+2*c.KeyHeads, d)
		return g.Narrow(all, 2, 0, c.Heads), g.Narrow(all, 2, c.Heads, c.KeyHeads), g.Narrow(all, 2, c.Heads+c.KeyHeads, c.KeyHeads)
	}
}

// attend takes and returns [batch, heads, length, head width]. Keys and values may have fewer heads.
func (g *graph) attend(i int, q, k, v *ir.Value) *ir.Value {
	if g.cache != nil {
		return g.attendCached(i, q, k, v)
	}
	return g.weigh(i, q, g.repeatHeads(k), g.repeatHeads(v), g.masks[g.config.window(i)], !g.family.encoder)
}

// repeatHeads gives each query head the key head of its group.
func (g *graph) repeatHeads(x *ir.Value) *ir.Value {
	batch, heads, length, width := x.Dim(0), x.Dim(1), x.Dim(2), x.Dim(3)
	if heads == g.config.Heads {
		return x
	}
	grouped := g.Broadcast(g.Reshape(x, batch, heads, 1, length, width), ir.Shape{batch, heads, g.config.Heads / heads, length, width})
	return g.Reshape(grouped, batch, g.config.Heads, length, width)
}

// weigh is softmax(scale·q·kᵀ + bias)·v, with layer i's scale and soft cap. The bias may be nil.
func (g *graph) weigh(i int, q, k, v, bias *ir.Value, causal bool) *ir.Value {
	c := g.config
	// A query on the padding may see no key. It gets zeros, as in PyTorch.
	attrs := ir.Attrs{Scale: c.attentionScale(i), Causal: causal, Safe: g.mask != nil, Rate: c.AttentionDropout}
	if c.ScoreCap == 0 {
		return g.Attention(q, k, v, bias, attrs)
	}
	scores := g.softCap(g.Scale(g.MatMul(q, g.SwapAxes(k, -1, -2)), attrs.Scale), c.ScoreCap)
	if bias != nil {
		scores = g.Add(scores, bias)
	}
	if causal {
		queries, keys := g.indices()
		scores = g.Add(scores, g.biasOf(g.Op(ir.OpLe, keys, queries)))
	}
	weights := g.Emit(ir.Value{Op: ir.OpSoftmax, Args: []*ir.Value{scores}, Attrs: ir.Attrs{Safe: attrs.Safe}})
	return g.MatMul(g.Dropout(weights, attrs.Rate), v)
}

func (c *config) attentionScale(layer int) float64 {
	scale := 1.0
	if c.Scaled == nil || *c.Scaled {
		scale /= math.Sqrt(c.ScaleBase)
	}
	if c.ScaledByDepth {
		scale /= float64(layer + 1)
	}
	return scale
}

// prepareAttention builds what the layers share, outside all of them: a mask for each window, and the rotary tables.
func (g *graph) prepareAttention() {
	c := g.config
	g.masks, g.rotations = map[int]*ir.Value{}, map[layerType]rotation{}
	for i := range c.Layers {
		if _, built := g.masks[c.window(i)]; !built {
			g.masks[c.window(i)] = g.attentionMask(c.window(i))
		}
		if _, built := g.rotations[c.layerType(i)]; !built && g.family.names.positions == "" {
			g.rotations[c.layerType(i)] = g.rotation(c.rope(g.family, c.layerType(i)))
		}
	}
}

// attentionMask is the bias that hides padding, other samples, and keys beyond a window. It is nil if none is hidden.
// It broadcasts to [batch, heads, queries, keys], and leaves the future to the attention's own causal bound.
func (g *graph) attentionMask(window int) *ir.Value {
	if g.cache != nil {
		return g.cacheMask(window)
	}
	var visible *ir.Value
	require := func(condition *ir.Value) {
		if visible != nil {
			condition = g.Op(ir.OpAnd, visible, condition)
		}
		visible = condition
	}
	batch, length := g.tokens.Dim(0), g.tokens.Dim(1)
	queries, keys := g.indices()
	if g.mask != nil {
		require(g.Reshape(g.Cast(g.mask, ir.Bool), batch, 1, 1, length))
	}
	if g.givenPositions != nil && !g.family.encoder && length > 1 {
		require(g.Op(ir.OpLe, g.Reshape(g.sampleStarts(), batch, 1, length, 1), keys))
	}
	if window > 0 && window < length {
		require(g.Op(ir.OpLt, g.Sub(queries, g.Like(queries, float64(window))), keys))
	}
	if visible == nil {
		return nil
	}
	return g.biasOf(visible)
}

// biasOf is 0 where a key is visible, and -inf elsewhere.
func (g *graph) biasOf(visible *ir.Value) *ir.Value {
	return g.Select(visible, g.Scalar(ir.F32, 0), g.Scalar(ir.F32, math.Inf(-1)))
}
