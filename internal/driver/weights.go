package driver

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/weightfile"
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
func (p *Program) LoadWeights(path string) error {
	return readWeights(path, p.job.warn, p.setWeights)
}

// WeightFiles lists the files that [Program.LoadWeights] may read for a path.
func WeightFiles(path string) []string { return weightfile.Files(path) }

// readWeights calls use with the weights at path, which are valid until it returns.
func readWeights(path string, warn func(string), use func(*weightfile.Weights) error) error {
	return mapfile.Guard(func() (err error) {
		file, err := weightfile.Open(path)
		if err != nil {
			return err
		}
		defer func() { err = cmp.Or(file.Close(), err) }()
		for _, damage := range file.Damaged {
			warn(fmt.Sprintf("%v; falling back to an older checkpoint", damage))
		}
		if file.Path != path {
			warn("the weights are those of " + file.Path)
		}
		return use(file)
	})
}

// SetWeights gives p a copy of w. Floats of any width are converted. It refuses weights that lack a tensor of the
// model's or have one more, unless that cannot change a result or [Job.AllowMismatch] names it.
func (p *Program) SetWeights(w Weights) error {
	return p.setWeights(&weightfile.Weights{Path: "the weights", Tensors: w})
}

func (p *Program) setWeights(file *weightfile.Weights) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	w, err := p.stateDict().match(file, p.job.AllowMismatch, p.job.warn)
	if err != nil {
		return err
	}
	if len(w) < len(p.WeightGlobals()) { // the rest keep their values, which must be at hand
		if err := p.recallWeights(); err != nil {
			return err
		}
	}
	p.install(w.clone())
	p.metadata = layoutIn(file.Metadata)
	return nil
}

func (w Weights) clone() Weights {
	copies := make(Weights, len(w))
	for name, t := range w {
		copies[name] = &ir.Tensor{Type: ir.TypeOf(t.DType, slices.Clone(t.Shape)...), Data: bytes.Clone(t.Data)}
	}
	return copies
}

// install makes some tensors p's own, in the model's types. The caller holds mu.
func (p *Program) install(w Weights) {
	for _, g := range p.WeightGlobals() {
		if t := w[g.Name]; t != nil {
			g.Init = t.Convert(g.WholeType().DType)
		}
	}
	p.weights = heldWeights{version: p.weights.version + 1}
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
func (p *Program) initialState() (runtime.State, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.recallWeights(); err != nil {
		return nil, err
	}
	state := runtime.State{}
	var missing []string
	for _, g := range p.globals() {
		switch key := (runtime.Key{Role: g.Role, Name: g.Name}); {
		case g.Init != nil && g.Role != ir.Input && g.Role != ir.Output:
			state[key] = g.Literal()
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
