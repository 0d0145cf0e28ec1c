package ir

import "slices"

// Factors is an op's sharding rule. It names each axis of the operands and of the result, as (i,k),(k,j)->(i,j) does for a
// matmul. An op can run on a part of any one factor, given that part of each axis with that name. If the result has no such
// axis, it is then a partial sum.
type Factors struct {
	Operands [][]Factor
	Result   []Factor
}

// Factor names an axis. Those of a result are their own positions, and the factors that an op sums over come after them.
type Factor int

// Unsplit is the factor of an axis that the op needs whole.
const Unsplit Factor = -1

// Operands lists the tensors that v is computed from. The result of a collective comes from one operand of its start.
func (v *Value) Operands() []*Value {
	if start := v.Collective(); start != nil {
		return start.Args[v.Index : v.Index+1]
	}
	return v.Args
}

// Collective returns the start of the collective that v is a result of, or nil.
func (v *Value) Collective() *Value {
	if v.Op == OpResult && v.Args[0].Op == OpWait {
		return v.Args[0].Args[0]
	}
	return nil
}

// Factors returns v's sharding rule. A reshape has no factor to split here, since how its axes correspond depends on the split.
func (v *Value) Factors() Factors {
	f := Factors{Result: unsplit(v.Rank())}
	for _, x := range v.Operands() {
		f.Operands = append(f.Operands, unsplit(x.Rank()))
	}
	if rule := ops[v.Op].factors; rule != nil {
		rule(v, f)
	}
	return f
}

func unsplit(rank int) []Factor { return slices.Repeat([]Factor{Unsplit}, rank) }

// share gives the result's axes that pass a test to every operand, counting from the first.
func (f Factors) share(v *Value, splits func(axis int) bool) {
	for axis := range v.Rank() {
		for _, factors := range append([][]Factor{f.Result}, f.Operands...) {
			if splits(axis) && axis < len(factors) {
				factors[axis] = Factor(axis)
			}
		}
	}
}

// stretch gives an operand the factors of the shape that it is broadcast to.
func stretch(own []Factor, shape Shape, wide []Factor) {
	for axis, n := range shape {
		if own[axis] = wide[len(wide)-len(shape)+axis]; n == 1 {
			own[axis] = Unsplit
		}
	}
}

func alikeFactors(v *Value, f Factors) {
	for axis := range f.Result {
		f.Result[axis] = Factor(axis)
	}
	for i, x := range v.Operands() {
		stretch(f.Operands[i], x.Shape, f.Result)
	}
}

func leadingFactors(v *Value, f Factors) { f.share(v, func(int) bool { return true }) }

func rowFactors(v *Value, f Factors) { f.share(v, func(axis int) bool { return axis < v.Rank()-1 }) }

func transposeFactors(v *Value, f Factors) {
	for axis, from := range v.Axes {
		f.Operands[0][from], f.Result[axis] = Factor(axis), Factor(axis)
	}
}

func sliceFactors(v *Value, f Factors) {
	f.share(v, func(axis int) bool { return v.Step[axis] == 1 && v.Shape[axis] == v.Args[0].Shape[axis] })
}

func windowFactors(v *Value, f Factors) {
	f.share(v, func(axis int) bool { return axis < v.Axis })
	for axis := v.Axis + 2; axis < v.Rank(); axis++ {
		f.Operands[0][axis-1], f.Result[axis] = Factor(axis), Factor(axis)
	}
}

func concatFactors(v *Value, f Factors) { f.share(v, func(axis int) bool { return axis != v.Axis }) }

// gatherFactors is (r,j),(i)->(i,j): a rank that holds some rows gives zeros for the others.
func gatherFactors(v *Value, f Factors) {
	table, indices := f.Operands[0], f.Operands[1]
	for axis := range f.Result {
		f.Result[axis] = Factor(axis)
	}
	copy(indices, f.Result)
	copy(table[1:], f.Result[len(indices):])
	if v.DType.IsFloat() {
		table[0] = Factor(v.Rank())
	}
}

func scatterFactors(v *Value, f Factors) {
	for axis := 1; axis < v.Rank(); axis++ {
		f.Operands[0][axis], f.Operands[2][v.Args[1].Rank()+axis-1], f.Result[axis] = Factor(axis), Factor(axis), Factor(axis)
	}
}

func reductionFactors(v *Value, f Factors) {
	f.share(v, func(axis int) bool { return !slices.Contains(v.Axes, axis) })
	for i, axis := range v.Axes {
		if v.Op == OpReduceSum {
			f.Operands[0][axis] = Factor(v.Rank() + i)
		}
	}
}

func matMulFactors(v *Value, f Factors) {
	x, y, last := f.Operands[0], f.Operands[1], v.Rank()-1
	if v.Limited != Unlimited || v.Grouped == Depth {
		return
	}
	f.share(v, func(axis int) bool { return axis < last-1 })
	if v.Triangle == Whole {
		rows, columns, depth := Factor(last-1), Factor(last), Factor(last+1)
		copy(x[len(x)-2:], []Factor{rows, depth})
		copy(y[len(y)-2:], []Factor{depth, columns})
		copy(f.Result[last-1:], []Factor{rows, columns})
	}
}

// attentionFactors is (b,t,^),(b,^,^),(b,^,^)->(b,t,^). A causal one needs to be told where its queries lie.
func attentionFactors(v *Value, f Factors) {
	rowFactors(v, Factors{f.Operands[:3], f.Result})
	f.Operands[1][v.Rank()-2], f.Operands[2][v.Rank()-2] = Unsplit, Unsplit
	for i := 3; i < len(v.Args); i++ {
		stretch(f.Operands[i], v.Args[i].Shape, f.Result)
	}
}

func batchFactors(_ *Value, f Factors) { f.Operands[0][0], f.Result[0] = 0, 0 }

func convFactors(v *Value, f Factors) {
	image, weights, last := f.Operands[0], f.Operands[1], v.Rank()-1
	batchFactors(v, f)
	if v.Args[0].Dim(-1) == v.Args[1].Dim(1) { // one group
		weights[0], f.Result[last] = Factor(last), Factor(last)
		weights[1], image[last] = Factor(last+1), Factor(last+1)
	}
}

// permuteFactors lets a rank sort only its own rows. That gives another order, which is right as long as the same rank undoes it.
func permuteFactors(v *Value, f Factors) { leadingFactors(v, f) }

func groupEndsFactors(_ *Value, f Factors) { f.Operands[0][0] = 1 }

func collectiveFactors(v *Value, f Factors) {
	switch start := v.Collective(); {
	case start == nil:
	case start.Op == OpAllReduce:
		leadingFactors(v, f)
	case start.Op == OpAllToAll:
		f.share(v, func(axis int) bool { return axis > 0 })
	}
}
