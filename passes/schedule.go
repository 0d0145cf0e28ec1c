package passes

import (
	"container/heap"
	"slices"
	"sort"
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// schedule overlaps communication with compute, while few buffers are in flight.
//   - A collective starts as soon as its operands exist. Kernels that need its results step aside for
//     those that do not; for a parameter's collective, only until the next of those has started.
//   - A gather of weights could start at any time. It starts when the one before it has arrived, or
//     where the model unshards it, and is waited for by the first kernel that needs it.
//   - The model's own collectives, of activations, keep their order. No kernel runs more than one of them ahead, so
//     gradients of weights overlap with them, but nothing is gathered or computed again long before it is needed.
//
// Otherwise kernels keep their order.
//
//	a = call; b = call; wait(all_reduce(a))  →  a = call; t = all_reduce(a); b = call; wait(t)
func schedule(c *compilation) {
	for _, f := range c.Funcs {
		old := f.Values
		s := newScheduler(f)
		f.Values = nil
		s.run()
		for _, v := range old {
			s.place(v)
		}
		c.orderTies(f)
	}
}

// orderTies puts off the sums of tied weights until they start in the order of their groups' names. Each stage finishes
// its gradients in an order of its own, and NCCL needs all ranks to launch the collectives of all groups in one.
func (c *compilation) orderTies(f *ir.Func) {
	ties := slices.DeleteFunc(slices.Clone(f.Values), func(v *ir.Value) bool { return v.Params == nil || !c.crossesStages(v) })
	if len(ties) < 2 {
		return
	}
	slices.SortStableFunc(ties, func(x, y *ir.Value) int { return strings.Compare(x.Group, y.Group) })
	for i, v := range ties[1:] { // for a moment, each takes the one before it as an operand
		v.Args = append(slices.Clip(v.Args), ties[i])
	}
	restoreOrder(f)
	for _, v := range ties[1:] {
		v.Args = v.Args[:len(v.Args)-1]
	}
}

type scheduler struct {
	f       *ir.Func
	users   map[*ir.Value][]*ir.Value
	placed  map[*ir.Value]bool
	fetches []*ir.Value            // their waits, in the order they are needed
	gathers map[string][]*ir.Value // of weights, under each module that holds their first parameter

	exchanges []*ir.Value // the collectives of activations that have not been waited for, in order

	todo     []*ir.Value                           // calls, unshards, and the collectives that are not fetches; nil once taken
	blockers []int                                 // for each of those, how many ops it still waits for
	blocks   map[*ir.Value][]int                   // the inverse
	ready    struct{ collectives, others minHeap } // those that wait for nothing
}

func newScheduler(f *ir.Func) *scheduler {
	s := &scheduler{f: f, users: f.Users(), placed: map[*ir.Value]bool{}, gathers: map[string][]*ir.Value{}, blocks: map[*ir.Value][]int{}}
	at := positions(f.Values)
	follows := overwrites(f, at)
	fetched, needed := map[*ir.Value]bool{}, map[*ir.Value]int{}
	for _, v := range f.Values {
		if v.Op == ir.OpAllGather && v.Params != nil {
			for module := v.Params[0]; module != ""; module = parent(module) {
				s.gathers[module] = append(s.gathers[module], v)
			}
			s.gathers[""] = append(s.gathers[""], v)
		}
		switch fetched[v] = fetches(v); {
		case v.Op == ir.OpWait && fetched[v.Args[0]]:
			s.fetches, needed[v] = append(s.fetches, v), s.firstUse(v, at)
		case v.Op == ir.OpCall || v.Op == ir.OpUnshard || v.Op.Class() == ir.Collective && !fetched[v]:
			// It need not wait for weights, but must overwrite nothing that is yet to be read.
			computed := slices.DeleteFunc(slices.Clone(v.Args), func(arg *ir.Value) bool { return arg.Op == ir.OpLoad || fetched[arg.Collective()] })
			s.add(v, slices.Concat(computed, follows[v], s.pace(v)))
		}
	}
	slices.SortStableFunc(s.fetches, func(x, y *ir.Value) int { return needed[x] - needed[y] })
	return s
}

// pace lists what keeps an op from running far ahead of its place: the wait for the last exchange but one before it.
// An exchange also follows the start of the last.
func (s *scheduler) pace(v *ir.Value) (blockers []*ir.Value) {
	n := len(s.exchanges)
	if n > 1 && v.Params == nil {
		blockers = append(blockers, s.users[s.exchanges[n-2]][0])
	}
	if v.Purpose == ir.ForActivations {
		blockers, s.exchanges = append(blockers, s.exchanges[max(n-1, 0):]...), append(s.exchanges, v)
	}
	return blockers
}

func (s *scheduler) add(v *ir.Value, blockers []*ir.Value) {
	i := len(s.todo)
	s.todo, s.blockers = append(s.todo, v), append(s.blockers, len(blockers)+1)
	for _, blocker := range blockers {
		s.blocks[blocker] = append(s.blocks[blocker], i)
	}
	s.unblock(i)
}

func (s *scheduler) unblock(i int) {
	switch s.blockers[i]--; {
	case s.blockers[i] > 0 || s.todo[i] == nil:
	case s.todo[i].Op.Class() == ir.Collective:
		heap.Push(&s.ready.collectives, i)
	default:
		heap.Push(&s.ready.others, i)
	}
}

// minHeap is some positions, of which the first comes out first.
type minHeap struct{ sort.IntSlice }

func (h *minHeap) Push(i any) { h.IntSlice = append(h.IntSlice, i.(int)) }

func (h *minHeap) Pop() (i any) {
	h.IntSlice, i = h.IntSlice[:h.Len()-1], h.IntSlice[h.Len()-1]
	return i
}

// overwrites lists, for each call whose result replaces some state, the earlier ops that read that
// state. If the call went ahead of one, its result would need a buffer of its own and a copy.
func overwrites(f *ir.Func, at map[*ir.Value]int) map[*ir.Value][]*ir.Value {
	readers, follows := map[*ir.Global][]*ir.Value{}, map[*ir.Value][]*ir.Value{}
	for _, v := range f.Values {
		for _, arg := range v.Args {
			if arg.Op == ir.OpLoad && v.Op == ir.OpCall {
				readers[arg.Global] = append(readers[arg.Global], v)
			} else if arg.Op == ir.OpResult && arg.Args[0].Op == ir.OpCall && v.Op == ir.OpStore {
				call := arg.Args[0]
				earlier := slices.DeleteFunc(slices.Clone(readers[v.Global]), func(reader *ir.Value) bool { return at[reader] >= at[call] })
				follows[call] = append(follows[call], earlier...)
			}
		}
	}
	return follows
}

func (s *scheduler) run() {
	s.prefetch()
	var previous *ir.Value // the wait of the last collective of parameters whose results kernels need
	for oldest := 0; oldest < len(s.todo); {
		i := oldest
		switch {
		case s.todo[oldest] == nil:
			oldest++
			continue
		case s.ready.collectives.Len() > 0:
			i = heap.Pop(&s.ready.collectives).(int)
		case s.ready.others.Len() > 0:
			i = heap.Pop(&s.ready.others).(int)
		case len(s.exchanges) > 0 && s.placed[s.exchanges[0]]: // the model waits for this, and not for a gradient's sum
			s.place(s.users[s.exchanges[0]][0])
			s.exchanges = s.exchanges[1:]
			continue
		}
		v := s.todo[i]
		s.todo[i] = nil
		if v.Op == ir.OpUnshard {
			s.unshard(v)
			continue
		}
		s.place(v)
		if v.Params != nil && s.feedsWork(s.users[v][0]) {
			if previous != nil {
				s.place(previous)
			}
			previous = s.users[v][0]
		}
	}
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
	for _, v := range s.gathers[op.Scope] {
		s.place(v)
	}
}

// prefetch starts the next gather that will be needed.
func (s *scheduler) prefetch() {
	for len(s.fetches) > 0 && s.placed[s.fetches[0]] {
		s.fetches = s.fetches[1:]
	}
	if len(s.fetches) > 0 {
		s.place(s.fetches[0].Args[0])
	}
}

// place appends v, after whatever it needs, and then the ops that pick its results.
func (s *scheduler) place(v *ir.Value) {
	if s.placed[v] {
		return
	}
	for _, arg := range v.Args {
		s.place(arg)
	}
	if s.placed[v] { // placing a call places its results
		return
	}
	s.placed[v], s.f.Values = true, append(s.f.Values, v)
	for _, i := range s.blocks[v] {
		s.unblock(i)
	}
	for _, user := range s.users[v] {
		if user.Op == ir.OpResult {
			s.place(user)
		}
	}
	if v.Op == ir.OpWait {
		s.prefetch()
	}
}
