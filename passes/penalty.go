package passes

import "github.com/dscc-dev/dscc/ir"

// penalize adds the model's [ir.Penalty], if it has one, to each of the count terms that a micro-batch's loss is the sum of.
func (l lossBuilder) penalize(sum, count *ir.Value) *ir.Value {
	g := l.c.Global(ir.Control, ir.Penalty)
	if g == nil || !writtenBy(l.Func)[g] {
		return sum
	} else if !g.Type.Equal(sum.Type) {
		refuse("%v is %v; it must be %v", g, g.Type, sum.Type)
	}
	penalty := l.c.takeStore(l.Func, g)
	if l.c.Loss == NoLoss {
		return sum
	}
	return l.Add(sum, l.Mul(penalty, count))
}
