package weights

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/glob"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// StateDict is what a model expects of a file of weights.
type StateDict struct {
	Parts     []*ir.Module           // the model, or its stages
	Weights   []*ir.Global           // its parameters and buffers
	Constants func() []string        // the [ValueHash] of each value that is built into it
	Updates   func(name string) bool // the forward pass writes this buffer
}

// Match returns a file's tensors under the model's own names. It refuses every difference that could change a result,
// but for those in tensors that a glob allows.
func (d StateDict) Match(file *File, globs []string, warn func(string)) (map[string]ir.Source, error) {
	allowed := glob.Compile(globs...)
	taken, rest := map[string]ir.Source{}, maps.Clone(file.Tensors)
	var missing, kept []string
	for _, g := range asStored(d.Weights, file.Tensors) {
		s, err := takeTied(file.Path, g, rest)
		if err != nil {
			return nil, err
		}
		switch want := ValueType(g.Role, g.WholeType()); {
		case s != nil && Fits(s, want) && isComplete(s):
			taken[g.Name] = s
		case allowed(g.Name) || slices.ContainsFunc(g.Aliases, allowed), s == nil && d.mayLack(file, g):
			kept = append(kept, g.Name)
		case s != nil:
			return nil, badinput.Errorf("%s: %q is %v, and the model's is %v; use weights saved from this model, or keep the model's with %v GLOB",
				file.Path, g.Name, s.Stored(), want, option.AllowMismatch)
		case g.Role == ir.Param || !derivedName.MatchString(g.Name):
			missing = append(missing, g.Name)
		}
	}
	var extra, ignored []string
	for _, name := range slices.Sorted(maps.Keys(rest)) {
		switch harmless, err := d.isHarmless(name, rest[name], taken); {
		case err != nil:
			return nil, err
		case harmless:
		case allowed(name):
			ignored = append(ignored, name)
		default:
			extra = append(extra, name)
		}
	}
	if err := refuseMismatch(file.Path, missing, extra); err != nil {
		return nil, err
	} else if len(taken) == 0 && len(d.Weights) > 0 {
		return nil, badinput.Errorf("%s has none of the model's tensors, such as %q; save each weight under the model's name for it", file.Path, d.Weights[0].Name)
	}
	if len(kept) > 0 {
		warn(fmt.Sprintf("%s: these keep the model's values: %s", file.Path, show.Names(kept)))
	}
	if len(ignored) > 0 {
		warn(fmt.Sprintf("%s: these are ignored: %s", file.Path, show.Names(ignored)))
	}
	return taken, restackTaken(file.Path, taken, d.Weights)
}

// isComplete is false for a caller's tensor whose data is not as long as its type says.
func isComplete(s ir.Source) bool {
	t, inMemory := s.(*ir.Tensor)
	return !inMemory || len(t.Data) == t.Bytes()
}

func refuseMismatch(source string, missing, extra []string) error {
	switch {
	case len(missing) > 0 && len(extra) > 0:
		return badinput.Errorf("%s: no tensor for %s, and no place in the model for %s; save each weight under the model's name for it, or go on without them with %v GLOB",
			source, show.Names(missing), show.Names(extra), option.AllowMismatch)
	case len(missing) > 0:
		return badinput.Errorf("%s: no tensor for %s; save every parameter and buffer, or keep the model's values with %v GLOB", source, show.Names(missing), option.AllowMismatch)
	case len(extra) > 0:
		return badinput.Errorf("%s: the model has no place for %s; use weights saved from this model, or ignore those with %v GLOB", source, show.Names(extra), option.AllowMismatch)
	}
	return nil
}

