package passes

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/ir"
)

// cutStages cuts @model into the stages of a pipeline, between layers. Each stage is then a model of
// its own, which the later passes compile alone. For the interleaved schedule it cuts more parts than there are
// stages, and deals them out in turn, each as an entry point.
//
// A value that a later stage needs is handed on from stage to stage, and its gradient is handed back.
// What follows cheaply from the data, such as masks and rotary tables, is computed wherever it is
// needed, and a tied parameter gets a copy in each stage that uses it.
//
//	y = f(x); z = g(y)  →  stage 0: store boundary outbound.0, f(x)    stage 1: g(load activation inbound.0)
func cutStages(c *compilation) {
	n, chunks, f := c.Strategy.Pipeline.Stages, c.Strategy.Pipeline.ChunksPerStage(), c.Func(ir.Model)
	if n <= 1 {
		return
	}
	if views := c.entries(); views[len(views)-1].length() > 0 {
		refuse("a pipeline takes one sequence length; leave out %v, or pipeline.stages", option.Lengths)
	} else if len(views) > 1 {
		refuse("a pipeline takes one entry point; remove %q, or pipeline.stages", views[1].entry)
	}
	if c.Loss == OutputGradient {
		refuse("a pipeline runs its own backward passes, so it needs a loss; attach one, or write it in the model")
	}
	k := &cutter{
		compilation: c, model: f, rematerialized: rematerializedOps(f, c.Strategy.Reproducible.On),
		stageOf: map[*ir.Value]int{}, lastUse: map[*ir.Value]int{}, lastGradient: map[*ir.Value]int{},
	}
	layers := c.findLayers(f, k.rematerialized, n*chunks)
	if len(layers) < n {
		refuse("pipeline.stages is %d, and the model has %d modules with parameters to share out; use fewer stages", n, len(layers))
	} else if len(layers) < n*chunks {
		c.warn("pipeline.chunks is lowered from %d to %d, as the model has only %d modules with parameters for %d stages", chunks, len(layers)/n, len(layers), n)
		chunks = len(layers) / n
		c.Strategy.Pipeline.Chunks = chunks
	}
	firsts := c.partition(layers, n*chunks)
	k.assign(layers, firsts)
	k.trace()
	for range n {
		c.Stages = append(c.Stages, c.addStage(&ir.Module{}).Module)
	}
	for part, first := range firsts {
		stage := *c.stages[part%n]
		stage.entry = chunkEntry(part / n)
		k.build(&stage, part)
		for _, l := range layers[first:append(firsts, len(layers))[part+1]] {
			stage.Facts.Layers = append(stage.Facts.Layers, l.path)
		}
	}
	if count, last := c.Func(countFunc), c.stages[n-1]; count != nil {
		for _, v := range count.Values {
			v.Global = last.adopt(v.Global)
		}
		last.Funcs = append(last.Funcs, count)
	}
	k.shareOutGlobals()
	c.Remove(func(*ir.Global) bool { return true })
	c.Funcs, c.Classes = nil, nil
}

// cutter calls each part of the model a stage, whichever ranks it goes to.
type cutter struct {
	*compilation
	model          *ir.Func
	rematerialized map[*ir.Value]bool // computed in each stage that needs it
	stageOf        map[*ir.Value]int  // of the rest
	lastUse        map[*ir.Value]int  // the last stage that needs a value
	lastGradient   map[*ir.Value]int  // and the last that has a gradient for it
}

