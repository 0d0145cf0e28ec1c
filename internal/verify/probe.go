package verify

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// Probes finds the first module whose result differs. The IR does not say which value a module returned, so each
// one that leaves the module, and has the shape of a recorded result, becomes an output.
type Probes struct {
	Outputs []string // for the job to keep

	record  *Record
	leaving map[string][]*ir.Global // by module
}

// AddProbes adds those outputs to a model.
func (r *Record) AddProbes(m *ir.Module) *Probes {
	p, shapes := &Probes{record: r, leaving: map[string][]*ir.Global{}}, map[string][]ir.Shape{}
	for _, e := range r.ofKind(kindOutput) {
		shapes[e.Name] = append(shapes[e.Name], e.Shape)
	}
	b := &ir.Builder{Module: m, Func: m.Func(ir.Model)}
	users := b.Func.Users()
	for i, v := range slices.Clone(b.Func.Values) {
		if !v.DType.IsFloat() || v.Op.Class() == ir.Leaf {
			continue
		}
		var output *ir.Global
		for module := v.Scope; module != ""; module = module[:max(strings.LastIndexByte(module, '.'), 0)] {
			outside := func(user *ir.Value) bool { return !strings.HasPrefix(user.Scope+".", module+".") }
			if !slices.ContainsFunc(shapes[module], v.Shape.Equal) || !slices.ContainsFunc(users[v], outside) {
				continue
			}
			if output == nil {
				output = m.Declare(ir.Output, fmt.Sprintf("dscc.probe.%d", i), v.Type)
				b.Store(output, b.Op(ir.OpDetach, v)) // or a scalar might be taken for the loss
				p.Outputs = append(p.Outputs, output.Name)
			}
			p.leaving[module] = append(p.leaving[module], output)
		}
	}
	return p
}

// FirstDifference runs the batch forward, and describes the first module to return something else than in PyTorch.
func (p *Probes) FirstDifference(ctx context.Context, engine *runtime.Engine, batch runtime.Batch) (string, error) {
	if _, err := engine.Forward(ctx, batch); err != nil {
		return "", err
	}
	sketches := map[string]sketch{}
	for _, name := range p.Outputs {
		t, err := engine.Output(name)
		if err != nil {
			return "", err
		}
		sketches[name] = sketchOf(t)
	}
	results := p.record.ofKind(kindOutput)
	for _, e := range results {
		// A result that the loss does not need has no probe. So a module differs only if a probe is left over too.
		var stray *ir.Global
		found := false
		for _, g := range p.leaving[e.Name] {
			explains := func(other entry) bool {
				return other.Name == e.Name && other.agrees(sketches[g.Name], lossTolerance, 0)
			}
			if found = found || explains(e); stray == nil && g.Shape.Equal(e.Shape) && !slices.ContainsFunc(results, explains) {
				stray = g
			}
		}
		if !found && stray != nil {
			return fmt.Sprintf("the first module whose result differs is %q, by %s", e.Name, e.distance(sketches[stray.Name])), nil
		}
	}
	return "every module inside the top one returns what it does in PyTorch", nil
}
