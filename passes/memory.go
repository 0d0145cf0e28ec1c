package passes

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// maxArenaBytes keeps offsets from overflowing. It is far above any machine's memory.
const maxArenaBytes = 1 << 56

// planMemory gives every buffer an offset in one arena, and writes the program. The IR is unchanged.
//
// State comes first, each global in a place of its own. Activations follow, and the outputs that only
// @evaluate writes lie over them. Temporaries take the lowest gap that is free for as long as they
// live, which includes the activations that forward has not written yet and those that backward has
// finished with. What is offloaded is laid out in the same way, in the host's arena.
func planMemory(c *compilation) {
	p, places, trains := &c.program, map[*ir.Global]program.Tensor{}, map[*ir.Global]bool{}
	for _, f := range c.Funcs {
		for _, v := range f.Values {
			trains[v.Global] = trains[v.Global] || f.Name != evaluateFunc
		}
	}
	evaluates := func(g *ir.Global) bool { return g.Role == ir.Output && !trains[g] }
	globals := slices.Clone(c.Globals)
	slices.SortStableFunc(globals, func(a, b *ir.Global) int { return cmp.Compare(a.Role, b.Role) })
	lay := func(at int, transient bool, pick func(*ir.Global) bool) (end int) {
		for _, g := range globals {
			if pick(g) {
				t := *c.input(g)
				t.Role, t.Name, t.Type, t.Sharding, t.Offset, t.Transient = g.Role, g.Name, g.Type, g.Sharding, at, transient
				t.Scaled, t.Diverges = g.Scaled, g.Role == ir.Param && !g.Frozen && c.replicasDiverge()
				t.Aliases, t.Kind, t.Of, t.Frozen = g.Aliases, g.Kind, g.Of, g.Frozen
				c.describePersistence(&t)
				p.Tensors, places[g], at = append(p.Tensors, t), t, at+footprint(g.Bytes())
				c.reserve(at)
			}
		}
		return at
	}
	stateEnd := lay(0, false, func(g *ir.Global) bool { return g.Role != ir.Activation && !evaluates(g) && !g.Host })
	hostEnd := lay(program.HostBase, false, func(g *ir.Global) bool { return g.Host })
	activationsEnd := lay(stateEnd, true, func(g *ir.Global) bool { return g.Role == ir.Activation })
	if c.staged() { // evaluation too is handed values as activations
		lay(activationsEnd, true, evaluates)
		p.Slots = program.Slots{Span: program.Span{Offset: stateEnd, Bytes: activationsEnd - stateEnd}, Count: c.slots()}
		activationsEnd = stateEnd + min(p.Slots.Bytes, maxArenaBytes/c.slots()+1)*c.slots()
		c.reserve(activationsEnd)
	} else {
		lay(stateEnd, true, evaluates)
	}

	kernels := map[*ir.Func]int{}
	for i, k := range c.kernels.module.Kernels {
		kernels[k] = i
	}
	for _, f := range c.Funcs {
		buffers, instrs := bufferise(f, kernels)
		for _, b := range buffers {
			if f.Name == forwardFunc && b.global != nil { // backward also reads what a stage was handed
				b.last = len(f.Values)
			}
		}
		c.place(slices.DeleteFunc(slices.Clone(buffers), func(b *buffer) bool { return !b.host }), places, hostEnd)
		buffers = slices.DeleteFunc(buffers, func(b *buffer) bool { return b.host })
		if slices.Contains(sparesActivations, f.Name) || c.slots() > 1 && (f.Name == forwardFunc || f.Name == backwardFunc) {
			c.place(buffers, places, activationsEnd)
		} else {
			c.place(buffers, places, stateEnd)
		}
		routine := program.Routine{Name: f.Name}
		for _, v := range f.Values {
			if f.Name == checkOrderFunc && v.Op == ir.OpStore {
				routine.Agree = append(routine.Agree, v.Global.Name)
			}
		}
		for _, in := range instrs {
			for _, b := range in.buffers {
				in.Buffers = append(in.Buffers, program.Span{Offset: b.offset, Bytes: b.bytes})
			}
			routine.Instrs = append(routine.Instrs, in.Instr)
		}
		p.Routines = append(p.Routines, routine)
	}

	s, cfg := &p.Settings, c.Config
	s.Ranks, s.MicroBatch, s.Accumulation = cfg.Ranks, cfg.MicroBatch, cfg.Accumulation
	s.Schedule, s.Betas, s.LossScale = cfg.Schedule, cfg.Optimizer.Betas, cfg.LossScale
	s.Heartbeat, s.CollectiveTimeout, s.Stages = cfg.Heartbeat, cfg.Timeout, len(c.stages)
	for i, schedule := range c.Schedules {
		p.Timetables = append(p.Timetables, program.Timetable{Schedule: schedule, Feeds: []string{forwardFunc, evaluateFunc}[i]})
	}
	writeTransitions(c)
}

// sparesActivations lists the functions that may run between a forward pass and its backward pass.
var sparesActivations = []string{reduceFunc, reopenFunc, clearFunc, inspectFunc}

// footprint rounds a size up to the alignment. A multiple of the page size gets a little more, or
// the tensors that one loop walks together would all compete for the same cache sets.
func footprint(bytes int) int {
	const page, stagger = 4096, 5 * program.Alignment
	bytes = (bytes + program.Alignment - 1) / program.Alignment * program.Alignment
	if bytes > page && bytes%page == 0 {
		return bytes + stagger
	}
	return bytes
}

func (c *compilation) reserve(end int) {
	size := &c.program.ArenaBytes
	if end >= program.HostBase {
		size, end = &c.program.HostBytes, end-program.HostBase
	}
	if end > maxArenaBytes {
		refuse("the step needs more than %d bytes on each rank; use a smaller model or micro-batch", maxArenaBytes)
	}
	*size = max(*size, end)
}

// place sets the offsets of one function's buffers. Large temporaries choose first.
func (c *compilation) place(buffers []*buffer, globals map[*ir.Global]program.Tensor, base int) {
	var placed, temporaries []*buffer // placed is in order of offset
	byOffset := func(a, b *buffer) int { return cmp.Compare(a.offset, b.offset) }
	for _, b := range buffers {
		if b.global == nil {
			temporaries = append(temporaries, b)
		} else if b.offset = globals[b.global].Offset; globals[b.global].Transient {
			placed = append(placed, b)
		}
	}
	slices.SortFunc(placed, byOffset)
	slices.SortStableFunc(temporaries, func(a, b *buffer) int { return cmp.Compare(b.bytes, a.bytes) })
	for _, b := range temporaries {
		b.offset = base
		for _, other := range placed {
			if other.offset >= b.offset+footprint(b.bytes) {
				break
			}
			if other.first <= b.last && b.first <= other.last {
				b.offset = max(b.offset, other.offset+footprint(other.bytes))
			}
		}
		i, _ := slices.BinarySearchFunc(placed, b, byOffset)
		placed = slices.Insert(placed, i, b)
		c.reserve(b.offset + footprint(b.bytes))
	}
}
