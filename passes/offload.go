package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// offload moves state from a GPU to the host. It assumes scheduled IR, and changes no value.
//
// The passes and the collectives stay on the GPU, and borrow what they need. If the optimizer is offloaded,
// the host runs every kernel of an update that touches its memory. A value that is needed on the other side is
// copied there. One copy of state runs ahead of the kernels and one of results behind them, so that both overlap
// with work and little is in flight.
//
//	x = call @k(load w)  →  t = to_device(load w); …; x = call @k(wait(t))
func offload(c *compilation) {
	switch {
	case c.Strategy.Offload == strategy.Offload{}:
		return
	case !c.Target.HasDeviceMemory():
		if c.stage == 0 {
			c.warn("nothing is offloaded, which changes no result: on CPUs all state is in host memory already")
		}
		return
	}
	modelReads := map[*ir.Global]bool{}
	for _, f := range c.Funcs {
		for _, v := range f.Values {
			modelReads[v.Global] = modelReads[v.Global] || f.Phase != ir.Update
		}
	}
	for _, g := range c.Globals {
		g.Host = g.Size() > 0 && c.offloads(g, modelReads[g])
	}
	for _, f := range c.Funcs {
		m := mover{Builder: &ir.Builder{Module: c.Module, Func: f}, users: f.Users(),
			copies: map[*ir.Value]*transfer{}, index: map[*ir.Value]int{}, placed: map[*ir.Value]bool{}}
		if c.Strategy.Offload.Optimizer && f.Phase == ir.Update {
			c.runOnHost(f, m.users)
		}
		m.insertCopies()
	}
	if c.stage == max(len(c.stages)-1, 0) {
		dropUnusedKernels(c.root)
	}
}

func (c *compilation) offloads(g *ir.Global, modelReads bool) bool {
	o := c.Strategy.Offload
	weights := o.Param && c.blockOf(g).Size() > c.Strategy.Persist
	switch g.Role {
	case ir.Optimizer:
		return o.Optimizer
	case ir.Grad:
		return o.Gradients
	case ir.Param:
		return modelReads && weights || !modelReads && o.Optimizer
	case ir.Working: // but not one that is kept in order to save a gather
		return weights && g.Group == c.Global(ir.Param, g.Name).Group
	}
	return false
}

// updatesAwayFromGradients reports whether the host runs the optimizer while the gradients stay on the GPU.
func (c *compilation) updatesAwayFromGradients() bool {
	return c.Target.HasDeviceMemory() && c.Strategy.Offload.Optimizer && !c.Strategy.Offload.Gradients
}

// runOnHost gives the host each call that reads its memory or has a result for it.
func (c *compilation) runOnHost(f *ir.Func, users map[*ir.Value][]*ir.Value) {
	for _, v := range f.Values {
		forHost := func(result *ir.Value) bool { return slices.ContainsFunc(users[result], onHost) }
		if v.Op == ir.OpCall && (slices.ContainsFunc(v.Args, onHost) || slices.ContainsFunc(users[v], forHost)) {
			kernel := v.Kernel.Clone("")
			kernel.Host = true
			v.Kernel = c.kernels.intern(kernel)
		}
	}
}

// onHost reports whether an op works in host memory. A copy counts where it arrives.
func onHost(v *ir.Value) bool {
	switch v.Op {
	case ir.OpLoad, ir.OpStore:
		return v.Global.Host
	case ir.OpCall:
		return v.Kernel.Host
	case ir.OpWait, ir.OpResult:
		return onHost(v.Args[0])
	}
	return v.Op == ir.OpToHost
}

func dropUnusedKernels(m *ir.Module) {
	used := map[*ir.Func]bool{}
	for _, part := range m.Parts() {
		for _, f := range part.Funcs {
			for _, v := range f.Values {
				used[v.Kernel] = true
			}
		}
	}
	m.Kernels = slices.DeleteFunc(m.Kernels, func(k *ir.Func) bool { return !used[k] })
}

// transfer is one copy of some values to the other side.
type transfer struct {
	values  []*ir.Value
	scope   string
	start   *ir.Value
	arrived []*ir.Value
	next    *transfer // of state: the one that starts when this has arrived
}

// mover rebuilds a function with its copies.
type mover struct {
	*ir.Builder
	users  map[*ir.Value][]*ir.Value
	copies map[*ir.Value]*transfer
	index  map[*ir.Value]int // of a value in its transfer
	placed map[*ir.Value]bool
}

func (m mover) include(t *transfer, v *ir.Value) {
	m.copies[v], m.index[v], t.values = t, len(t.values), append(t.values, v)
}

func (m mover) insertCopies() {
	old := m.Func.Values
	m.Func.Values = nil
	m.start(m.planFetches(old))
	var behind *transfer
	for _, v := range old {
		for i, arg := range v.Args {
			if onHost(arg) != onHost(v) {
				v.Args[i] = m.await(m.copies[arg])[m.index[arg]]
			}
		}
		if m.place(v); v.Op != ir.OpCall && v.Op != ir.OpWait {
			continue
		}
		leaving := &transfer{scope: v.Scope}
		for _, result := range m.users[v] {
			m.place(result)
			if slices.ContainsFunc(m.users[result], func(user *ir.Value) bool { return onHost(user) != onHost(result) }) {
				m.include(leaving, result)
			}
		}
		if leaving.values != nil {
			m.await(behind)
			m.start(leaving)
			behind = leaving
		}
	}
}

// planFetches chains a transfer for each op that is the first to need some state from the other side, and returns the first.
func (m mover) planFetches(ops []*ir.Value) *transfer {
	head := new(transfer)
	last := head
	for _, v := range ops {
		t := &transfer{scope: v.Scope}
		for _, arg := range v.Args {
			if arg.Op == ir.OpLoad && onHost(arg) != onHost(v) && m.copies[arg] == nil {
				m.include(t, arg)
			}
		}
		if t.values != nil {
			last.next, last = t, t
		}
	}
	return head.next
}

func (m mover) place(v *ir.Value) {
	if !m.placed[v] {
		m.placed[v], m.Func.Values = true, append(m.Func.Values, v)
	}
}

func (m mover) start(t *transfer) {
	if t == nil {
		return
	}
	op := ir.OpToHost
	for _, v := range t.values {
		if m.place(v); onHost(v) {
			op = ir.OpToDevice
		}
	}
	t.start = m.Emit(ir.Value{Op: op, Args: t.values, Scope: t.scope})
}

func (m mover) await(t *transfer) []*ir.Value {
	if t == nil {
		return nil
	}
	if t.arrived == nil {
		t.arrived = m.Await(t.start)
		m.start(t.next)
	}
	return t.arrived
}
