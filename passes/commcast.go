package passes

import "github.com/dscc-dev/dscc/ir"

// castForCommunication prepares each gradient for its reductions: it divides it, if the strategy says so, and
// converts it to the type that it travels in. The sum is converted back. The gradient of an FP8 weight
// travels as E4M3, under a scale that the ranks first agree on.
//
//	all_reduce(g)  →  widen(all_reduce(round(mul(g, 1/f))))
func castForCommunication(c *compilation) {
	if c.Strategy.Reproducible.On { // integers travel as they are
		return
	}
	reduces := func(v *ir.Value) bool { return v != nil && v.Purpose == ir.ForGradients }
	for _, f := range c.Funcs {
		sums := map[*ir.Value]bool{}         // a gradient may go on to another reduction
		factors := map[*ir.Value]*ir.Value{} // of the 8-bit reductions' results
		f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			switch {
			case reduces(v) && sums[v.Args[0]]:
				v.Args[0] = b.Cast(v.Args[0], c.Strategy.Reduction.Wire)
			case reduces(v) && c.paramOf(v).FP8:
				s := quantizeShared(b, v.Args[0], ir.E4M3, v.Params[0], v.Group)
				v.Args[0], factors[v] = s.data, b.Scale(s.factor, float64(ir.Headroom(c.mesh.Size(v.Group)))/c.predivisor())
			case reduces(v):
				v.Args[0] = scaleInFloat32(b, v.Args[0], 1/c.predivisor(), c.Strategy.Reduction.Wire)
			case reduces(v.Collective()):
				sum := b.Emit(*v)
				if factor := factors[v.Collective()]; factor != nil {
					sum = scaledValue{sum, factor}.value(b)
				}
				sum = b.Cast(sum, c.Strategy.GradType)
				sums[sum] = true
				return sum
			}
			return nil
		})
	}
}

// predivisor is what a gradient has been divided by once it is reduced. One factor undoes that for all of them, so there
// is none if some may need no reduction: with one replica, or with each expert on only one.
func (c *compilation) predivisor() float64 {
	if c.mesh.Size(c.dataParallelGroup()) == c.mesh.Extent(ir.ExpertAxis) {
		return 1
	}
	return c.Strategy.Reduction.Predivide
}

// meanOfReduced is the factor that turns a reduced gradient into the mean over the replicas.
func (c *compilation) meanOfReduced() float64 {
	if c.Strategy.Reproducible.On {
		return c.meanOfIntegers()
	}
	return c.predivisor() / float64(c.mesh.Size(c.dataParallelGroup()))
}

// scaleInFloat32 is x times a constant, rounded once.
func scaleInFloat32(b *ir.Builder, x *ir.Value, factor float64, dtype ir.DType) *ir.Value {
	if factor != 1 {
		x = b.Scale(b.Cast(x, ir.F32), factor)
	}
	return b.Cast(x, dtype)
}
