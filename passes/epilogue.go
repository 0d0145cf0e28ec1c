package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// This is the part of fuse that decides how much follows a matmul in its own kernel.

// epilogue describes an op that is all that is left of a matmul's product. It is zero for any other.
type epilogue struct {
	narrowest int  // the fewest bytes that an element has had since the product
	shrinks   bool // storing the op, and nothing before it, leaves later kernels less to read
}

func (e epilogue) followsMatMul() bool { return e.narrowest > 0 }

func epilogueOps(f *ir.Func, users map[*ir.Value][]*ir.Value) []epilogue {
	ops := make([]epilogue, len(f.Values))
	for _, v := range f.Values {
		if v.Op == ir.OpMatMul {
			ops[v.Position()].narrowest = v.DType.Size()
		} else if v.Op.Class() != ir.Elementwise && v.Op != ir.OpReshape {
			continue
		}
		for _, arg := range v.Args {
			if before := ops[arg.Position()]; v.Op != ir.OpMatMul && before.followsMatMul() && len(users[arg]) == 1 && arg.Size() == v.Size() {
				sums := v.Op == ir.OpAdd && v.Args[0].Size() == v.Args[1].Size()
				ops[v.Position()] = epilogue{min(before.narrowest, v.DType.Size()), v.DType.Size() < before.narrowest && narrows(v) || sums && v.DType.Size() == before.narrowest}
			}
		}
	}
	return ops
}

// takesMatMul reports whether the kernel of a use could still become that of a matmul.
func (u use) takesMatMul() bool {
	return u.group.nest == ir.NestMap && u.group.anchor == nil && u.inStep()
}

// inStep reports whether the group reads each element for the same point of its own loops, and no other.
func (u use) inStep() bool { return u.via == nil && u.columns == 0 && !u.often }

// extendEpilogues moves a map into the epilogue of the matmul whose results it waits for, if less is then stored.
// The gradients of both halves of a gated unit are such a pair.
func (s *grouping) extendEpilogues(f *ir.Func, users map[*ir.Value][]*ir.Value) {
	members := map[*group][]*ir.Value{}
	for _, v := range f.Values {
		g := s.home[v.Position()]
		if g == nil {
			continue
		}
		if members[g] = append(members[g], v); v != g.root || g.nest != ir.NestMap || g.anchor != nil {
			continue
		}
		host, handed := s.lastSource(g, members[g])
		if host == nil || host.nest != ir.NestMatMul || host.rows != g.rows || host.root.Op == ir.OpKeep || host.members+g.members > maxMembers {
			continue
		}
		isStored := func(v *ir.Value) bool {
			return slices.ContainsFunc(users[v], func(user *ir.Value) bool { return user.Op == ir.OpStore }) ||
				slices.ContainsFunc(s.uses[v.Position()], func(u use) bool { return u.group != host && u.group != g })
		}
		strays := func(v *ir.Value) bool {
			return slices.ContainsFunc(s.uses[v.Position()], func(u use) bool { return u.group == g && !u.inStep() })
		}
		spared := slices.DeleteFunc(slices.Clone(handed), isStored)
		added := slices.DeleteFunc(slices.Clone(members[g]), func(v *ir.Value) bool { return !s.shared[v.Position()] })
		if slices.ContainsFunc(handed, strays) || slices.ContainsFunc(added, strays) || bytesOf(spared) < bytesOf(added) {
			continue
		}
		for _, member := range members[g] {
			s.home[member.Position()] = host
		}
		for _, v := range spared {
			s.shared[v.Position()] = false
		}
		host.members += g.members
	}
}

// lastSource finds the last kernel that a group must wait for, and the values that it takes from that one.
// It returns nil if the group waits for a later collective, or for nothing.
func (s *grouping) lastSource(g *group, members []*ir.Value) (last *group, handed []*ir.Value) {
	at, seen := -1, map[*ir.Value]bool{}
	var visit func(v *ir.Value)
	visit = func(v *ir.Value) {
		if seen[v] {
			return
		}
		switch home := s.home[v.Position()]; {
		case v.Op == ir.OpResult && v.Position() > at:
			at, last, handed = v.Position(), nil, nil
		case v.Op == ir.OpResult:
		case home == nil || home == g:
			for _, arg := range v.Args {
				visit(arg)
			}
		case home.at > at:
			at, last, handed = home.at, home, []*ir.Value{v}
		case home == last:
			handed = append(handed, v)
		}
		seen[v] = true
	}
	for _, v := range members {
		visit(v)
	}
	return last, handed
}

func bytesOf(values []*ir.Value) (bytes int) {
	for _, v := range values {
		bytes += v.Bytes()
	}
	return bytes
}
