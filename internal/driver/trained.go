package driver

import (
	"context"
	"slices"
	"sync"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/store/weightfile"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// This file makes the weights that a run ends with the program's own.

// heldWeights says where a program's weights are. By default they are the first values of its globals.
type heldWeights struct {
	version int                                  // counts the times that they were replaced
	recall  func() (map[string]ir.Source, error) // if not nil, training has left them elsewhere, or nowhere
}

// recallWeights fetches the weights that training left elsewhere. The caller holds mu.
func (p *Program) recallWeights() error {
	if p.weights.recall == nil {
		return nil
	}
	w, err := p.weights.recall()
	if err == nil {
		p.installTrained(w)
	}
	return err
}

// installTrained is install, except that a frozen parameter whose values are unchanged keeps its origin, so that
// later checkpoints can still name it. It no longer depends on that file. The caller holds mu.
func (p *Program) installTrained(sources map[string]ir.Source) {
	for _, g := range p.WeightGlobals() {
		if s := sources[g.Name]; g.Frozen && s != nil && g.Init != nil {
			if same, _ := weights.Equal(weights.As(p.firstValue(g), ir.F32), weights.As(s, ir.F32)); same { // one that cannot be read is replaced
				sources[g.Name] = weights.Backed(p.firstValue(g), s)
			}
		}
	}
	p.install(sources)
}

func lostWeights(format string, args ...any) func() (map[string]ir.Source, error) {
	return func() (map[string]ir.Source, error) { return nil, badinput.Errorf(format, args...) }
}

// AdoptWeights takes the weights that training ended with. If trained is nil, they are read back from the file or
// checkpoint at stored when they are next needed.
func (p *Program) AdoptWeights(trained Weights, stored string, metadata map[string]string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.metadata = layoutIn(metadata)
	switch stamp := weightfile.Stamp(stored); {
	case trained != nil:
		p.installTrained(trained.copies())
	case stored != "" && launch.Rank() != 0 && stamp == "": // only rank 0 need reach the file, and its values count
	case stamp == "":
		p.weights.recall = lostWeights("%s was trained with DiscardWeights, and its weights were stored nowhere; train without that, or with Save", p.source)
	default:
		p.weights.recall = func() (map[string]ir.Source, error) {
			if weightfile.Stamp(stored) != stamp {
				return nil, badinput.Errorf("%s was trained with DiscardWeights, and %s is no longer as training left it; call LoadWeights", p.source, stored)
			}
			file, err := weightfile.Open(stored, p.job.warn)
			if err != nil {
				return nil, err
			}
			if _, err := p.expectedIn(file); err != nil {
				return nil, err
			}
			weights.Restack(file.Tensors, p.WeightGlobals())
			return file.Tensors, weightfile.Complete(file, p.WeightGlobals(), p.originalWeights(), nil, p.job.warn)
		}
	}
}

// capture collects the weights of this process's engines as their ranks return. It cannot communicate, since
// the other ranks may return much later, or be waiting to hear that this one has left.
type capture struct {
	program *Program
	version int

	mu      sync.Mutex
	weights Weights // nil until an engine has changed them
	partial bool
}

func (p *Program) newCapture() *capture {
	p.mu.Lock()
	defer p.mu.Unlock()
	return &capture{program: p, version: p.weights.version}
}

func (c *capture) add(ctx context.Context, engine *runtime.Engine) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case !engine.Changed() || c.partial:
		return
	case !c.program.holdsAllWeights():
		c.partial = true
		return
	case c.weights == nil:
		c.weights = Weights{}
	}
	c.partial = engine.CopyWeights(ctx, c.weights) != nil
}

func (c *capture) adopt() {
	p := c.program
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.weights.version != c.version: // the run has set them itself
	case c.partial:
		p.weights.recall = lostWeights("Run has trained %s, and this process's engines did not hold all its weights at the end; "+
			"pass Engine.Weights to SetWeights, or set KeepInitialWeights", p.source)
	case c.weights != nil:
		p.installTrained(c.weights.sources())
	}
}

// holdsAllWeights reports whether this process's ranks can put the weights together without communicating.
func (p *Program) holdsAllWeights() bool {
	some := func(is func(program.Tensor) bool) bool {
		return slices.ContainsFunc(p.layout.Parts(), func(part *program.Program) bool {
			return slices.ContainsFunc(part.Tensors, func(t program.Tensor) bool { return t.Role == ir.Param && is(t) })
		})
	}
	spread := len(p.layout.Parts()) > 1 || some(func(t program.Tensor) bool { return t.Sharded() })
	return !some(func(t program.Tensor) bool { return t.Diverges }) && (!spread || !launch.Several())
}
