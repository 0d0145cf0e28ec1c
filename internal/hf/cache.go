package hf

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// Logits is the output of a [Step].
const Logits = "logits"

// A Step is an entry point that continues one sequence. It takes input_ids and position_ids of [1, Tokens], adds their keys and values to
// the cache, and gives the logits of the last token alone. Positions rise by one. To take fewer tokens, repeat the last and its position.
//
// The cache starts as zeros and is added to, which a kernel does in place, so each position may be given only once.
type Step struct {
	Entry  string
	Tokens int
	Span   int // its positions are below this, and it reads no more of the cache
}

// BuildSteps returns a causal language model with some entry points, of which the first must be the main one. They share a cache of keys and values.
func (m *Model) BuildSteps(steps []Step, warn func(message string)) (module *ir.Module, err error) {
	capacity := slices.MaxFunc(steps, func(a, b Step) int { return a.Span - b.Span }).Span
	for _, step := range steps {
		built, err := m.build(Options{Batch: 1, Length: step.Tokens, Supplied: []string{PositionIDs}, Warn: warn}, func(g *graph) {
			g.readInputs()
			g.givenPositions.Global.Limit = step.Span
			g.cache = &cache{span: step.Span, capacity: capacity}
			g.Output(Logits, g.nextTokenLogits(g.Reshape(g.Narrow(g.body(), 1, step.Tokens-1, 1), 1, m.config.Width)))
		})
		if err == nil && module != nil {
			err = module.AddEntry(step.Entry, built)
		} else {
			module, warn = built, nil
		}
		if err != nil {
			return nil, err
		}
	}
	return module, nil
}

// CacheLimit is the greatest length that a sequence can grow to with one cache. Past it, longrope gives every position other angles.
func (m *Model) CacheLimit(length int) int {
	for i := range m.config.Layers {
		if r := m.config.rope(m.family, m.config.layerType(i)); r.Kind == "longrope" && length <= r.TrainedLength {
			return min(r.TrainedLength, m.MaxLength())
		}
	}
	return m.MaxLength()
}

// cache is how much of a sequence's keys and values a graph reads, and how much there is room for.
type cache struct{ span, capacity int }

// attendCached is attend for tokens that follow those in the cache. The queries of a group become rows of one matrix, so its keys are read once.
func (g *graph) attendCached(i int, q, k, v *ir.Value) *ir.Value {
	grouped := g.Reshape(q, 1, k.Dim(1), q.Dim(1)/k.Dim(1)*q.Dim(2), q.Dim(3))
	k, v = g.remember(fmt.Sprint("keys.", i), k), g.remember(fmt.Sprint("values.", i), v)
	return g.Reshape(g.weigh(i, grouped, k, v, g.masks[g.config.window(i)], false), q.Shape...)
}

// remember puts [1, heads, tokens, width] in a cache, and returns [1, heads, span, width] of it.
func (g *graph) remember(name string, x *ir.Value) *ir.Value {
	heads, tokens, width := x.Dim(1), x.Dim(2), x.Dim(3)
	positions, rows := g.Reshape(g.givenPositions, tokens), g.Reshape(g.SwapAxes(x, 1, 2), tokens, heads*width)
	if tokens > 1 {
		isNew := g.Op(ir.OpEq, positions, g.Add(g.Narrow(positions, 0, 0, 1), g.Iota(positions.Type, 0)))
		rows = g.Where(g.Reshape(isNew, tokens, 1), rows)
	}
	table := g.Module.Declare(ir.Cache, name, ir.TypeOf(ir.F32, g.cache.capacity, heads*width))
	updated := g.Op(ir.OpScatterAdd, g.Load(table), positions, rows)
	g.Store(table, updated)
	return g.SwapAxes(g.Reshape(g.Narrow(updated, 0, 0, g.cache.span), 1, g.cache.span, heads, width), 1, 2)
}

// cacheMask hides the future, and what is beyond a window, from the grouped queries of attendCached.
func (g *graph) cacheMask(window int) *ir.Value {
	group, tokens := g.config.Heads/g.config.KeyHeads, g.tokens.Dim(1)
	queries := g.Reshape(g.Broadcast(g.Cast(g.givenPositions, ir.I32), ir.Shape{group, tokens}), group*tokens, 1)
	keys := g.Iota(ir.TypeOf(ir.I32, g.cache.span), 0)
	visible := g.Op(ir.OpLe, keys, queries)
	if window > 0 && window < g.cache.span {
		visible = g.Op(ir.OpAnd, visible, g.Op(ir.OpLt, g.Sub(queries, g.Like(queries, float64(window))), keys))
	}
	return g.biasOf(visible)
}
