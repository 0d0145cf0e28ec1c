package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// schedule overlaps communication with compute, while few buffers are in flight.
//   - A collective starts as soon as its operands exist. Kernels that need its results step aside for
//     those that do not; for a parameter's collective, only until the next of those has started.
//   - A gather of weights could start at any time. It starts when the one before it has arrived, or
//     where the model unshards it, and is waited for by the first kernel that needs it.
//
// Otherwise kernels keep their order.
//
//	a = call; b = call; wait(all_reduce(a))  →  a = call; t = all_reduce(a); b = call; wait(t)
func schedule(c *compilation) {
	for _, f := range c.Funcs {
		old := f.Values
		s := scheduler{c: c, f: f, old: old, users: f.Users(), placed: map[*ir.Value]bool{}, follows: overwrites(f)}
		for _, v := range old {
			if v.Op == ir.OpWait && fetches(v.Args[0]) {
				s.fetches = append(s.fetches, v)
			} else if v.Op == ir.OpCall || v.Op == ir.OpUnshard || v.Op.Class() == ir.Collective && !fetches(v) {
				s.todo = append(s.todo, v)
			}
		}
		at := positions(f)
		slices.SortStableFunc(s.fetches, func(x, y *ir.Value) int { return s.firstUse(x, at) - s.firstUse(y, at) })
		f.Values = nil
		s.run()
		for _, v := range old {
			s.place(v)
		}
	}
}

type scheduler struct {
	c       *compilation
	f       *ir.Func
	old     []*ir.Value
	users   map[*ir.Value][]*ir.Value
	placed  map[*ir.Value]bool
	follows map[*ir.Value][]*ir.Value // see overwrites
	todo    []*ir.Value               // calls, unshards, and the collectives that are not fetches
	fetches []*ir.Value               // their waits, in the order they are needed
}

// overwrites lists, for each call whose result replaces some state, the earlier ops that read that
// state. If the call went ahead of one, its result would need a buffer of its own and a copy.
func overwrites(f *ir.Func) map[*ir.Value][]*ir.Value {
	at, readers, follows := positions(f), map[*ir.Global][]*ir.Value{}, map[*ir.Value][]*ir.Value{}
	for _, v := range f.Values {
		for _, arg := range v.Args {
			if arg.Op == ir.OpLoad && v.Op == ir.OpCall {
				readers[arg.Global] = append(readers[arg.Global], v)
			} else if arg.Op == ir.OpResult && v.Op == ir.OpStore {
				call := arg.Args[0]
				follows[call] = append(follows[call], readers[v.Global]...)
				follows[call] = slices.DeleteFunc(follows[call], func(reader *ir.Value) bool { return at[reader] >= at[call] })
			}
		}
	}
	return follows
}

func (s *scheduler) run() {
	s.prefetch()
	var previous *ir.Value // the wait of the last collective of parameters whose results kernels need
	for len(s.todo) > 0 {
		i := slices.IndexFunc(s.todo, func(v *ir.Value) bool { return v.Op.Class() == ir.Collective && s.ready(v) })
		if i < 0 {
			i = max(slices.IndexFunc(s.todo, s.ready), 0)
		}
		v := s.todo[i]
		s.todo = slices.Delete(s.todo, i, i+1)
		if v.Op == ir.OpUnshard {
			s.unshard(v)
			continue
		}
		s.place(v)
		if s.c.carried(v) != nil && s.feedsWork(s.users[v][0]) {
			if previous != nil {
				s.place(previous)
			}
			previous = s.users[v][0]
		}
	}
}

// ready reports whether v would wait for nothing but weights, and overwrite nothing that is yet to be read.
func (s *scheduler) ready(v *ir.Value) bool {
	if slices.ContainsFunc(s.follows[v], func(reader *ir.Value) bool { return !s.placed[reader] }) {
		return false
	}
	return !slices.ContainsFunc(v.Args, func(arg *ir.Value) bool {
		return !s.placed[arg] && arg.Op != ir.OpLoad && (startOf(arg) == nil || !fetches(startOf(arg)))
	})
}

// feedsWork reports whether anything but a store needs a result of a wait.
func (s *scheduler) feedsWork(wait *ir.Value) bool {
	return slices.ContainsFunc(s.users[wait], func(result *ir.Value) bool {
		return slices.ContainsFunc(s.users[result], func(u *ir.Value) bool { return u.Op != ir.OpStore })
	})
}

func (s *scheduler) firstUse(wait *ir.Value, at map[*ir.Value]int) int {
	first := len(at)
	for _, result := range s.users[wait] {
		for _, user := range s.users[result] {
			first = min(first, at[user])
		}
	}
	return first
}

// unshard replaces its op by the starts of a module's gathers.
func (s *scheduler) unshard(op *ir.Value) {
	s.placed[op] = true
	for _, v := range s.old {
		if v.Op == ir.OpAllGather && within(v.Scope, op.Scope) {
			s.place(v)
		}
	}
}

// prefetch starts the next gather that will be needed.
func (s *scheduler) prefetch() {
	s.fetches = slices.DeleteFunc(s.fetches, func(wait *ir.Value) bool { return s.placed[wait] })
	if len(s.fetches) > 0 {
		s.place(s.fetches[0].Args[0])
	}
}

// place appends v, after whatever it needs, and then the ops that pick its results.
func (s *scheduler) place(v *ir.Value) {
	for _, arg := range v.Args {
		if !s.placed[arg] {
			s.place(arg)
		}
	}
	if s.placed[v] {
		return
	}
	s.placed[v], s.f.Values = true, append(s.f.Values, v)
	for _, user := range s.users[v] {
		if user.Op == ir.OpResult {
			s.place(user)
		}
	}
	if v.Op == ir.OpWait {
		s.prefetch()
	}
}
