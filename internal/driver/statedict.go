package driver

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/glob"
	"github.com/dscc-dev/dscc/internal/weightfile"
	"github.com/dscc-dev/dscc/ir"
)

// stateDict is what a model expects of a file of weights.
type stateDict struct {
	weights   []*ir.Global
	constants func() []string        // their hashes
	updates   func(name string) bool // the forward pass writes this buffer
	classes   map[string]string      // of modules, by path
	runs      func(module string) bool
}

func (p *Program) stateDict() stateDict {
	classes := map[string]string{}
	for _, part := range p.final.Parts() {
		maps.Copy(classes, part.Classes)
	}
	return stateDict{p.WeightGlobals(), sync.OnceValue(p.origin.constantHashes), p.UpdatesBuffer, classes, runsIn(p.final.Parts()...)}
}

// runsIn reports whether a module, or one inside it, has a weight or an op in some IR.
func runsIn(parts ...*ir.Module) func(module string) bool {
	return func(module string) bool {
		inside := func(path string) bool { return strings.HasPrefix(path+".", module+".") }
		return slices.ContainsFunc(parts, func(m *ir.Module) bool {
			return slices.ContainsFunc(m.Globals, func(g *ir.Global) bool { return inside(g.Name) }) || slices.ContainsFunc(m.Funcs, func(f *ir.Func) bool {
				return slices.ContainsFunc(f.Values, func(v *ir.Value) bool { return inside(v.Scope) })
			})
		})
	}
}

// match returns a file's tensors under the model's own names. It refuses every difference that could change a result,
// but for those in tensors that a glob allows.
func (d stateDict) match(file *weightfile.Weights, globs []string, warn func(string)) (Weights, error) {
	allowed := glob.Compile(globs...)
	taken, rest := Weights{}, maps.Clone(file.Tensors)
	var missing, kept []string
	for _, g := range d.weights {
		t, err := takeTied(g, rest)
		if err != nil {
			return nil, badinput.Errorf("%s: %w", file.Path, err)
		}
		switch want := g.WholeType(); {
		case t != nil && t.Shape.Equal(want.Shape) && t.DType.IsFloat() == want.DType.IsFloat() && len(t.Data) == t.Bytes():
			taken[g.Name] = t
		case allowed(g.Name) || slices.ContainsFunc(g.Aliases, allowed), t == nil && d.mayLack(file, g):
			kept = append(kept, g.Name)
		case t != nil:
			return nil, badinput.Errorf("%s: %q is %v, and the model's is %v; use weights saved from this model, or keep the model's with --allow-mismatch GLOB",
				file.Path, g.Name, t.Type, want)
		case g.Role == ir.Param || !derivedName.MatchString(g.Name):
			missing = append(missing, g.Name)
		}
	}
	var extra, ignored []string
	for _, name := range slices.Sorted(maps.Keys(rest)) {
		switch {
		case d.isHarmless(name, rest[name]), d.isTiedCopy(name, rest[name], taken):
		case allowed(name):
			ignored = append(ignored, name)
		default:
			extra = append(extra, name)
		}
	}
	if err := refuseMismatch(file.Path, missing, extra); err != nil {
		return nil, err
	} else if len(taken) == 0 && len(d.weights) > 0 {
		return nil, badinput.Errorf("%s has none of the model's tensors, such as %q; save each weight under the model's name for it", file.Path, d.weights[0].Name)
	}
	if len(kept) > 0 {
		warn(fmt.Sprintf("%s: these keep the model's values: %s", file.Path, someOf(kept)))
	}
	if len(ignored) > 0 {
		warn(fmt.Sprintf("%s: these are ignored: %s", file.Path, someOf(ignored)))
	}
	return taken, nil
}

