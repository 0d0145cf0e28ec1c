// Package ir is dscc's one intermediate representation: SSA over tensors with static shapes.
//
// A [Module] is named state ([Global]) and straight-line functions over it. A function is pure
// between its ends: every load sees the state as it was on entry, and every store takes effect on
// return. Passes may therefore move any op wherever its operands allow.
//
// docs/ir.md describes the ops and the text form.
package ir

import (
	"fmt"
	"maps"
	"slices"
)

// Model names the function that a front end produces.
const Model = "model"

// Module is a program at any point between a front end and code generation.
type Module struct {
	Globals []*Global
	Kernels []*Func // the fused groups that OpCall runs
	Funcs   []*Func

	Classes map[string]string // of the model's modules, by path, where the front end knows them

	// A pipeline has no globals or functions but those of its stages, which call its kernels.
	Stages    []*Module
	Schedules []Schedule // of a stage
}

// Role says what a global is for. Each role is its own name space, so no name in a model can
// collide with one that the compiler makes.
type Role uint8

// The roles.
const (
	Input      Role = iota // one micro-batch of data; the first axis counts samples
	Output                 // a result of the model
	Param                  // a weight; in mixed precision, its float32 master
	Buffer                 // state of the model that no optimizer changes
	Constant               // a table that kernels read
	Working                // the copy of a Param that the model computes with: in 16 bits, or whole beside a shard
	Grad                   // the accumulated gradient of the Param with the same name
	Pending                // this rank's own part of a gradient, whole, where the Grad is a shard of the sum
	Cotangent              // the gradient of an Output that the caller gives, or of a value that crosses between stages
	Optimizer              // moments and the like
	Activation             // kept by forward for backward
	Boundary               // what ranks hand to each other, such as a stage of a pipeline to the next
	Scaling                // the factors of scaled tensors, and the histories they follow from
	Control                // scalars through which the runtime and the program talk
)

var roleNames = []string{
	"input", "output", "param", "buffer", "constant", "working", "grad", "pending", "cotangent", "optimizer", "activation",
	"boundary", "scaling", "control",
}

func (r Role) String() string { return roleNames[r] }

// MarshalText gives the name that IR text uses.
func (r Role) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText reads the name that IR text uses.
func (r *Role) UnmarshalText(text []byte) error {
	i := slices.Index(roleNames, string(text))
	if i < 0 {
		return fmt.Errorf("unknown role %q", text)
	}
	*r = Role(i)
	return nil
}

// Global is a named tensor that outlives a function call.
type Global struct {
	Role Role
	Name string
	Type
	Shard
	Init   *Tensor // the first value, whole; nil means zeros, except that a Param must be given one to train
	Scaled bool    // its value is what it holds times the Scaling that [FactorName] names
	Frozen bool    // a Param that is not trained
	Host   bool    // a GPU program keeps it in host memory
	Unit   string  // the FSDP unit that a Param is gathered and reduced with, if any

	Aliases []string // the other names of a tied Param, which files of weights use too
}

// Shard says that each rank of a group holds one flat piece of a tensor: rank r the r-th run of its
// elements, with zeros past the end. The zero value says that every rank holds all of it.
type Shard struct {
	Group string `json:"group,omitempty"`
	Whole Shape  `json:"whole,omitempty"`
}

// Sharded reports whether a rank holds only a piece.
func (s Shard) Sharded() bool { return s.Group != "" }

// WholeOf is the type of the tensor of which a rank holds a piece of the given type.
func (s Shard) WholeOf(piece Type) Type {
	if s.Sharded() {
		piece.Shape = s.Whole
	}
	return piece
}

// WholeType is g's type in the model, however it is stored.
func (g *Global) WholeType() Type {
	t := g.WholeOf(g.Type)
	if g.Scaled {
		t.DType = F32
	}
	return t
}

// FactorName names the [Scaling] that a scaled global is multiplied by. Each shard has its own.
func FactorName(role Role, name string) string { return role.String() + "/" + name }

// Func is a list of ops in the order they run.
type Func struct {
	Name   string
	Values []*Value

	// A kernel reads its OpArg values and yields Results. Nest says how its loops are arranged.
	Nest    Nest
	Domain  Shape
	Results []*Value
	Host    bool // a GPU program runs it on the CPU, in host memory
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
	Scope string // the path of the module it came from, such as transformer.h.3.attn
}

// Global returns the global with this role and name, or nil.
func (m *Module) Global(role Role, name string) *Global {
	for _, g := range m.Globals {
		if g.Role == role && g.Name == name {
			return g
		}
	}
	return nil
}

