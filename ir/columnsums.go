package ir

import "slices"

// A GPU's kernel may also yield the partial sums of the columns of a matrix that it passes over anyway, as a bias's gradient needs.
//
//	reduce_sum(reshape(x) : f32[runs, run, …], axes=[1])

// OperandRun is how many rows of a matmul's operand each such sum covers.
const OperandRun = 64

// reducesRuns reports whether v reduces each column over runs of rows.
func (v *Value) reducesRuns(columns int) bool {
	return v.Op.Class() == Reduction && slices.Equal(v.Axes, []int{1}) && v.Shape[2:].Size() == columns
}

// SumsColumns reports whether v, in a rows kernel, reduces the columns of a value that has the kernel's own rows.
func (f *Func) SumsColumns(v *Value) bool {
	return f.Nest == NestRows && v.reducesRuns(f.Domain[1]) && v.Args[0].Size() == f.Domain.Size() && v.Size() != f.Domain[0]
}

// SummedOperand says which operand of a product v reduces along k, or -1. same compares a value beneath v with one beneath the product.
func (v *Value) SummedOperand(product *Value, same func(summed, operand *Value) bool) int {
	for side := range 2 {
		terms := product.TermsOf(side)
		if terms != nil && v.reducesRuns(product.Dim(side-2)) && v.Args[0].Dim(1) == OperandRun && v.Size() != product.Size() && same(v.Args[0].InOrder(), terms) {
			return side
		}
	}
	return -1
}

// TermsOf finds the value whose elements, in order, are a row of a 16-bit operand for each term of each item of a plain product.
// Zeros may follow them, as after split-k. It returns nil if there is none, or if the terms do not come in whole runs.
func (v *Value) TermsOf(side int) *Value {
	if v.Op != OpMatMul || len(v.Args) > 2 || v.Triangle != Whole || v.Transient || v.IsThin() || v.Args[0].Dim(-1)%OperandRun != 0 {
		return nil
	}
	x := v.Args[side]
	if x.DType.Size() != 2 || side == 0 && !x.SwapsLastAxes() {
		return nil
	} else if side == 0 {
		x = x.Args[0]
	}
	if x = x.InOrder(); x.Op == OpPad && x.Shape[1:].Equal(x.Args[0].Shape[1:]) && x.Start[0] == 0 && slices.Equal(x.Step, ones(x.Rank())) {
		return x.Args[0].InOrder()
	}
	return x
}

// InOrder is the value that has the elements of v in the same order, beneath any reshapes and any widening of 16 bits.
func (v *Value) InOrder() *Value {
	for v.Op == OpReshape || v.Op == OpCast && v.DType == F32 && v.Args[0].DType.Size() == 2 {
		v = v.Args[0]
	}
	return v
}

// OperandSum finds the result of a matmul kernel that reduces an operand, and that operand's side. It returns nil if there is none.
func (f *Func) OperandSum() (sum *Value, side int) {
	product := f.FirstMatMul()
	for i := 0; f.Nest == NestMatMul && product != nil && i < len(f.Results); i++ {
		if side := f.Results[i].SummedOperand(product, func(x, y *Value) bool { return x == y }); side >= 0 {
			return f.Results[i], side
		}
	}
	return nil, 0
}
