package passes

import "github.com/dscc-dev/dscc/ir"

// castForWire prepares each gradient for its reduction: it divides it, if the config says so, and
// converts it to the type that it travels in. The sum is converted back.
//
//	all_reduce(g)  →  widen(all_reduce(round(mul(g, 1/f))))
func castForWire(c *compilation) {
	reduces := func(v *ir.Value) bool { return v != nil && v.Op != ir.OpAllGather && c.carried(v) != nil }
	for _, f := range c.Funcs {
		f.Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			switch {
			case reduces(v):
				v.Args[0] = scaleInFloat32(b, v.Args[0], 1/c.predivisor(), c.Config.Reduction.Wire)
			case reduces(startOf(v)):
				return b.Cast(b.Emit(*v), c.Config.GradType)
			}
			return nil
		})
	}
}

// predivisor is what a gradient has been divided by once it is reduced.
func (c *compilation) predivisor() float64 {
	if c.Config.Ranks == 1 {
		return 1
	}
	return c.Config.Reduction.Predivide
}

// scaleInFloat32 is x times a constant, rounded once.
func scaleInFloat32(b *ir.Builder, x *ir.Value, factor float64, dtype ir.DType) *ir.Value {
	if factor != 1 {
		x = b.Scale(b.Cast(x, ir.F32), factor)
	}
	return b.Cast(x, dtype)
}
