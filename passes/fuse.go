package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// fuse gathers ops into kernels. It assumes decomposed and simplified IR, and leaves functions
// that hold only loads, stores, calls and collectives. Equal kernels are defined once.
//
// Fusion decides which values are stored. Working back from the end of a function, each op is
//   - inlined, if it is a view or nearly free: every user computes it again, at whatever index it needs;
//   - or joined to the first kernel that uses it, if that kernel's loops visit each of its elements
//     once, and stored from there for any other user;
//   - or made the root of a new kernel.
//
// An op only ever moves later, to its first user, so kernels cannot depend on each other in a cycle.
// No value changes: a kernel computes each op, casts included, as it stands.
func fuse(c *compilation) {
	constants := map[string]*ir.Global{}
	for _, f := range c.Funcs {
		f.Expand(c.Module, func(v *ir.Value) bool { return v.Op == ir.OpDetach }) // see rederive
		poolConstants(c.Module, f, constants, c.tablePrefix())
		limits := c.Target.Loops()
		if f.Phase == ir.Update && c.Strategy.Offload != (strategy.Offload{}) {
			limits.MergesKernels = false // a merged kernel would have all its parameters in flight at once
		}
		c.kernels.outline(f, groupOps(f, materialise(c.Module, f), c.Target.Chain()), limits)
	}
}

// maxMembers bounds a kernel's ops, and with them its arguments and the time LLVM takes.
const maxMembers = 96

// group is the ops of one kernel. Its loops visit rows × columns points.
type group struct {
	root          *ir.Value // its last op, whose position the call takes
	at            int
	nest          ir.Nest
	rows, columns int // one column, unless the nest is rows
	members       int
	anchor        *ir.Value // the matmul, scatter, or reduction across rows that decides its loops
	running       *ir.Value // the maximum that a chain finds in the sweep that needs it
}

// use is one way in which a group needs a value.
type use struct {
	group *group
	// via is the op that makes the group read the value at other indices than its own, or nil.
	via *ir.Value
	// columns, if not 0, says that the group reads each element for that many points in a row.
	columns int
	// often says that an element may be read many times, so that only a free op should be inlined.
	often bool
}

// grouping has tables of a function's ops, by position.
type grouping struct {
	home   []*group // nil for what is inlined, and for what is not computed
	shared []bool   // needed outside its home
	uses   [][]use
	next   *group // the one whose root comes soonest after the op being placed

	transients ir.Transients
	limits     target.ChainLimits
}

func groupOps(f *ir.Func, copies map[*ir.Value]bool, limits target.ChainLimits) *grouping {
	n := len(f.Values)
	s := &grouping{home: make([]*group, n), shared: make([]bool, n), uses: make([][]use, n)}
	s.transients, s.limits = f.Transients(), limits
	users := f.Users()
	free, epilogue, chained := freeOps(f), epilogueOps(f, users), chainedOps(f, users, s.transients)
	for at, v := range slices.Backward(f.Values) {
		s.settleUses(v)
		switch class := v.Op.Class(); {
		case class == ir.Effect:
			s.shared[v.Args[0].Position()] = true
		case class == ir.Collective:
			for _, arg := range v.Args {
				s.shared[arg.Position()] = true
				s.addUse(arg, use{group: &group{at: at}, often: true})
			}
		case class == ir.Leaf || class == ir.Plumbing:
		case chained[v.Position()]:
			for _, u := range s.uses[v.Position()] {
				s.passOn(v, use{group: u.group, often: true})
			}
		case class == ir.View && !copies[v], (free[v.Position()] || isWidening(v)) && !s.shared[v.Position()]:
			for _, u := range s.uses[v.Position()] {
				s.passOn(v, u)
			}
		default:
			s.place(v, at, epilogue[v.Position()])
		}
	}
	s.joinChains(f)
	s.extendEpilogues(f, users)
	return s
}

