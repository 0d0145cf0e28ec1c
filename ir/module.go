// Package ir is dscc's one intermediate representation: SSA over tensors with static shapes.
//
// A [Module] is named state ([Global]) and straight-line functions over it. A function is pure
// between its ends: every load sees the state as it was on entry, and every store takes effect on
// return. Passes may therefore move any op wherever its operands allow.
//
// docs/ir.md describes the ops and the text form.
package ir

import (
	"maps"
	"slices"
)

// Model names the function that a front end produces.
const Model = "model"

// Module is a program at any point between a front end and code generation. It is a pass's whole input.
type Module struct {
	Mesh    *Mesh     // nil until the module is compiled for several ranks
	Globals []*Global // may be reordered freely; [Module.Add] and [Module.Remove] change which there are
	Kernels []*Func   // the fused groups that OpCall runs
	Funcs   []*Func

	Classes map[string]string // of the model's modules, by path, where the front end knows them
	Facts   Facts

	// A pipeline has no globals or functions but those of its stages, which share its mesh and call its kernels.
	Stages    []*Module
	Schedules []Schedule // of a stage

	index map[globalKey]*Global
}

// Facts is what passes have found out about the model as a whole, for later passes and the runtime.
type Facts struct {
	Padding     bool     // the loss ignores the rows past [Samples], so a batch may be short
	Coupling    string   // why the result depends on how a batch is cut into micro-batches, if it does
	GlobalLoss  bool     // the model was built for the global batch, all of whose samples meet
	Counts      int      // how many of the loss's terms are means whose labels must be counted before a step
	Tokens      int      // the length of a sample, if the model is a language model
	Perplexity  bool     // the loss is a mean cross-entropy over tokens, although Tokens may be 0
	Accuracy    bool     // the labels that the model predicts are counted beside the loss
	IndexChecks []string // describes each lookup whose indices can only be checked as the model runs
	Recomputed  []string // the modules whose activations the backward pass computes again
	Layers      []string // of a stage: the modules that it was given
	Ops         OpCounts
}

// OpCounts is how many of the model's ops, by name, run in each precision.
type OpCounts map[string]map[DType]int

// Phase is the part of a training step that a function belongs to. It decides what is live while the function
// runs, and where it runs if the optimizer is offloaded.
type Phase string

// The phases. A function with none, such as the model itself, needs no activations and keeps none.
const (
	Forward  Phase = "forward"  // writes activations
	Backward Phase = "backward" // reads them
	Evaluate Phase = "evaluate" // writes outputs that training has no room for
	Update   Phase = "update"   // is the optimizer's
)

// Hook says with which updates a function runs. They count from 1, and leave out skipped steps.
// Of the hooks that are due at one moment, only the first runs. The zero value is never due.
type Hook struct {
	First  int  `json:"first"`
	Every  int  `json:"every,omitempty"`  // 0 for only once
	Before bool `json:"before,omitempty"` // it runs before the update, and otherwise after
}

// Due reports whether h goes with update n.
func (h Hook) Due(n int) bool {
	return n == h.First || n > h.First && h.Every > 0 && (n-h.First)%h.Every == 0
}

// Func is a list of ops in the order they run.
type Func struct {
	Name   string
	Entry  string // the entry point that it belongs to; "" for the main one, and for a function of the shared state alone
	Length int    // if not 0, that entry point is the main one for sequences of this length, and training may choose it
	Values []*Value

	Phase         Phase
	BetweenPasses bool // it may run between a forward pass and its backward pass, so it must spare the activations
	Hook          Hook

	// A kernel reads its OpArg values and yields Results. Nest says how its loops are arranged.
	Nest    Nest
	Domain  Shape
	Results []*Value
	Host    bool // a GPU program runs it on the CPU, in host memory
	Ragged  bool // its last argument adds up to the rows of its results that are in use, and it may leave the rest unwritten
}

// Nest is the arrangement of a kernel's loops.
type Nest uint8

// The nests. In each, a result has one element for each point of the kernel's Domain.
const (
	NestNone    Nest = iota // not a kernel
	NestMap                 // [n]: independent elements
	NestRows                // [rows, columns]: rows are reduced on the way; a result may have one element a row
	NestMatMul              // [batch, m, n]: one matmul, then an epilogue on each element of its product
	NestScatter             // [n]: one scatter_add, in place on argument 0
	NestChain               // [batch, m, n]: matmuls and reductions over [Transients], then an epilogue; a result may have one element a row
)

