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

// sparingFrozen is x, which is what this rank holds of a parameter or its like, with zeros for the frozen members.
func (c *compilation) sparingFrozen(b *ir.Builder, p *ir.Global, x *ir.Value) *ir.Value {
	if len(p.FrozenMembers) == 0 {
		return x
	}
	block := c.blockOf(p)
	member := b.Iota(ir.TypeOf(ir.I64, x.Dim(0)), 0)
	if isFlatShard(p) {
		position := b.Add(b.Scale(c.indexIn(b, p.Group), float64(p.Size())), member)
		member = b.Div(position, b.Like(position, float64(block[1:].Size())))
	}
	if p.Split != nil {
		member = b.Add(b.Scale(c.indexIn(b, p.Split[0]), float64(block[0])), member)
	}
	column := ir.Shape(slices.Repeat([]int{1}, x.Rank())).With(0, x.Dim(0))
	return b.Where(b.Reshape(b.Gather(trainedMembers(b, p), member), column...), x)
}