// rematerializedOps finds the ops that belong to no stage: loads, the cheap ops that no parameter or changing
// buffer feeds, and whatever is no smaller than the value it is made from. That last would change
// the order of sums in the backward pass, so it stays if keepOrder is set.
func rematerializedOps(f *ir.Func, keepOrder bool) map[*ir.Value]bool {
	written, fixed, rematerialized := writtenBy(f), map[*ir.Value]bool{}, map[*ir.Value]bool{}
	for _, v := range f.Values {
		switch class := v.Op.Class(); class {
		case ir.Leaf:
			rematerialized[v] = v.Op != ir.OpLoad || !written[v.Global] || v.Global.Kind == ir.Tally
			fixed[v] = rematerialized[v] && weightBeneath(v) == nil
		case ir.Elementwise, ir.View, ir.Reduction:
			fixed[v] = !slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return !fixed[arg] })
			grows := isWidening(v) || class == ir.View && len(v.Args) == 1 && v.Size() >= v.Args[0].Size()
			rematerialized[v] = fixed[v] || grows && !keepOrder || weightBeneath(v) != nil
		}
	}
	return rematerialized
}

// assign gives each op that is not rematerialized its stage.
func (k *cutter) assign(layers []layer, firsts []int) {
	stage, last, homes := 0, len(firsts)-1, map[*ir.Global]int{}
	for at, v := range k.model.Values {
		if stage < last && at >= layers[firsts[stage+1]].first {
			stage++
		}
		switch k.stageOf[v] = stage; {
		case v.Op == ir.OpWait || v.Op == ir.OpResult:
			k.stageOf[v] = k.stageOf[v.Args[0]]
		case v.Op == ir.OpStore && v.Global.Role == ir.Output && len(firsts) > k.Strategy.Pipeline.Stages:
			k.stageOf[v] = last // a rank's outputs are read together, after its last chunk
		case v.Op == ir.OpStore && v.Global.Role == ir.Output:
			k.stageOf[v] = k.newest(v, last)
		case v.Op == ir.OpStore:
			homes[v.Global] = stage
		}
	}
	for _, v := range k.model.Values { // a buffer that changes is read where it is written
		if v.Op == ir.OpLoad && !k.rematerialized[v] {
			k.stageOf[v] = homes[v.Global]
		}
	}
}

// newest is the last stage that computes something v needs, or else the fallback.
func (k *cutter) newest(v *ir.Value, fallback int) int {
	stage := -1
	k.eachSource(v, func(source *ir.Value) { stage = max(stage, k.stageOf[source]) })
	if stage < 0 {
		return fallback
	}
	return stage
}

// eachSource visits the ops with a stage that v needs, directly or through an op that grows them.
func (k *cutter) eachSource(v *ir.Value, visit func(*ir.Value)) {
	for _, arg := range v.Args {
		for k.rematerialized[arg] && len(arg.Args) == 1 {
			arg = arg.Args[0]
		}
		if !k.rematerialized[arg] {
			visit(arg)
		}
	}
}

// trace finds how far each value and its gradient travel, and freezes the parameters that get none.
func (k *cutter) trace() {
	t := tape{Builder: &ir.Builder{Module: k.Module}, active: map[*ir.Value]bool{}, owner: map[*ir.Value]*ir.Global{}}
	t.findActive(k.model.Values)
	reaches := map[*ir.Value]bool{k.model.Values[storeTo(k.model, k.Global(ir.Control, objective))]: true}
	trained := map[*ir.Global]bool{}
	for _, v := range slices.Backward(k.model.Values) {
		for _, arg := range v.Args {
			reaches[arg] = reaches[arg] || reaches[v] && (t.active[arg] || arg.DType == ir.Void)
		}
		if reaches[v] && t.owner[v] != nil {
			trained[t.owner[v]] = true
		}
		if k.rematerialized[v] {
			continue
		}
		k.eachSource(v, func(source *ir.Value) {
			if k.stageOf[source] > k.stageOf[v] {
				refuse("%v is read in %s and written in %s; choose another pipeline.partition", source.Global, k.describe(k.stageOf[v]), k.describe(k.stageOf[source]))
			}
			k.lastUse[source] = max(k.lastUse[source], k.stageOf[v])
			if reaches[v] && t.active[source] {
				k.lastGradient[source] = max(k.lastGradient[source], k.stageOf[v])
			}
		})
	}
	k.freezeUnused(func(p *ir.Global) bool { return trained[p] })
}

