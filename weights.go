package dscc

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/cpu"
)

// Weights is a model's parameters and buffers, by name.
type Weights map[string]*ir.Tensor

// Save writes w as a safetensors file, whole or not at all.
func (w Weights) Save(path string) error {
	return atomicfile.Write(path, func(file io.Writer) error { return safetensors.Write(file, w) })
}

// GradientLimit is the config's dscc.reproducible_limit if the job is reproducible, and otherwise 0.
func (p *Program) GradientLimit() float64 { return p.config.Reproducible.Limit }

// LoadWeights is [Program.SetWeights] for a safetensors file.
func (p *Program) LoadWeights(path string) error {
	file, err := safetensors.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return p.setWeights(path, file.Tensors)
}

// SetWeights makes p start from a copy of w, which must have every parameter. Floats of any width are
// converted. A buffer that w lacks keeps its value, since PyTorch leaves some out of its files.
func (p *Program) SetWeights(w Weights) error { return p.setWeights("the weights", w) }

func (p *Program) setWeights(source string, w Weights) error {
	w, err := p.withoutAliases(source, w)
	if err != nil {
		return err
	}
	var missing, kept []string
	unused := maps.Clone(w)
	for _, g := range p.weightGlobals() {
		delete(unused, g.Name)
		switch t := w[g.Name]; {
		case t == nil && g.Role == ir.Param:
			missing = append(missing, g.Name)
		case t == nil:
			kept = append(kept, g.Name)
		case !t.Shape.Equal(g.WholeType().Shape) || t.DType.IsFloat() != g.DType.IsFloat() || len(t.Data) != t.Bytes():
			return badinput.Errorf("%s: %q is %v, and the model's is %v; use weights saved from this model", source, g.Name, t.Type, g.WholeType())
		}
	}
	extra := slices.Sorted(maps.Keys(unused))
	switch {
	case len(missing) > 0 && len(extra) > 0:
		return badinput.Errorf("%s: no tensor for %s, and no place in the model for %s; save each weight under the model's name for it",
			source, someOf(missing), someOf(extra))
	case len(missing) > 0:
		return badinput.Errorf("%s: no tensor for %s; every parameter needs one", source, someOf(missing))
	case len(extra) > 0:
		p.job.warn(fmt.Sprintf("%s: the model has no place for %s", source, someOf(extra)))
	}
	if len(kept) > 0 {
		p.job.warn(fmt.Sprintf("%s: no tensor for %s; these buffers keep the model's values", source, someOf(kept)))
	}
	for _, g := range p.weightGlobals() {
		if t := w[g.Name]; t != nil {
			g.Init = &ir.Tensor{Type: g.WholeType(), Data: bytes.Clone(t.Convert(g.WholeType().DType).Data)}
		}
	}
	return nil
}

// withoutAliases has each tied parameter under its own name alone.
func (p *Program) withoutAliases(source string, w Weights) (Weights, error) {
	w = maps.Clone(w)
	for _, g := range p.weightGlobals() {
		for _, alias := range g.Aliases {
			switch t := w[alias]; {
			case t == nil:
			case w[g.Name] != nil && !t.Equal(w[g.Name]):
				return nil, badinput.Errorf("%s: %q and %q differ, but the model ties them; keep one of the two", source, g.Name, alias)
			default:
				w[g.Name] = t
				delete(w, alias)
			}
		}
	}
	return w, nil
}

func (p *Program) weightGlobals() []*ir.Global {
	return slices.DeleteFunc(p.globals(), func(g *ir.Global) bool { return g.Role != ir.Param && g.Role != ir.Buffer })
}

// globals lists those of every stage. Of several copies of one, only the first is there.
func (p *Program) globals() (all []*ir.Global) {
	seen := map[runtime.Key]bool{}
	for _, part := range p.final.Parts() {
		for _, g := range part.Globals {
			if key := (runtime.Key{Role: g.Role, Name: g.Name}); !seen[key] {
				all, seen[key] = append(all, g), true
			}
		}
	}
	return all
}

// initialState is what a new engine loads.
func (p *Program) initialState() (runtime.State, error) {
	state := runtime.State{}
	var missing []string
	for _, g := range p.globals() {
		switch key := (runtime.Key{Role: g.Role, Name: g.Name}); {
		case g.Init != nil && g.Role != ir.Input && g.Role != ir.Output:
			state[key] = g.Init
		case g.Role == ir.Constant:
			if free, known := cpu.AvailableMemory(); known && g.Bytes() > free {
				return nil, badinput.Errorf("%s: %v is %v, and this machine has %s available; make it smaller", p.source, g, g.Type, show.Bytes(free))
			}
			state[key] = ir.NewTensor(g.Type)
		case g.Role == ir.Param:
			missing = append(missing, g.Name)
		}
	}
	if len(missing) > 0 {
		return nil, badinput.Errorf("%s has no first value for %s; give the weights with --weights FILE", p.source, someOf(missing))
	}
	return state, nil
}

// someOf quotes the first few names.
func someOf(names []string) string {
	const most = 5
	var quoted []string
	for _, name := range names[:min(len(names), most)] {
		quoted = append(quoted, fmt.Sprintf("%q", name))
	}
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(quoted, ", "), len(names)-most)
	}
	return strings.Join(quoted, ", ")
}
