package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/glob"
	"github.com/dscc-dev/dscc/ir"
)

// Globs name the members of a stack, as files of weights do. A stack of which only some members are frozen
// stays one trained parameter: those get a gradient of zero, and the optimizer does not move them.

// membersNamed lists the members of a stack that a glob names. It is nil if the glob means the parameter as a whole.
func membersNamed(p *ir.Global, pattern string) (members []int) {
	if p.Members == nil {
		return nil
	}
	named := glob.Compile(pattern)
	for i, name := range p.Members {
		if named(name) {
			members = append(members, i)
		}
	}
	if len(members) == len(p.Members) {
		return nil
	}
	return members
}

// setFrozen freezes or thaws what a glob names of a parameter that it matches.
func setFrozen(p *ir.Global, pattern string, frozen bool) {
	named := membersNamed(p, pattern)
	if named == nil {
		p.Frozen, p.FrozenMembers = frozen, nil
		return
	}
	members := slices.DeleteFunc(ir.AxisRange(0, len(p.Members)), func(i int) bool {
		if slices.Contains(named, i) {
			return !frozen
		}
		return !p.Frozen && !slices.Contains(p.FrozenMembers, i)
	})
	if p.Frozen, p.FrozenMembers = len(members) == len(p.Members), members; p.Frozen {
		p.FrozenMembers = nil
	}
}

// trainedMembers says of each member of a stack whether it is trained.
func trainedMembers(b *ir.Builder, p *ir.Global) *ir.Value {
	trained := slices.Repeat([]int{1}, len(p.Members))
	for _, i := range p.FrozenMembers {
		trained[i] = 0
	}
	return b.Const(ir.TensorOf(ir.TypeOf(ir.Bool, len(trained)), trained...))
}

// sparingFrozen is x, which has the whole shape of a parameter, with zeros for its frozen members.
func sparingFrozen(b *ir.Builder, p *ir.Global, x *ir.Value) *ir.Value {
	if len(p.FrozenMembers) == 0 {
		return x
	}
	column := ir.Shape(slices.Repeat([]int{1}, x.Rank())).With(0, len(p.Members))
	return b.Where(b.Reshape(trainedMembers(b, p), column...), x)
}

// sparingFrozen is the same for what this rank holds of a weight.
func (u *updater) sparingFrozen(w weight, x *ir.Value) *ir.Value {
	if len(w.FrozenMembers) == 0 || !w.Sharded() {
		return sparingFrozen(u.Builder, w.Global, x)
	}
	// Every rank runs the same code, so it learns which shard it holds from its share of a sum.
	ranks := u.c.mesh.Size(w.Group)
	share := u.ReduceScatter(statisticOver(w.Group), u.Cast(u.Iota(ir.TypeOf(ir.I32, ranks), 0), ir.F32), 1)
	first := u.Scale(u.Cast(u.Op(ir.OpRound, u.Scale(share, 1/float64(ranks))), ir.I64), float64(w.Size()))
	position := u.Add(first, u.Iota(ir.TypeOf(ir.I64, w.Size()), 0))
	member := u.Div(position, u.Like(position, float64(w.Whole[1:].Size())))
	return u.Where(u.Gather(trainedMembers(u.Builder, w.Global), member), x)
}