func (s *grouping) addUse(v *ir.Value, u use) {
	if class := v.Op.Class(); class != ir.Leaf && class != ir.Plumbing { // those have no home to find
		s.uses[v.Position()] = append(s.uses[v.Position()], u)
	}
}

// settleUses drops the repeats among v's uses, once all its users have been seen.
func (s *grouping) settleUses(v *ir.Value) {
	if uses := s.uses[v.Position()]; len(uses) > 1 {
		seen := map[use]bool{}
		s.uses[v.Position()] = slices.DeleteFunc(uses, func(u use) bool {
			repeats := seen[u]
			seen[u] = true
			return repeats
		})
	}
}

// place puts v in the first kernel that uses it, or else in a new one.
func (s *grouping) place(v *ir.Value, at int, epilogue epilogue) {
	var first use
	ways := 0 // in which the first group to run uses v
	for _, u := range s.uses[v.Position()] {
		if ways == 0 || u.group.at < first.group.at {
			first, ways = u, 0
		}
		if u.group == first.group {
			ways++
			// Reading a row's value for the row and for each of its points is still one way.
			if u != first && u.via == nil && first.via == nil && !u.often && !first.often && u.columns*first.columns == 0 {
				first.columns = max(first.columns, u.columns)
				ways--
			}
		}
	}
	s.shared[v.Position()] = s.shared[v.Position()] || slices.ContainsFunc(s.uses[v.Position()], func(u use) bool { return u.group != first.group })
	// A value that is stored anyway, or in the product's stead, is best stored by the matmul that it finishes.
	prefersMatMul := ways > 0 && (epilogue.followsMatMul() && s.shared[v.Position()] && first.group.nest != ir.NestMap || epilogue.shrinks && !first.takesMatMul())
	if ways == 0 && s.next.takesSibling(v) {
		first, ways = use{group: s.next}, 1
	}
	if ways != 1 || prefersMatMul || v.Op == ir.OpKeep || s.splitsSoftmax(v, first) || !s.admit(v, first, s.shared[v.Position()]) {
		first = use{group: &group{root: v, at: at, nest: ir.NestMap, rows: v.Size(), columns: 1}}
		s.admit(v, first, true)
		s.shared[v.Position()], s.next = true, first.group
	}
	s.home[v.Position()] = first.group
	first.columns = 0
	s.passOn(v, first)
}

// takesSibling reports whether g should also compute v, which only a store needs. It should if all that g
// does is fill state of the same module and size, as when a gradient is cleared after its weight's update.
func (g *group) takesSibling(v *ir.Value) bool {
	if g == nil || v.Op.Class() != ir.Elementwise || v.Scope != g.root.Scope || v.Size() != g.rows {
		return false
	}
	_, fills := g.root.Splat()
	return fills
}

// admit adds v to g, adapting g's loops, if they can compute v where u needs it.
func (g *group) admit(v *ir.Value, u use, shared bool) bool {
	plain := g.nest == ir.NestMap && g.anchor == nil
	switch length := sweptLength(v); {
	case u.often || g.members >= maxMembers:
		return false
	case u.via != nil: // its index is not the group's, so it cannot be stored from here
		if shared && !g.transposes(v) || v.Op.Class() != ir.Elementwise {
			return false
		}
	case u.columns > 0: // one value for each row
		if !g.takeRows(v, u.columns) {
			return false
		}
	case length > 0 && plain:
		g.nest, g.columns = ir.NestRows, length
	case length > 0:
		if g.nest != ir.NestRows || v.Size() != g.rows {
			return false
		}
	case v.Op.Class() == ir.Reduction || v.Op.Class() == ir.Contraction:
		if !plain || v.Op == ir.OpScatterAdd && v != g.root {
			return false
		}
		switch g.anchor = v; v.Op {
		case ir.OpMatMul:
			g.nest = ir.NestMatMul
		case ir.OpScatterAdd:
			g.nest = ir.NestScatter
		}
	}
	g.members++
	return true
}

