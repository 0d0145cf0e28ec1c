package passes

import (
	"fmt"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// The functions that a global loss runs before the passes of a step, and before those of an evaluation.
const (
	embedFunc     = "embed"
	headFunc      = "head"
	embedEvalFunc = "embed.evaluate"
	headEvalFunc  = "head.evaluate"
)

// hoistHead is loop-invariant code motion over a step's micro-batches, for a global loss that has several. Once its tables are full,
// the head and its backward pass are the same in each. So @embed fills the tables, and keeps no activation; @head then runs once;
// and @model loads what it left: the loss, and the gradients of the tables and of the head's parameters. This is GradCache.
//
//	t = select(own, f(x), load table); … g′(t) …  →  @embed: store table, t    @head: store saved, g′(load table)    @model: … load saved …
func hoistHead(c *compilation) {
	if !c.hasTables() {
		return
	}
	if c.LossOnly { // evaluation then has no use for a second pass through the encoder
		unwanted := func(g *ir.Global) bool {
			return g.Role == ir.Output && g.Entry == c.entry && !slices.Contains(c.Outputs, g.Name) && c.Global(ir.Cotangent, g.Name) == nil
		}
		dropStores(c.Func(evaluateFunc), unwanted)
		c.Remove(unwanted)
	}
	c.hoist(c.Func(ir.Model), embedFunc, headFunc)
	c.hoist(c.Func(evaluateFunc), embedEvalFunc, headEvalFunc)
}

func isTable(g *ir.Global) bool { return g.Kind == gathered }

func storesTable(v *ir.Value) bool { return v.Op == ir.OpStore && isTable(v.Global) }

// hasTables reports whether the model, in any stage, gathers values over several micro-batches.
func (c *compilation) hasTables() bool {
	return slices.ContainsFunc(c.root.Parts(), func(m *ir.Module) bool { return slices.ContainsFunc(m.Globals, isTable) })
}

func (c *compilation) hoist(f *ir.Func, embedName, headName string) {
	embed := f.Clone(embedName)
	embed.Phase = ir.Evaluate
	dropStores(embed, func(g *ir.Global) bool { return !isTable(g) && (g.Role != ir.Boundary || g.Kind != ir.Outbound) })
	c.Funcs = append(c.Funcs, embed)

	tables := map[*ir.Value]*ir.Global{}
	for _, v := range f.Values {
		if storesTable(v) {
			tables[v.Args[0]] = v.Global
		}
	}
	if len(tables) == 0 {
		return
	}
	if f.Phase == ir.Evaluate { // in training they stay, so that the encoder is still the forward pass, and keeps its activations as usual
		dropStores(f, isTable)
	}
	inHead := c.findHead(f, tables)
	head, saved := c.NewFunc(headName), map[*ir.Value]*ir.Global{}
	head.Func.Entry, head.Func.Length, head.Func.Phase = f.Entry, f.Length, ir.Evaluate
	copies := map[*ir.Value]*ir.Value{}
	var copyOf func(v *ir.Value) *ir.Value
	copyOf = func(v *ir.Value) *ir.Value {
		if copies[v] == nil && tables[v] != nil {
			copies[v] = head.Load(tables[v])
		} else if copies[v] == nil {
			dup := *v
			dup.Args = nil
			for _, x := range v.Args {
				dup.Args = append(dup.Args, copyOf(x))
			}
			copies[v] = head.Emit(dup)
		}
		return copies[v]
	}
	for _, v := range f.Values {
		if inHead[v] {
			copyOf(v)
			continue
		}
		for _, x := range v.Args {
			if inHead[x] && saved[x] == nil && !storesTable(v) {
				saved[x] = c.ownBoundary(fmt.Sprint(headName, ".", len(saved)), x.Type)
				head.Store(saved[x], copyOf(x))
			}
		}
	}
	head.Func.Prune()
	f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		if saved[v] == nil {
			return nil
		}
		return b.Load(saved[v])
	})
	f.Prune()
}

// findHead finds the ops that follow from the tables, or from the weights beyond them, and from nothing else of a micro-batch.
func (c *compilation) findHead(f *ir.Func, tables map[*ir.Value]*ir.Global) map[*ir.Value]bool {
	varies := f.Downstream(followsMicroBatch, func(v *ir.Value) bool { return tables[v] == nil })
	loss := c.Global(ir.Control, program.Loss)
	if !writtenBy(f)[loss] || c.Loss == LossInGraph && varies[storedTo(f, loss)] {
		refuse("with dscc.global_loss and several micro-batches, all that follows where the samples meet must lie in the pipeline's last stage; " +
			"choose another pipeline.partition, or fewer stages")
	}
	encoder, toLoss := f.Upstream(nil, slices.Collect(maps.Keys(tables))...), f.Upstream(nil, storedTo(f, loss))
	head := f.Downstream(func(v *ir.Value) bool {
		return tables[v] != nil || c.Loss == LossInGraph && weightBeneath(v) != nil && toLoss[v] && !encoder[v]
	}, nil)
	maps.DeleteFunc(head, func(v *ir.Value, _ bool) bool { return varies[v] || v.Op == ir.OpStore })
	return head
}

// followsMicroBatch reports whether v loads something that differs between the passes of a step.
func followsMicroBatch(v *ir.Value) bool {
	if v.Op != ir.OpLoad {
		return false
	}
	g := v.Global
	return g.Role.IsData() || accumulates(g) || g.Role == ir.Control && (g.Name == ir.MicroBatch || g.Name == ir.Samples)
}

// allowGathering adds the calls that come before the passes, if there are tables to fill.
func (c *compilation) allowGathering(from state, allow allower) {
	if !c.hasTables() {
		return
	}
	to, check := from, only(from.unchecked, checkOrderFunc)
	to.held, to.unchecked = false, false
	last := chunkEntry(c.Strategy.Pipeline.ChunksPerStage() - 1)
	allow(program.Embed, to, check, only(!c.staged(), embedFunc))
	allow(program.Head, to, check, ofChunk(headFunc, last))
	allow(program.EmbedEval, to, check, only(!c.staged(), embedEvalFunc))
	allow(program.HeadEval, to, check, ofChunk(headEvalFunc, last))
}
