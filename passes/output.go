package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// chooseOutput makes the first output the one that is the loss, or that the loss is attached to. Unless the job names
// it, a loss in the model is the output called "loss", or else the one scalar that has a gradient.
//
//	output logits; output total  →  output total; output logits
func chooseOutput(c *compilation) {
	outputs := c.modelOutputs()
	chosen := outputs[0]
	if c.Output != "" {
		if chosen = c.Global(ir.Output, c.Output); chosen == nil {
			refuse("the model has no output %q; it has %s", c.Output, show.Names(namesOf(outputs)))
		}
	} else if c.Loss == LossInGraph {
		chosen = c.findLoss(outputs)
	}
	from, to := slices.Index(c.Globals, chosen), slices.Index(c.Globals, outputs[0])
	c.Globals = slices.Insert(slices.Delete(c.Globals, from, from+1), to, chosen)
}

func (c *compilation) modelOutputs() []*ir.Global {
	outputs := c.WithRole(ir.Output)
	if len(outputs) == 0 {
		refuse("the model has no output; give it a loss, or a prediction to attach one to")
	}
	return outputs
}

func (c *compilation) findLoss(outputs []*ir.Global) *ir.Global {
	f := c.Func(ir.Model)
	active := f.Downstream((*ir.Value).LoadsParam, (*ir.Value).PassesGradient)
	scalars := slices.DeleteFunc(slices.Clone(outputs), func(g *ir.Global) bool { return g.Size() != 1 || !active[storedTo(f, g)] })
	switch named := c.Global(ir.Output, "loss"); {
	case slices.Contains(scalars, named):
		return named
	case len(scalars) == 0:
		return outputs[0]
	case len(scalars) == 1:
		return scalars[0]
	}
	// A first output may be followed by figures to watch, but not by a rival: a total, or the loss of another network.
	first := storedTo(f, scalars[0])
	trained := f.Upstream((*ir.Value).PassesGradient, first)
	for _, g := range scalars[1:] {
		other := storedTo(f, g)
		reached := f.Upstream((*ir.Value).PassesGradient, other)
		trainsMore := slices.ContainsFunc(f.Values, func(v *ir.Value) bool { return v.LoadsParam() && reached[v] && !trained[v] })
		if scalars[0] != outputs[0] || trainsMore || reached[first] && (other.Op == ir.OpAdd || other.Op == ir.OpSub) {
			refuse("each of the outputs %s could be the loss; choose one with %v, or return their sum", show.Names(namesOf(scalars)), option.LossOutput.Taking("NAME"))
		}
	}
	c.warn("the loss is the first output, %q, and not %s; %v chooses another", scalars[0].Name, show.Names(namesOf(scalars[1:])), option.LossOutput.Taking("NAME"))
	return scalars[0]
}

func namesOf(globals []*ir.Global) (names []string) {
	for _, g := range globals {
		names = append(names, g.Name)
	}
	return names
}