// swept is the value whose rows a reduction runs along. They include any margin, which the reduction stops short of.
func swept(v *ir.Value) *ir.Value {
	if x := v.Args[0]; dropsMargin(x) && v.RowLength() == x.Dim(-1) {
		return x.Args[0]
	}
	return v.Args[0]
}

// sweptLength is the length of those rows, or 0 if v is no reduction along rows.
func sweptLength(v *ir.Value) int {
	if v.RowLength() == 0 {
		return 0
	}
	return swept(v).Size() / v.Size()
}

// takeRows makes g a nest over rows of the given length, so that v can be computed once for each.
func (g *group) takeRows(v *ir.Value, columns int) bool {
	if v.Op.Class() != ir.Elementwise && v.RowLength() == 0 {
		return false
	}
	if g.nest == ir.NestMap && g.anchor == nil {
		g.nest, g.rows, g.columns = ir.NestRows, v.Size(), columns
	}
	return g.nest == ir.NestRows && g.rows == v.Size() && g.columns == columns
}

// passOn records how v's operands are used when v is computed for u.
func (s *grouping) passOn(v *ir.Value, u use) {
	for i, arg := range v.Args {
		next := u
		switch class, g := v.Op.Class(), u.group; {
		case v.Op == ir.OpScatterAdd && i == 0: // updated in place
			s.shared[arg.Position()], next.often = true, true
		case v.Op == ir.OpMatMul, v.Op == ir.OpGather, v.Op == ir.OpScatterAdd && i == 1:
			next.often = true
		case v.Op == ir.OpReshape, class == ir.Elementwise && arg.Size() == v.Size():
		case class == ir.Elementwise || v.Op == ir.OpBroadcast:
			// One value for the whole tensor is no row: it would leave the kernel a single task.
			n := arg.Shape.Repeats(v.Shape)
			next.columns = max(u.columns, 1) * n
			next.often = u.often || u.via != nil || n == 0 || arg.Size() == 1
		case class == ir.Reduction && g.nest == ir.NestRows && sweptLength(v) == g.columns:
			arg = swept(v)
		default:
			// The operands of a concat are all computed, and then one is chosen.
			next.via, next.often = v, u.often || u.columns > 0 || v.Op == ir.OpConcat || v.Op == ir.OpPad
		}
		if next.often {
			next = use{group: u.group, often: true}
		}
		s.addUse(arg, next)
	}
}

// freeOps finds the elementwise ops that cost less to repeat than to store: a few cheap steps from
// state and constants, with at most one large tensor among them, or the steps that spread a mask from small tensors.
func freeOps(f *ir.Func) []bool {
	const budget = 6
	type cost struct{ steps, streams int }
	free, costs := make([]bool, len(f.Values)), make([]cost, len(f.Values))
	for _, v := range f.Values {
		var total cost
		for _, arg := range v.Args {
			total.steps += costs[arg.Position()].steps
			if v.Op.Class() == ir.View || arg.Size() == v.Size() && v.Size() > 1 {
				total.streams += costs[arg.Position()].streams
			}
		}
		switch class := v.Op.Class(); {
		case v.Op == ir.OpLoad || v.Op == ir.OpResult || v.Op == ir.OpKeep:
			total = cost{streams: 1}
		case class == ir.Leaf || class == ir.View:
		case class == ir.Elementwise && (v.Size() == 1 || v.Op.IsCheap()) && total.steps < budget && total.streams <= 1:
			free[v.Position()] = true
			total.steps++
		default:
			total.steps = budget
		}
		costs[v.Position()] = cost{min(total.steps, budget), min(total.streams, 2)}
	}
	for at, steps := range spreadOps(f) {
		free[at] = free[at] || steps > 0 && f.Values[at].Op.Class() == ir.Elementwise
	}
	return free
}