// takeTied removes a weight from some tensors, under all its names. transformers saves a tied one under just one.
func takeTied(path string, g *ir.Global, tensors map[string]ir.Source) (found ir.Source, err error) {
	first := ""
	for _, name := range append([]string{g.Name}, g.Aliases...) {
		if s := tensors[name]; found == nil {
			found, first = s, name
		} else if s != nil {
			if same, err := Equal(found, s); err != nil {
				return nil, err
			} else if !same {
				return nil, badinput.Errorf("%s: %q and %q differ, but the model ties them; keep one of the two", path, first, name)
			}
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

// IsStatistic reports whether PyTorch gives this name to a norm's running mean or variance.
func IsStatistic(name string) bool { return statistic.MatchString(name) }

// isHarmless reports whether a tensor that is no weight of the model can be ignored: it holds nothing learnt,
// it is a tied weight under one more name, or the model has its value built in.
func (d StateDict) isHarmless(name string, s ir.Source, taken map[string]ir.Source) (bool, error) {
	if s == nil || !isComplete(s) {
		return false, nil
	} else if derivedName.MatchString(name) {
		return true, nil
	}
	if tied, err := d.isTiedCopy(name, s, taken); tied || err != nil {
		return tied, err
	}
	if strings.HasSuffix(name, "position_ids") {
		if other, err := Contains(s, func(i int, x float64) bool { return x != float64(i) }); !other || err != nil {
			return !other, err
		}
	}
	if mask, err := isCausalMask(s); mask || err != nil {
		return mask, err
	}
	hash, err := ValueHash(s)
	return slices.Contains(d.Constants(), hash), err
}

// isTiedCopy reports whether s is a tied weight under one more name. An export keeps only the names that some op
// uses, and T5's "shared" is not among them. TorchScript keeps one, and then only the other's module shows the tie.
func (d StateDict) isTiedCopy(name string, s ir.Source, taken map[string]ir.Source) (bool, error) {
	dot := strings.LastIndexByte(name, '.')
	for _, g := range d.Weights {
		if taken[g.Name] == nil {
			continue
		}
		if same, err := Equal(taken[g.Name], s); err != nil || same && (len(g.Aliases) > 0 || dot > 0 && d.runs(name[:dot])) {
			return same, err
		}
	}
	return false, nil
}

// runs reports whether a module, or one inside it, has a weight or an op in the model.
func (d StateDict) runs(module string) bool {
	inside := func(path string) bool { return strings.HasPrefix(path+".", module+".") }
	return slices.ContainsFunc(d.Parts, func(m *ir.Module) bool {
		return slices.ContainsFunc(m.Globals, func(g *ir.Global) bool { return inside(g.Name) }) || slices.ContainsFunc(m.Funcs, func(f *ir.Func) bool {
			return slices.ContainsFunc(f.Values, func(v *ir.Value) bool { return inside(v.Scope) })
		})
	})
}

// mayLack reports whether the model's own value of a buffer is the one that a file without it was trained with.
func (d StateDict) mayLack(file *File, g *ir.Global) bool {
	if g.Role != ir.Buffer || derivedName.MatchString(g.Name) {
		return false
	} else if match := statistic.FindStringSubmatch(g.Name); match != nil { // batch norm's have always been saved
		return file.Early && slices.ContainsFunc(d.Parts, func(m *ir.Module) bool { return strings.Contains(m.Classes[match[1]], "InstanceNorm") })
	}
	return file.Early || !d.Updates(g.Name) // PyTorch leaves out those that are not persistent
}

// isCausalMask reports whether s is a square with ones on and below its diagonal, and zeros above.
func isCausalMask(s ir.Source) (bool, error) {
	t := s.Stored()
	if t.Rank() < 2 {
		return false, nil
	}
	n := t.Shape[t.Rank()-1]
	if n < 2 || t.Shape[t.Rank()-2] != n {
		return false, nil
	}
	other, err := Contains(s, func(i int, x float64) bool {
		seen := i%n <= i/n%n
		return seen && x != 1 || !seen && x != 0
	})
	return !other, err
}

// ValueHash depends on a tensor's shape and elements, and not on their width. Compiled folders store it for their constants.
func ValueHash(s ir.Source) (string, error) {
	wide := ir.I64
	if s.Stored().DType.IsFloat() {
		wide = ir.F32
	}
	sum := sha256.New()
	fmt.Fprint(sum, wide, s.Stored().Shape)
	err := Write(sum, As(s, wide))
	return fmt.Sprintf("%.8x", sum.Sum(nil)), err
}
