package passes

import (
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// shard cuts each parameter's state among the ranks, as its placement says, and adds the collectives
// that the cut calls for. It assumes @forward and @backward. The optimizer then works on whatever a rank holds.
// Of a parameter that is already split, "whole" here means a rank's block.
//
//	ZeRO 1  store grad w, add(load grad w, g)  →  s = add(load pending w, g); store pending w, s
//	                                              store grad w, reduce_scatter(s)
//	ZeRO 2                                     →  store grad w, add(load grad w, reduce_scatter(g))
//	ZeRO 3  load working w                     →  all_gather(load working w), in each function that needs w
//
// If forward gathers every unit and keeps it, @forward.gathered is for when they are still there.
func shard(c *compilation) {
	s := sharder{c, map[*ir.Global]*ir.Global{}, map[*ir.Func]bool{}}
	for _, p := range c.WithRole(ir.Param) {
		s.cutState(p, c.placementOf(p))
	}
	if units := c.Strategy.Units; units != nil && units.Placement.Gather == strategy.InForward && slices.ContainsFunc(c.Globals, isFlatShard) && c.entriesShareWeights() {
		for _, view := range c.entries() {
			gathered := view.Func(forwardFunc).Clone(gatheredFunc)
			s.gathered[gathered] = true
			c.insertAfter(view.Func(forwardFunc), gathered)
		}
	}
	for _, f := range c.Funcs {
		f.Edit(c.Module, s.rewrite)
	}
}

// entriesShareWeights reports whether each forward pass reads the same parameters, so that one can use what another has gathered.
func (c *compilation) entriesShareWeights() bool {
	reads := func(view *compilation) map[string]bool {
		names := map[string]bool{}
		for _, v := range view.Func(forwardFunc).Values {
			if v.Op == ir.OpLoad && weightBeneath(v) != nil {
				names[v.Global.Name] = true
			}
		}
		return names
	}
	return !slices.ContainsFunc(c.entries()[1:], func(view *compilation) bool { return !maps.Equal(reads(view), reads(c)) })
}

type sharder struct {
	*compilation
	whole    map[*ir.Global]*ir.Global // for a master or gradient that is now a shard, what the model uses in its place
	gathered map[*ir.Func]bool         // the forward passes that find the weights still there
}

func (s sharder) cutState(p *ir.Global, place placement) {
	grad, working := s.Global(ir.Grad, p.Name), s.Global(ir.Working, p.Name)
	keepsWhole := place.gather != strategy.AtEachUse
	if place.group == "" || grad == nil && working == nil && keepsWhole {
		return
	}
	if working == nil && keepsWhole {
		s.whole[p] = s.declareBeside(p, ir.Working)
	} else if working != nil && !keepsWhole {
		s.cut(working, place.group)
	}
	if grad != nil {
		if !place.eager {
			s.whole[grad] = s.declareBeside(grad, ir.Pending)
			s.whole[grad].Partial = s.over(s.holderAxes(p)...)
		}
		s.cut(grad, place.group)
	}
	s.cut(p, place.group)
}

// cut makes g one rank's shard of what it was.
func (s sharder) cut(g *ir.Global, group string) {
	ranks := s.mesh.Size(group)
	length := (g.Size() + ranks - 1) / ranks
	if length >= longReduction { // padded, so that its norm can be summed in runs
		length = (length + shortestRun - 1) / shortestRun * shortestRun
	}
	length = (length + g.DType.Block() - 1) / g.DType.Block() * g.DType.Block()
	g.Whole, g.Group, g.Shape = g.WholeType().Shape, group, ir.Shape{length}
}

// isFlatShard reports whether [shard] has cut g.
func isFlatShard(g *ir.Global) bool { return g.Group != "" }

// declareBeside declares a global of another role, with the name, type and sharding of g.
func (c *compilation) declareBeside(g *ir.Global, role ir.Role) *ir.Global {
	other := c.Declare(role, g.Name, g.Type)
	other.Sharding = g.Sharding
	return other
}

func (s sharder) rewrite(b *ir.Builder, v *ir.Value) *ir.Value {
	g := v.Global
	if g == nil || g.Role != ir.Param && g.Role != ir.Working && g.Role != ir.Grad {
		return nil
	}
	p := s.Global(ir.Param, g.Name)
	if !isFlatShard(p) {
		return nil
	}
	b.Scope = p.Name
	switch {
	case v.Op == ir.OpStore:
		return s.storeGradient(b, g, v.Args[0])
	case g.Role != ir.Grad:
		return s.loadWeights(b, p, g)
	case s.whole[g] != nil:
		return b.Load(s.whole[g])
	}
	return b.Full(v.Type, 0)
}

func (s sharder) loadWeights(b *ir.Builder, p, read *ir.Global) *ir.Value {
	policy, working := s.placementOf(p).gather, s.Global(ir.Working, p.Name)
	switch {
	case policy == strategy.AtEachUse:
		return s.gatherWeights(b, p, b.Load(read))
	case policy == strategy.AfterUpdate || s.gathered[b.Func] || b.Func.Phase != ir.Forward && b.Func.Phase != ir.Evaluate:
		return b.Load(working)
	}
	whole := s.gatherWeights(b, p, b.Cast(b.Load(p), working.DType))
	if b.Func.Phase == ir.Forward {
		b.Store(working, whole)
	}
	return whole
}

// storeGradient gives a gradient its shard of a local sum. A pending sum covers the whole step so far.
func (s sharder) storeGradient(b *ir.Builder, grad *ir.Global, sum *ir.Value) *ir.Value {
	pending := s.whole[grad]
	if pending != nil {
		b.Store(pending, sum)
	}
	own := s.sumAcross(b, grad, b.ReduceScatter(about(grad.Name, ir.ForGradients, grad.Group), sum, grad.Size()))
	if pending == nil {
		own = b.Add(b.Load(grad), own)
	}
	return b.Store(grad, own)
}
