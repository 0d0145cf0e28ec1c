package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// addEvaluation adds @evaluate: the model without dropout and with running statistics, which stores the outputs
// and the loss and changes no state but caches. From then on @model is for training alone, and stores only the outputs that the
// job keeps.
//
//	store output y, dropout(x)  →  @evaluate: store output y, x
func addEvaluation(c *compilation) {
	model := c.Func(ir.Model)
	evaluate := model.Clone(evaluateFunc)
	evaluate.Phase = ir.Evaluate
	evaluate.Edit(c.Module, func(_ *ir.Builder, v *ir.Value) *ir.Value {
		if v.Op == ir.OpDropout {
			return v.Args[0]
		}
		if v.Op == ir.OpIfTraining {
			return v.Args[1]
		}
		if v.Op == ir.OpAttention {
			v.Rate, v.Stream = 0, 0
		}
		return nil
	})
	unwanted := c.unwantedLogits()
	dropStores(evaluate, func(g *ir.Global) bool {
		return g.Role == ir.Buffer || g.Kind == ir.Tally || g == c.Global(ir.Control, objective) || g == unwanted
	})
	c.Funcs = append(c.Funcs, evaluate)

	dropStores(model, func(g *ir.Global) bool {
		kept := slices.Contains(c.Outputs, g.Name) || c.Loss == OutputGradient && c.Global(ir.Cotangent, g.Name) != nil
		return g.Role == ir.Output && !kept || g.Role == ir.Cache || g == c.Global(ir.Control, program.Count) || g == c.Global(ir.Control, program.Graded)
	})
	c.Remove(func(g *ir.Global) bool { return g == unwanted })
}

// unwantedLogits is the output that only an attached cross-entropy needs, if that is large. It may be nil.
func (c *compilation) unwantedLogits() *ir.Global {
	outputs := c.WithRole(ir.Output)
	if !c.LossOnly || c.Loss != CausalLM && c.Loss != CrossEntropy || len(outputs) == 0 {
		return nil
	}
	if g := outputs[0]; g.Rank() > 0 && g.Shape[g.Rank()-1] >= manyClasses && !slices.Contains(c.Outputs, g.Name) {
		return g
	}
	return nil
}
