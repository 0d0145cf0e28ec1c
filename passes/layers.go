package passes

import (
	"regexp"
	"slices"

	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// layer is a run of the model's ops that a pipeline does not cut: one call of a module that has
// parameters, and whatever follows it before the next.
type layer struct {
	path   string
	first  int // the position of its first op
	params []*ir.Global
	cost   int // roughly its arithmetic
}

// findLayers cuts the model at its blocks, and at the largest modules beside them. While that gives
// too few layers, it opens up the largest that has modules inside.
func (c *compilation) findLayers(f *ir.Func, rematerialized map[*ir.Value]bool, atLeast int) []layer {
	paths := c.modulePaths()
	blocks, opened := outermost(paths, isNumbered), map[string]bool{}
	for _, block := range blocks {
		for path := parent(block); path != ""; path = parent(path) {
			opened[path] = true
		}
	}
	hasInner := moduleSet{}
	for _, path := range paths {
		hasInner[parent(path)] = true
	}
	for {
		layers := cutAt(f, rematerialized, setOf(outermost(paths, func(path string) bool { return !opened[path] })))
		var largest *layer
		for i, l := range layers {
			if l.path != "" && hasInner[l.path] && (largest == nil || l.size() > largest.size()) {
				largest = &layers[i]
			}
		}
		if len(layers) >= atLeast || largest == nil {
			return layers
		}
		opened[largest.path] = true
	}
}

func cutAt(f *ir.Func, rematerialized map[*ir.Value]bool, modules moduleSet) []layer {
	runs := []layer{{}}
	for at, v := range f.Values {
		if rematerialized[v] {
			continue
		}
		if path := modules.innermost(v.Scope); path != "" && path != runs[len(runs)-1].path {
			runs = append(runs, layer{path: path, first: at})
		}
		run := &runs[len(runs)-1]
		run.cost += costOf(v)
		for _, arg := range v.Args {
			if p := weightBeneath(arg); p != nil && !slices.Contains(run.params, p) {
				run.params = append(run.params, p)
			}
		}
	}
	layers := runs[:1]
	for _, run := range runs[1:] {
		switch last := &layers[len(layers)-1]; {
		case len(last.params) > 0 && len(run.params) > 0:
			layers = append(layers, run)
		case len(run.params) > 0:
			last.path, last.params, last.cost = run.path, run.params, last.cost+run.cost
		default:
			last.cost += run.cost
		}
	}
	return layers
}

// weightBeneath returns the parameter or working copy of which v is a view or a cast, or nil.
func weightBeneath(v *ir.Value) *ir.Global {
	for len(v.Args) == 1 && (v.Op.Class() == ir.View || v.Op == ir.OpCast) {
		v = v.Args[0]
	}
	if v.Op == ir.OpLoad && (v.Global.Role == ir.Param || v.Global.Role == ir.Working) {
		return v.Global
	}
	return nil
}

func costOf(v *ir.Value) int {
	const perElement = 16 // a pass over memory, against a matmul's multiply-add
	switch {
	case v.Op == ir.OpMatMul:
		return v.Size() * v.Args[0].Dim(-1)
	case v.Op == ir.OpConv:
		return v.Size() * v.Args[1].Shape[1:].Size()
	case v.Op == ir.OpConvTranspose:
		return v.Args[0].Size() * v.Args[1].Shape[1:].Size()
	case v.Op == ir.OpAttention:
		return (v.Args[0].Size() + v.Size()) * v.Args[1].Dim(-2)
	case v.Op.Class() == ir.View || len(v.Args) == 0:
		return 0
	}
	return perElement * max(v.Size(), v.Args[0].Size())
}

func (l layer) size() (elements int) {
	for _, p := range l.params {
		elements += p.Size()
	}
	return elements
}

// partition returns the first layer of each of some parts.
func (c *compilation) partition(layers []layer, parts int) []int {
	p, weights := c.Strategy.Pipeline, make([]int, len(layers))
	switch p.Partition {
	case strategy.Uniform: // the extra layers go to the early stages
		firsts := make([]int, parts)
		for s := range firsts {
			firsts[s] = s*(len(layers)/parts) + min(s, len(layers)%parts)
		}
		return firsts
	case strategy.ByType:
		weights = c.matchingLayers(layers, regexp.MustCompile("(?i)"+p.Pattern))
	default:
		for i, l := range layers {
			if weights[i] = l.size(); p.Partition == strategy.ByCost {
				weights[i] = l.cost
			}
		}
	}
	return balance(weights, parts)
}

// matchingLayers gives a weight of 1 to each layer whose class matches. If none does, as when the
// exporter left the classes out, paths stand in for them.
func (c *compilation) matchingLayers(layers []layer, pattern *regexp.Regexp) []int {
	var classes, paths []string
	for _, l := range layers {
		classes, paths = append(classes, c.Classes[l.path]), append(paths, l.path)
	}
	p, weights := c.Strategy.Pipeline, make([]int, len(layers))
	var known, matched []string
	for _, names := range [][]string{classes, paths} {
		for i, name := range names {
			if name != "" && pattern.MatchString(name) {
				weights[i], matched = 1, append(matched, paths[i])
			} else if name != "" && !slices.Contains(known, name) {
				known = append(known, name)
			}
		}
		if matched != nil {
			break
		}
	}
	switch {
	case matched == nil:
		refuse("pipeline.partition type:%s matches the class or path of no layer; the model has %s", p.Pattern, show.Names(known))
	case len(matched) < p.Stages*p.ChunksPerStage():
		c.warn("pipeline.partition type:%s matches only %s, too few to balance %d stages; match more layers, or use cost", p.Pattern, show.Names(matched), p.Stages)
	}
	return weights
}

// balance cuts weights into runs, none empty, so that the largest and the smallest are close. As in
// DeepSpeed, it extends the best cuts of each prefix, and a tie goes to the later cut.
func balance(weights []int, parts int) []int {
	type cuts struct {
		firsts      []int
		most, least int
	}
	sums := make([]int, len(weights)+1)
	best := make([]cuts, len(sums)) // of each prefix, into as many runs as there have been rounds
	for i, w := range weights {
		sums[i+1] = sums[i] + w
		best[i+1] = cuts{[]int{0}, sums[i+1], sums[i+1]}
	}
	for runs := 1; runs < parts; runs++ {
		next := make([]cuts, len(sums))
		for end := runs + 1; end < len(sums); end++ {
			chosen, to := 0, &next[end]
			for cut := runs; cut < end; cut++ {
				most, least := max(best[cut].most, sums[end]-sums[cut]), min(best[cut].least, sums[end]-sums[cut])
				if chosen == 0 || most-least <= to.most-to.least {
					chosen, to.most, to.least = cut, most, least
				}
			}
			to.firsts = append(slices.Clone(best[chosen].firsts), chosen)
		}
		best = next
	}
	return best[len(weights)].firsts
}