func refuseMismatch(source string, missing, extra []string) error {
	switch {
	case len(missing) > 0 && len(extra) > 0:
		return badinput.Errorf("%s: no tensor for %s, and no place in the model for %s; save each weight under the model's name for it, or go on without them with --allow-mismatch GLOB",
			source, someOf(missing), someOf(extra))
	case len(missing) > 0:
		return badinput.Errorf("%s: no tensor for %s; save every parameter and buffer, or keep the model's values with --allow-mismatch GLOB", source, someOf(missing))
	case len(extra) > 0:
		return badinput.Errorf("%s: the model has no place for %s; use weights saved from this model, or ignore those with --allow-mismatch GLOB", source, someOf(extra))
	}
	return nil
}

// takeTied removes a weight from some tensors, under all its names. transformers saves a tied one under just one.
func takeTied(g *ir.Global, tensors Weights) (found *ir.Tensor, err error) {
	first := ""
	for _, name := range append([]string{g.Name}, g.Aliases...) {
		switch t := tensors[name]; {
		case t == nil:
		case found == nil:
			found, first = t, name
		case !t.Equal(found):
			return nil, fmt.Errorf("%q and %q differ, but the model ties them; keep one of the two", first, name)
		}
		delete(tensors, name)
	}
	return found, nil
}

var (
	// Buffers that hold nothing learnt, and that one version of a PyTorch module saves and the next does not:
	// batch norm's count of batches, the tables of rotary positions, and the value of a masked attention score.
	derivedName = regexp.MustCompile(`(^|\.)(num_batches_tracked|masked_bias|rotary_emb\.(inv_freq|cos_cached|sin_cached))$`)
	statistic   = regexp.MustCompile(`^(?:(.*)\.)?running_(?:mean|var)$`)
)

// isHarmless reports whether a tensor that is no weight of the model can be ignored: the model has its value built in, or it holds nothing learnt.
func (d stateDict) isHarmless(name string, t *ir.Tensor) bool {
	if t == nil || len(t.Data) != t.Bytes() {
		return false
	}
	return derivedName.MatchString(name) || strings.HasSuffix(name, "position_ids") && isRange(t) || isCausalMask(t) ||
		slices.Contains(d.constants(), valueHash(t))
}

// isTiedCopy reports whether t is a tied weight under one more name. An export keeps only the names that some op
// uses, and T5's "shared" is not among them. TorchScript keeps one, and then only the other's module shows the tie.
func (d stateDict) isTiedCopy(name string, t *ir.Tensor, taken Weights) bool {
	dot := strings.LastIndexByte(name, '.')
	return t != nil && slices.ContainsFunc(d.weights, func(g *ir.Global) bool {
		return taken[g.Name] != nil && taken[g.Name].Equal(t) && (len(g.Aliases) > 0 || dot > 0 && d.runs(name[:dot]))
	})
}

// mayLack reports whether the model's own value of a buffer is the one that a file without it was trained with.
func (d stateDict) mayLack(file *weightfile.Weights, g *ir.Global) bool {
	if g.Role != ir.Buffer || derivedName.MatchString(g.Name) {
		return false
	} else if match := statistic.FindStringSubmatch(g.Name); match != nil {
		return file.Early && strings.Contains(d.classes[match[1]], "InstanceNorm") // batch norm's have always been saved
	}
	return file.Early || !d.updates(g.Name) // PyTorch leaves out those that are not persistent
}

func isRange(t *ir.Tensor) bool {
	for i := range t.Size() {
		if t.Float(i) != float64(i) {
			return false
		}
	}
	return true
}

// isCausalMask reports whether t is a square with ones on and below its diagonal, and zeros above.
func isCausalMask(t *ir.Tensor) bool {
	if t.Rank() < 2 {
		return false
	}
	n := t.Shape[t.Rank()-1]
	if n < 2 || t.Shape[t.Rank()-2] != n {
		return false
	}
	for i := range t.Size() {
		if x, seen := t.Float(i), i%n <= i/n%n; seen && x != 1 || !seen && x != 0 {
			return false
		}
	}
	return true
}
