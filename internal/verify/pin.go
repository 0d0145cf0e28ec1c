package verify

import "github.com/dscc-dev/dscc/ir"

// PinDraws makes each random number of a model the function of its position that the record was made with.
func PinDraws(m *ir.Module) {
	m.Func(ir.Model).Rewrite(m, func(b *ir.Builder, v *ir.Value) *ir.Value {
		switch v.Op {
		case ir.OpUniform:
			return pinned(b, v.Shape)
		case ir.OpDropout: // PyTorch draws its mask as bernoulli(1 - rate)
			kept := b.Op(ir.OpLt, pinned(b, v.Shape), b.Scalar(ir.F32, 1-v.Rate))
			return b.Op(ir.OpIfTraining, b.Where(kept, b.Scale(v.Args[0], 1/(1-v.Rate))), v.Args[0])
		}
		return nil
	})
}

// pinned is ((i + 1)·stride mod period + ¼) / period for element i. The quarter keeps it clear of round probabilities.
func pinned(b *ir.Builder, shape ir.Shape) *ir.Value {
	i := b.Iota(ir.TypeOf(ir.I64, shape.Size()), 0)
	step := b.Cast(b.Op(ir.OpRem, b.Scale(b.Add(i, b.Like(i, 1)), stride), b.Like(i, period)), ir.F32)
	return b.Reshape(b.Div(b.Add(step, b.Like(step, 0.25)), b.Like(step, period)), shape...)
}