// Declare returns the global with this role and name, adding it if there is none.
func (m *Module) Declare(role Role, name string, t Type) *Global {
	if g := m.Global(role, name); g != nil {
		if !g.Type.Equal(t) {
			Fail("%v %q is declared as both %v and %v", role, name, g.Type, t)
		}
		return g
	}
	if err := t.Shape.Check(); err != nil {
		Fail("%v %q: %v", role, name, err)
	}
	g := &Global{Role: role, Name: name, Type: t}
	m.Globals = append(m.Globals, g)
	return g
}

// WithRole lists the globals that have a role, in the order they were declared.
func (m *Module) WithRole(role Role) []*Global {
	return slices.DeleteFunc(slices.Clone(m.Globals), func(g *Global) bool { return g.Role != role })
}

// Func returns the function with this name, or nil.
func (m *Module) Func(name string) *Func {
	for _, f := range m.Funcs {
		if f.Name == name {
			return f
		}
	}
	return nil
}

// Clone returns a copy of m that passes may change. Tensor data is shared, since nothing writes to it.
func (m *Module) Clone() *Module {
	kernels := map[*Func]*Func{}
	for _, k := range m.Kernels {
		kernels[k] = k.Clone(k.Name)
	}
	return m.clone(kernels)
}

func (m *Module) clone(kernels map[*Func]*Func) *Module {
	out, globals := &Module{Classes: maps.Clone(m.Classes), Schedules: slices.Clone(m.Schedules)}, map[*Global]*Global{}
	for _, g := range m.Globals {
		twin := *g
		globals[g] = &twin
		out.Globals = append(out.Globals, &twin)
	}
	for _, k := range m.Kernels {
		out.Kernels = append(out.Kernels, kernels[k])
	}
	for _, f := range m.Funcs {
		twin := f.Clone(f.Name)
		for _, v := range twin.Values {
			v.Global, v.Kernel = globals[v.Global], kernels[v.Kernel]
		}
		out.Funcs = append(out.Funcs, twin)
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

// Clone returns a copy of f under a new name.
func (f *Func) Clone(name string) *Func {
	twin := *f
	twin.Name = name
	twin.Rewrite(nil, func(*Builder, *Value) *Value { return nil })
	return &twin
}

// Args lists a kernel's arguments.
func (f *Func) Args() []*Value {
	return slices.DeleteFunc(slices.Clone(f.Values), func(v *Value) bool { return v.Op != OpArg })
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

// Rewrite rebuilds f one op at a time. The rule gets a copy of each op whose operands are already
// the rebuilt ones. It returns a replacement, or nil to keep the copy.
func (f *Func) Rewrite(m *Module, rule func(b *Builder, v *Value) *Value) {
	old, rebuilt := f.Values, make(map[*Value]*Value, len(f.Values))
	lookUp := func(values []*Value) []*Value {
		var out []*Value
		for _, v := range values {
			out = append(out, rebuilt[v])
		}
		return out
	}
	f.Values = make([]*Value, 0, len(old))
	b := &Builder{Module: m, Func: f}
	for _, v := range old {
		twin := *v
		twin.Args, b.Scope = lookUp(v.Args), v.Scope
		if rebuilt[v] = rule(b, &twin); rebuilt[v] == nil {
			rebuilt[v] = &twin
			f.Values = append(f.Values, &twin)
		}
	}
	f.Results = lookUp(f.Results)
}

// Prune removes the ops that no store, send or result depends on. Every rank runs the same function, so
// that may include collectives.
func (f *Func) Prune() {
	live := make(map[*Value]bool, len(f.Values))
	for _, v := range f.Results {
		live[v] = true
	}
	for _, v := range slices.Backward(f.Values) {
		if live[v] || v.Op == OpStore || v.Op == OpArg || v.Op == OpUnshard || v.Op == OpWait && v.Args[0].Op == OpSend {
			live[v] = true
			for _, arg := range v.Args {
				live[arg] = true
			}
		}
	}
	f.Values = slices.DeleteFunc(f.Values, func(v *Value) bool { return !live[v] })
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

// Dim is the extent of an axis. A negative axis counts from the end.
func (v *Value) Dim(axis int) int { return v.Shape[v.axis(axis)] }

func (v *Value) axis(axis int) int {
	if axis < -v.Rank() || axis >= v.Rank() {
		Fail("%v has no axis %d", v.Type, axis)
	}
	return (axis + v.Rank()) % v.Rank()
}
