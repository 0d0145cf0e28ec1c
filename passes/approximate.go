package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// markApproximate lets a GPU use its own quick instructions for the functions whose results are only ever rounded to 16 bits
// or fewer, as an activation's are. A softmax of 16-bit logits may also sum its exponentials, for those err far less than
// the logits do. The mark is set before fusion, so a value has the same bits wherever it is computed again.
//
//	cast(mul(x, logistic(x))) : bf16  →  cast(mul(x, logistic(x) approximate)) : bf16
func markApproximate(c *compilation) {
	if !c.Target.IsGPU() || c.Strategy.Reproducible.On { // a pipeline's cuts would decide which results are only rounded
		return
	}
	for _, f := range c.Funcs {
		users, transients, rounded := f.Users(), f.Transients(), map[*ir.Value]bool{}
		for _, v := range slices.Backward(f.Values) {
			strays := slices.DeleteFunc(slices.Clone(users[v]), func(user *ir.Value) bool { // what is stretched is too rare to matter
				return narrows(user) && user.DType.IsFloat() || rounded[user] && user.Size() == v.Size() && passesErrorOn(user)
			})
			rounded[v] = v.DType == ir.F32 && len(strays) == 0
			isSummed := !slices.ContainsFunc(strays, func(user *ir.Value) bool { return user.Op != ir.OpReduceSum })
			if v.Op.HasApproximation() && transients[v] == nil {
				v.Approximate = rounded[v] || isSummed && weighsNarrowLogits(v)
			}
		}
	}
}

// passesErrorOn reports whether a small error in v's operands stays a small one. It does not in a comparison, a floor or a sine.
func passesErrorOn(v *ir.Value) bool {
	return v.Op.Class() == ir.View || v.Op.IsCheap() && v.DType == ir.F32 || v.Op.HasApproximation() && v.Op != ir.OpExp
}

// weighsNarrowLogits reports whether v is exp(x - shift), for a shift of each row, and an x that was widened, and perhaps masked.
func weighsNarrowLogits(v *ir.Value) bool {
	if v.Op != ir.OpExp || v.Args[0].Op != ir.OpSub || v.Args[0].Args[1].Shape.Repeats(v.Shape) <= 1 {
		return false
	}
	x := beneathViews(v.Args[0].Args[0])
	if x.Op == ir.OpSelect && x.Args[2].Size() == 1 {
		x = beneathViews(x.Args[1])
	}
	return isWidening(x)
}