func (k *cutter) describe(part int) string {
	if p := k.Strategy.Pipeline; p.ChunksPerStage() > 1 {
		return fmt.Sprintf("chunk %d of stage %d", part/p.Stages, part%p.Stages)
	}
	return fmt.Sprint("stage ", part)
}

// crossing lists the values that go from a stage to the next.
func (k *cutter) crossing(stage int) []*ir.Value {
	return slices.DeleteFunc(slices.Clone(k.model.Values), func(v *ir.Value) bool {
		return k.rematerialized[v] || k.stageOf[v] > stage || k.lastUse[v] <= stage
	})
}

// build gives c one part of the model.
func (k *cutter) build(c *compilation, stage int) {
	b, copies := c.NewFunc(ir.Model), map[*ir.Value]*ir.Value{}
	b.Func.Entry = c.entry
	edge := func(role ir.Role, kind ir.Kind, i int, v *ir.Value, differentiated bool) *ir.Global {
		name := ofChunk(fmt.Sprint(kind, ".", i), c.entry)
		if differentiated {
			c.Declare(ir.Cotangent, name, ir.Type{DType: v.DType.Accumulator(), Shape: v.Shape}).Kind = kind
		}
		g := c.Declare(role, name, v.Type)
		g.Kind = kind
		return g
	}
	var copyOf func(v *ir.Value) *ir.Value
	copyOf = func(v *ir.Value) *ir.Value {
		if copies[v] == nil {
			dup := *v
			dup.Args, dup.Global = nil, c.adopt(v.Global)
			for _, arg := range v.Args {
				dup.Args = append(dup.Args, copyOf(arg))
			}
			if v.Group == ir.World { // the model's own sum, which a stage's replicas now take alone
				dup.Group = c.ownReplicas()
			}
			copies[v] = b.Emit(dup)
		}
		return copies[v]
	}

	for i, v := range k.crossing(stage - 1) {
		b.Scope = v.Scope
		copies[v] = b.Load(edge(ir.Activation, ir.Inbound, i, v, k.lastGradient[v] >= stage))
	}
	b.Scope = ""
	for _, v := range k.model.Values {
		if !k.rematerialized[v] && k.stageOf[v] == stage {
			copyOf(v)
		}
	}
	for i, v := range k.crossing(stage) {
		b.Store(edge(ir.Boundary, ir.Outbound, i, v, k.lastGradient[v] > stage), copies[v])
	}
}

// adopt returns this stage's own copy of a global.
func (c *compilation) adopt(g *ir.Global) *ir.Global {
	if g == nil {
		return nil
	}
	own := c.Declare(g.Role, g.Name, g.Type)
	entry := own.Entry
	*own = *g
	own.Entry = entry
	return own
}

// shareOutGlobals completes each stage's state. All get the data, and the first gets what no op reads.
func (k *cutter) shareOutGlobals() {
	for _, g := range k.Globals {
		var holders []int
		for s, c := range k.stages {
			used := c.Global(g.Role, g.Name) != nil || g.Role == ir.Param && c.Global(ir.Working, g.Name) != nil
			if used || g.Role == ir.Input || g == k.Global(ir.Constant, capacity) {
				holders = append(holders, s)
			}
		}
		if holders == nil && (g.Role == ir.Param || g.Role == ir.Buffer) {
			holders = []int{0}
		}
		for _, s := range holders {
			k.stages[s].adopt(g)
		}
	}
	at := positions(k.Globals)
	for _, c := range k.stages { // in the model's order, which is that of the data; what crosses between stages comes first
		order := func(g *ir.Global) int {
			if own := k.Global(g.Role, g.Name); own != nil {
				return at[own]
			}
			return -1
		}
		slices.SortStableFunc(c.Globals, func(a, b *ir.Global) int { return order(a) - order(b) })
	}
}
