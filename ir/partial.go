package ir

import "slices"

// KeepsPartial reports whether v is a partial sum over some ranks, given which of its operands are. That needs one to be,
// and v to be linear in those that are: f(a) + f(b) = f(a + b). A cast counts as linear, although it rounds.
func (v *Value) KeepsPartial(isPartial func(*Value) bool) bool {
	operands := v.Operands()
	only := func(terms ...*Value) bool { // each is partial or zero, and no other operand is partial
		n := 0
		for _, x := range terms {
			if fill, constant := x.Splat(); isPartial(x) {
				n++
			} else if !constant || fill != 0 {
				return false
			}
		}
		return n > 0 && n == len(slices.DeleteFunc(slices.Clone(operands), func(x *Value) bool { return !isPartial(x) }))
	}
	switch v.Op {
	case OpAdd, OpSub, OpConcat, OpIfTraining:
		return only(operands...)
	case OpSelect:
		return only(operands[1:]...)
	case OpMul, OpMatMul, OpConv:
		return only(operands[0]) || only(operands[1])
	case OpDiv, OpCast:
		return v.DType.IsFloat() && operands[0].DType.IsFloat() && only(operands[0])
	case OpNeg, OpCopy, OpKeep, OpDetach, OpReduceSum, OpPermute, OpUnpermute, OpResult:
		return only(operands[0])
	}
	return v.Op.Class() == View && only(operands[0])
}

// verifyPartials follows each value that is marked as a partial sum to the collective that completes it.
// Nothing on the way may take it for the whole sum.
func verifyPartials(f *Func) {
	if !slices.ContainsFunc(f.Values, func(v *Value) bool { return v.Sharding != nil && v.Sharding.Partial != "" }) {
		return
	}
	over := map[*Value][]string{}
	for at, v := range f.Values {
		if v.DType == Void && v.Op != OpStore {
			continue
		}
		for _, x := range v.Operands() {
			for _, group := range over[x] {
				switch start := v.Collective(); {
				case slices.Contains(over[v], group):
				case start != nil && start.Group == group && (start.Op == OpAllReduce || start.Op == OpReduceScatter):
				case v.Op == OpStore && v.Global.Partial != "":
				case (start == nil || start.Group != group && start.Op != OpAllMax) && v.KeepsPartial(func(x *Value) bool { return slices.Contains(over[x], group) }):
					over[v] = append(over[v], group)
				default:
					Fail("%s: %v takes a partial sum over group %q for the whole; reduce it first", describe(f, at), v.Op, group)
				}
			}
		}
		if v.Sharding != nil && v.Sharding.Partial != "" && !slices.Contains(over[v], v.Sharding.Partial) {
			over[v] = append(over[v], v.Sharding.Partial)
		}
	}
}
