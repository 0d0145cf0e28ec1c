package driver

import (
	"io"
	"slices"
	"sync"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/overlap"
	"github.com/dscc-dev/dscc/internal/peft"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/internal/store/weightfile"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// Weights is a model's parameters and buffers, by name.
type Weights map[string]*ir.Tensor

// Save writes w as a safetensors file, whole or not at all.
func (w Weights) Save(path string) error {
	return atomicfile.Write(path, func(file io.Writer) error { return safetensors.Write(file, w) })
}

// GradientLimit is the config's dscc.reproducible_limit if the job is reproducible, and otherwise 0.
func (p *Program) GradientLimit() float64 { return p.config.Reproducible.Limit }

// LoadWeights is [Program.SetWeights] for a safetensors file, the index or the folder of a sharded one, a checkpoint,
// or a folder of checkpoints, of which it takes the newest sound one.
//
// It reads the values only when they are needed, so the file may be replaced or deleted afterwards but must keep its values.
func (p *Program) LoadWeights(path string) error {
	file, err := weightfile.Open(path, p.job.warn)
	if err != nil {
		return err
	}
	replacesBase := p.origin.adapter != nil && !peft.Describes(file)
	if err := p.setWeights(file); err != nil {
		return err
	} else if replacesBase {
		p.rebase(path)
	}
	return nil
}

// MakeRoomFor widens the frozen parameters that would round the values which the newest checkpoint in a folder has for them.
// It leaves to resuming whatever is wrong with that checkpoint.
func (p *Program) MakeRoomFor(checkpoints string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	paths, _ := checkpoint.List(checkpoints)
	if len(paths) == 0 || !slices.ContainsFunc(p.WeightGlobals(), func(g *ir.Global) bool { return g.Exact }) {
		return nil
	}
	if file, err := weightfile.Open(paths[0], nil); err == nil {
		var own overlap.Files
		own.Read("", ModelFiles(p.origin.path)...)
		if _, bases := weights.Describe(file.Frozen); slices.ContainsFunc(bases, func(base string) bool { return !own.Has(base) }) {
			_ = weightfile.Complete(file, p.WeightGlobals(), p.originalWeights(), nil, func(string) {}) // it reads them all, so the model's own are spared it
		}
		return p.widenFor(file.Tensors)
	}
	return nil
}

// WeightFiles lists the files that [Program.LoadWeights] may read for a path.
func WeightFiles(path string) []string { return weightfile.Files(path) }

// SetWeights gives p a copy of w. Floats of any width are converted. It refuses weights that lack a tensor of the
// model's or have one more, unless that cannot change a result or [Job.AllowMismatch] names it.
func (p *Program) SetWeights(w Weights) error {
	return p.setWeights(&weights.File{Path: "the weights", Tensors: w.copies()})
}

func (p *Program) setWeights(file *weights.File) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	expected, err := p.expectedIn(file)
	if err != nil {
		return err
	}
	dict := weights.StateDict{Parts: p.final.Parts(), Weights: expected, Constants: sync.OnceValue(p.origin.constantHashes), Updates: p.UpdatesBuffer}
	if err := weightfile.Complete(file, dict.Weights, p.originalWeights(), p.job.AllowMismatch, p.job.warn); err != nil {
		return err
	}
	sources, err := dict.Match(file, p.job.AllowMismatch, p.job.warn)
	if err != nil {
		return err
	}
	if len(sources) < len(p.WeightGlobals()) { // the rest keep their values, which must be at hand
		if err := p.recallWeights(); err != nil {
			return err
		}
	}
	if err := p.widenFor(sources); err != nil {
		return err
	}
	p.install(sources)
	p.metadata = layoutIn(file.Metadata)
	return nil
}

// copies is sources that share nothing with w, but for incomplete tensors, which are never read.
func (w Weights) copies() map[string]ir.Source {
	sources := w.sources()
	for name, t := range w {
		if t != nil && len(t.Data) == t.Bytes() {
			sources[name], _ = weights.Copy(t) // reading a tensor cannot fail
		}
	}
	return sources
}

func (w Weights) sources() map[string]ir.Source {
	sources := make(map[string]ir.Source, len(w))
	for name, t := range w {
		if sources[name] = nil; t != nil {
			sources[name] = t
		}
	}
	return sources
}

// originalWeights is those that the model came with, which a checkpoint may name whatever has replaced them since. The caller holds mu.
func (p *Program) originalWeights() map[string]ir.Source {
	if p.original == nil {
		p.original = map[string]ir.Source{}
		for _, g := range p.WeightGlobals() {
			p.original[g.Name] = p.firstValue(g)
		}
	}
	return p.original
}

// install makes some sources p's own. The caller holds mu.
func (p *Program) install(sources map[string]ir.Source) {
	p.originalWeights()
	for _, g := range p.WeightGlobals() {
		switch s := sources[g.Name]; {
		case s == nil:
		case s == ir.Source(g.Literal()): // a checkpoint named the model's own
		default:
			if t, inMemory := s.(*ir.Tensor); inMemory {
				s = weights.Mapped(t, weights.Origin{}, nil)
			}
			g.Init = s
		}
	}
	p.weights = heldWeights{version: p.weights.version + 1}
}

// firstValue is the source of a global that has one. A bare tensor is one that the model came with, so it lasts if the model is a file.
func (p *Program) firstValue(g *ir.Global) ir.Source {
	if t := g.Literal(); t != nil {
		return weights.Mapped(t, weights.Origin{Lasting: p.origin.path != ""}, nil)
	}
	return g.Init
}

// WeightGlobals lists the parameters and buffers.
func (p *Program) WeightGlobals() []*ir.Global {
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

// CheckWeights returns the error that opening an engine would give for want of weights.
func (p *Program) CheckWeights() error {
	_, err := p.initialState()
	return err
}

// initialState is what a new engine loads.
func (p *Program) initialState() (none runtime.Sources, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.recallWeights(); err != nil {
		return none, err
	}
	if err := checkBase(p.origin.adapter, p.weight, p.job.AllowMismatch); err != nil {
		return none, err
	}
	p.noteUntrained()
	state := map[runtime.Key]ir.Source{}
	var missing []string
	for _, g := range p.globals() {
		switch key := (runtime.Key{Role: g.Role, Name: g.Name}); {
		case g.Init != nil && g.Role != ir.Input && g.Role != ir.Output:
			state[key] = p.firstValue(g)
		case g.Role == ir.Constant:
			if free, known := cpu.AvailableMemory(); known && g.Bytes() > free {
				return none, badinput.Errorf("%s: %v is %v, and this machine has %s available; make it smaller", p.source, g, g.Type, show.Bytes(free))
			}
			state[key] = weights.Join(g.Type, nil)
		case g.Role == ir.Param:
			missing = append(missing, g.Name)
		}
	}
	if len(missing) > 0 {
		return none, badinput.Errorf("%s has no first value for %s; give the weights with %v FILE", p.source, show.Names(missing), option.Weights)
	}
	return runtime.Sources{Values: state, Model: p.originalWeights()}, nil
}
