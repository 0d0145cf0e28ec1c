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
// State comes first, each global in a span of its own, and first of all that which is common to the ranks. Activations follow, and the outputs that only
// evaluation writes lie over them. Temporaries take the lowest gap that is free for as long as they
// live, which includes the activations that forward has not written yet and those that backward has
// finished with. Only one entry point runs at a time, so the data of each lies over that of the others.
// What is offloaded is laid out in the same way, in the host's arena.
func planMemory(c *compilation) {
	m := memoryPlan{compilation: c, program: &program.Program{}, homes: map[*ir.Global]home{}}
	m.layOutGlobals()
	kernels := positions(c.root.Kernels)
	sharesUpdate := m.program.CommonBytes > m.fixedEnd
	for _, f := range c.Funcs {
		buffers, instrs := bufferise(f, kernels, c.Target.Loops())
		m.layOutTemporaries(f, buffers)
		sharesUpdate = sharesUpdate && markCommonWrites(f, instrs, c.root.Kernels)
		m.program.Routines = append(m.program.Routines, routineOf(f, instrs))
	}
	if !sharesUpdate {
		m.shareOnlyFixed()
	}
	m.describeTensors()
	c.describeCalls(m.program)
	c.parts = append(c.parts, m.program)
}

type memoryPlan struct {
	*compilation
	program *program.Program
	globals []*ir.Global // in the order they were laid out
	homes   map[*ir.Global]home

	fixedEnd, stateEnd, activationsEnd, hostEnd int
	passBase                                    int // the temporaries of a forward or backward pass start here
}

// home is where a global lies. Other calls reuse the memory of a transient one.
type home struct {
	offset    int
	transient bool
}

func (m *memoryPlan) layOutGlobals() {
	trains := map[*ir.Global]bool{}
	for _, f := range m.Funcs {
		for _, v := range f.Values {
			trains[v.Global] = trains[v.Global] || f.Phase != ir.Evaluate
		}
	}
	evaluates := func(g *ir.Global) bool { return g.Role == ir.Output && !trains[g] }
	hasCommon := m.mayHaveCommonState()
	fixed := func(g *ir.Global) bool { return m.sharesMemory() && isFixed(g) }
	common := func(g *ir.Global) bool { return hasCommon && isCommon(g) || fixed(g) }
	var tenures map[*ir.Global]tenure
	if m.staged() {
		tenures = m.tenures()
	}
	m.fixedEnd = m.layOutState(0, fixed)
	m.program.CommonBytes = m.layOutState(m.fixedEnd, func(g *ir.Global) bool { return common(g) && !fixed(g) })
	m.stateEnd = m.layOutState(m.program.CommonBytes, func(g *ir.Global) bool {
		return g.Role != ir.Activation && tenures[g] == tenure{} && !evaluates(g) && !g.Host && !common(g)
	})
	m.hostEnd = m.layOutState(program.HostBase, func(g *ir.Global) bool { return g.Host })
	if m.staged() {
		m.layOutTransients(m.layOutSlots(tenures), evaluates)
		return
	}
	m.passBase, m.activationsEnd = m.stateEnd, m.layOutTransients(m.stateEnd, func(g *ir.Global) bool { return g.Role == ir.Activation })
	m.layOutTransients(m.stateEnd, evaluates)
}

// shareOnlyFixed leaves each rank its own copy of all that an update writes.
func (m *memoryPlan) shareOnlyFixed() {
	m.program.CommonBytes = m.fixedEnd
	for _, r := range m.program.Routines {
		for i := range r.Instrs {
			r.Instrs[i].WritesCommon = false
		}
	}
}

// layOutState puts some globals one after another, by role. Those that entry points know by one name share a span.
func (m *memoryPlan) layOutState(at int, pick func(*ir.Global) bool) (end int) {
	type name struct {
		role ir.Role
		name string
	}
	globals := slices.DeleteFunc(slices.Clone(m.Globals), func(g *ir.Global) bool { return !pick(g) })
	slices.SortStableFunc(globals, func(a, b *ir.Global) int { return cmp.Compare(a.Role, b.Role) })
	largest, offsets := map[name]int{}, map[name]int{}
	for _, g := range globals {
		largest[name{g.Role, g.Name}] = max(largest[name{g.Role, g.Name}], g.Bytes())
	}
	for _, g := range globals {
		key := name{g.Role, g.Name}
		if _, placed := offsets[key]; !placed {
			offsets[key], at = at, at+footprint(largest[key])
			m.reserve(at)
		}
		m.globals, m.homes[g] = append(m.globals, g), home{offset: offsets[key]}
	}
	return at
}

// layOutTransients puts some globals one after another. Those of each entry point start again at the base.
func (m *memoryPlan) layOutTransients(base int, pick func(*ir.Global) bool) (end int) {
	end, used := base, map[string]int{}
	for _, g := range m.Globals {
		if pick(g) {
			m.globals, m.homes[g] = append(m.globals, g), home{base + used[g.Entry], true}
			used[g.Entry] += footprint(g.Bytes())
			end = max(end, base+used[g.Entry])
			m.reserve(end)
		}
	}
	return end
}

func (m *memoryPlan) layOutTemporaries(f *ir.Func, buffers []*buffer) {
	var host, device []*buffer
	for _, b := range buffers {
		if f.Phase == ir.Forward && b.global != nil { // backward also reads what a stage was handed
			b.last = len(f.Values)
		}
		if b.host {
			host = append(host, b)
		} else {
			device = append(device, b)
		}
	}
	base := m.stateEnd
	if f.BetweenPasses {
		base = m.activationsEnd
	} else if f.Phase == ir.Forward || f.Phase == ir.Backward {
		base = m.passBase
	}
	m.fit(host, len(f.Values), m.hostEnd)
	m.fit(device, len(f.Values), base)
}

// fit sets the offsets of the buffers of a function with so many ops. Large temporaries choose first.
func (m *memoryPlan) fit(buffers []*buffer, ops, base int) {
	var temporaries []*buffer
	used := newOccupancy(ops + 1)
	for _, b := range buffers {
		if b.global == nil {
			temporaries = append(temporaries, b)
		} else if b.offset = m.homes[b.global].offset; m.homes[b.global].transient {
			used.add(b.first, b.last, interval{b.offset, b.offset + footprint(b.bytes)})
		}
	}
	slices.SortStableFunc(temporaries, func(a, b *buffer) int { return cmp.Compare(b.bytes, a.bytes) })
	for _, b := range temporaries {
		b.offset = used.lowestGap(b.first, b.last, base, footprint(b.bytes))
		used.add(b.first, b.last, interval{b.offset, b.offset + footprint(b.bytes)})
		m.reserve(b.offset + footprint(b.bytes))
	}
}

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

func (m *memoryPlan) reserve(end int) {
	size := &m.program.ArenaBytes
	if end >= program.HostBase {
		size, end = &m.program.HostBytes, end-program.HostBase
	}
	if end > maxArenaBytes {
		refuse("the step needs more than %d bytes on each rank; use a smaller model or micro-batch", maxArenaBytes)
	}
	*size = max(*size, end)
}
