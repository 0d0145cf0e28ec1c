package spmd

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

// lookUp is this rank's term of a gather from a table whose rows are split: the rows that it holds, and zeros for the others.
func (l *lowering) lookUp(rows, indices *ir.Value) *ir.Value {
	n := l.Like(indices, float64(rows.Dim(0)))
	own := l.Sub(indices, l.Mul(l.Cast(l.position(), indices.DType), n))
	holds := l.Op(ir.OpAnd, l.Op(ir.OpLe, l.Like(own, 0), own), l.Op(ir.OpLt, own, n))
	column := append(ir.Shape{}, indices.Shape...)
	for range rows.Rank() - 1 {
		column = append(column, 1)
	}
	return l.Where(l.Reshape(holds, column...), l.Gather(rows, own))
}

// crossEntropy is the whole loss of logits whose classes are split. One all-gather brings three numbers for each row from each rank:
//
//	m = max x;  s = Σ exp(x - m);  p = x[label], or 0;  loss = log Σ s·exp(m - max m) - (Σ p - max m)
func (l *lowering) crossEntropy(logits, labels *ir.Value, shape ir.Shape, classes layout) *ir.Value {
	column := logits.Shape.With(logits.Rank()-1, 1)
	hits := l.Op(ir.OpEq, l.positions(shape, classes), l.Reshape(l.Cast(labels, ir.I32), column...))
	if classes.isPadded(l.ranks()) {
		real := l.real(shape, classes)
		hits, logits = l.Op(ir.OpAnd, hits, real), l.Select(real, logits, l.Like(logits, math.Inf(-1)))
	}
	shift := l.Op(ir.OpDetach, l.Op(ir.OpMax, l.Reduce(ir.OpReduceMax, logits, -1), l.Like(logits, -math.MaxFloat32)))
	all := l.gatherBlocks(l.Concat(-1, shift, l.Sum(l.Op(ir.OpExp, l.Sub(logits, shift)), -1), l.Sum(l.Where(hits, logits), -1)))

	shifts, totals, picked := l.Op(ir.OpDetach, l.Narrow(all, -1, 0, 1)), l.Narrow(all, -1, 1, 1), l.Narrow(all, -1, 2, 1)
	greatest := l.Reduce(ir.OpReduceMax, shifts, 0)
	factors := l.Op(ir.OpKeep, l.Op(ir.OpExp, l.Sub(shifts, greatest))) // all that backward needs of the gather
	counted := l.Reshape(l.Counted(labels), greatest.Shape...)
	total := l.Select(counted, l.Sum(l.Mul(totals, factors), 0), l.Like(logits, 1))
	loss := l.Sub(l.Op(ir.OpLog, total), l.Sub(l.Sum(picked, 0), greatest)) // large logits cancel first
	return l.Reshape(l.Where(counted, loss), labels.Shape...)
}