var nestNames = []string{"", "map", "rows", "matmul", "scatter", "chain"}

func (n Nest) String() string { return nestNames[n] }

// Value is an op and the tensor it defines.
type Value struct {
	Op   Op
	Args []*Value
	Type
	Attrs
	Sharding *Sharding // if not nil, how the ranks' values make up one tensor
	Scope    string    // the path of the module it came from, such as transformer.h.3.attn

	position int // in its function, when that was last built or pruned; see [numbering]
}

// Func returns the function with this name, or nil. It is the main entry point's, if others have their own.
func (m *Module) Func(name string) *Func { return m.FuncOf("", name) }

// FuncOf returns an entry point's own function with this name, or nil.
func (m *Module) FuncOf(entry, name string) *Func {
	for _, f := range m.Funcs {
		if f.Name == name && f.Entry == entry {
			return f
		}
	}
	return nil
}

// Clone returns a copy of m that passes may change. Tensor data and lists of names are shared, since nothing writes to it.
func (m *Module) Clone() *Module {
	kernels := map[*Func]*Func{}
	for _, k := range m.Kernels {
		kernels[k] = k.Clone(k.Name)
	}
	out := m.clone(kernels)
	out.Mesh = m.Mesh.Clone()
	return out
}

func (m *Module) clone(kernels map[*Func]*Func) *Module {
	out, globals := &Module{Classes: maps.Clone(m.Classes), Facts: m.Facts, Schedules: slices.Clone(m.Schedules)}, map[*Global]*Global{}
	for _, g := range m.Globals {
		dup := *g
		globals[g] = out.Add(&dup)
	}
	for _, k := range m.Kernels {
		out.Kernels = append(out.Kernels, kernels[k])
	}
	for _, f := range m.Funcs {
		dup := f.Clone(f.Name)
		for _, v := range dup.Values {
			v.Global, v.Kernel = globals[v.Global], kernels[v.Kernel]
		}
		out.Funcs = append(out.Funcs, dup)
	}
	for _, stage := range m.Stages {
		out.Stages = append(out.Stages, stage.clone(kernels))
	}
	return out
}

// SetClass records the class of the module at a path.
func (m *Module) SetClass(path, class string) {
	if m.Classes == nil {
		m.Classes = map[string]string{}
	}
	m.Classes[path] = class
}

// Args lists a kernel's arguments.
func (f *Func) Args() []*Value {
	return slices.DeleteFunc(slices.Clone(f.Values), func(v *Value) bool { return v.Op != OpArg })
}

// FirstMatMul returns the first matmul among f's ops, or nil.
func (f *Func) FirstMatMul() *Value {
	if i := slices.IndexFunc(f.Values, func(v *Value) bool { return v.Op == OpMatMul }); i >= 0 {
		return f.Values[i]
	}
	return nil
}

// Users maps each value to the ops that use it, in order, once for each use.
func (f *Func) Users() map[*Value][]*Value {
	users := make(map[*Value][]*Value, len(f.Values))
	for _, v := range f.Values {
		for _, arg := range v.Args {
			users[arg] = append(users[arg], v)
		}
	}
	return users
}

// Splat returns the one element of a constant that has the same value everywhere.
func (v *Value) Splat() (float64, bool) {
	for v.Op == OpBroadcast || v.Op == OpReshape {
		v = v.Args[0]
	}
	if v.Op != OpConst || v.Size() != 1 {
		return 0, false
	}
	return v.Data.Float(0), true
}

// RowLength is n if v reduces runs of n neighbouring elements, and otherwise 0.
func (v *Value) RowLength() int {
	if v.Op.Class() != Reduction {
		return 0
	}
	return v.Shape.Repeats(v.Args[0].Shape)
}

// SwapsLastAxes reports whether v transposes each matrix of its operand, and leaves the batch axes alone.
func (v *Value) SwapsLastAxes() bool {
	last := v.Rank() - 1
	return v.Op == OpTranspose && last > 0 && v.Axes[last] == last-1 && slices.IsSorted(v.Axes[:last])
}

// Dim is the extent of an axis. A negative axis counts from the end.
func (v *Value) Dim(axis int) int { return v.Shape[v.axis(axis)] }

func (v *Value) axis(axis int) int {
	if axis < -v.Rank() || axis >= v.Rank() {
		Fail("%v has no axis %d", v.Type, axis)
	}
	return (axis + v.Rank()) % v.Rank()
}
