package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// addEvaluation adds @evaluate: the model without dropout and with running statistics, which stores the outputs
// and the loss and changes no state. From then on @model is for training alone, and stores only the outputs that the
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
	dropStores(evaluate, func(g *ir.Global) bool {
		return g.Role == ir.Buffer || g.Kind == ir.Tally || g == c.Global(ir.Control, objective)
	})
	c.Funcs = append(c.Funcs, evaluate)

	dropStores(model, func(g *ir.Global) bool {
		kept := slices.Contains(c.Outputs, g.Name) || c.Loss == OutputGradient && c.Global(ir.Cotangent, g.Name) != nil
		return g.Role == ir.Output && !kept || g == c.Global(ir.Control, program.Count)
	})
}
