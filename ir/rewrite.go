package ir

import (
	"cmp"
	"slices"
)

// numbering finds the position of an op in a list. Most ops remember the one that they were last given,
// which saves a hash table as large as the function. It writes to no op, so goroutines may share them.
type numbering struct {
	values []*Value
	table  map[*Value]int // made when a remembered position first proves stale
}

// of is -1 for an op that is not in the list.
func (n *numbering) of(v *Value) int {
	if v.position < len(n.values) && n.values[v.position] == v {
		return v.position
	}
	if n.table == nil {
		n.table = map[*Value]int{}
		for i, v := range n.values {
			if v.position != i {
				n.table[v] = i
			}
		}
	}
	if i, found := n.table[v]; found {
		return i
	}
	return -1
}

// Position is v's index in its function, as a [Builder], [Func.Rewrite], [Func.Edit] or [Func.Prune] last left that.
// A table of ops can then be a slice. For a large function, a map would miss the cache at every op.
func (v *Value) Position() int { return v.position }

func (f *Func) add(v *Value) *Value {
	v.position, f.Values = len(f.Values), append(f.Values, v)
	return v
}

// Clone returns a copy of f under a new name.
func (f *Func) Clone(name string) *Func {
	dup := *f
	dup.Name = name
	dup.Rewrite(nil, func(*Builder, *Value) *Value { return nil })
	return &dup
}

// Rewrite rebuilds f one op at a time. The rule gets a copy of each op whose operands are already
// the rebuilt ones. It returns a replacement, or nil to keep the copy.
func (f *Func) Rewrite(m *Module, rule func(b *Builder, v *Value) *Value) {
	old := numbering{values: f.Values}
	rebuilt := make([]*Value, len(f.Values))
	lookUp := func(values []*Value) []*Value {
		out := slices.Clone(values)
		for i, v := range values {
			if at := old.of(v); at >= 0 {
				out[i] = rebuilt[at]
			} else {
				out[i] = nil // for the verifier to say what is wrong
			}
		}
		return out
	}
	f.Values = make([]*Value, 0, len(rebuilt))
	b := &Builder{Module: m, Func: f}
	for i, v := range old.values {
		dup := *v
		dup.Args, b.Scope = lookUp(v.Args), v.Scope
		if rebuilt[i] = rule(b, &dup); rebuilt[i] == nil {
			rebuilt[i] = f.add(&dup)
		}
	}
	f.Results = lookUp(f.Results)
}

// Edit is [Func.Rewrite] without the copies: the rule gets each op itself, with its operands already replaced.
// It suits a rule that leaves most ops alone, and needs no analysis of f as it was.
func (f *Func) Edit(m *Module, rule func(b *Builder, v *Value) *Value) {
	old, replaced := f.Values, map[*Value]*Value{}
	lookUp := func(values []*Value) []*Value {
		out := slices.Clone(values) // two ops may share a list
		for i, v := range out {
			out[i] = cmp.Or(replaced[v], v)
		}
		return out
	}
	f.Values = make([]*Value, 0, len(old))
	b := &Builder{Module: m, Func: f}
	for _, v := range old {
		v.Args, b.Scope = lookUp(v.Args), v.Scope
		if replacement := rule(b, v); replacement != nil {
			replaced[v] = replacement
		} else {
			f.add(v)
		}
	}
	f.Results = lookUp(f.Results)
}

// Prune removes the ops that no store, send or result depends on. Every rank runs the same function, so
// that may include collectives.
func (f *Func) Prune() {
	at, live := numbering{values: f.Values}, make([]bool, len(f.Values))
	keep := func(values []*Value) {
		for _, v := range values {
			if i := at.of(v); i >= 0 {
				live[i] = true
			}
		}
	}
	keep(f.Results)
	for i, v := range slices.Backward(f.Values) {
		if live[i] || v.Op == OpStore || v.Op == OpArg || v.Op == OpUnshard || v.Op == OpWait && v.Args[0].Op == OpSend {
			live[i] = true
			keep(v.Args)
		}
	}
	old := f.Values
	f.Values = old[:0]
	for i, v := range old {
		if live[i] {
			f.add(v)
		}
	}
	clear(old[len(f.Values):])
}
