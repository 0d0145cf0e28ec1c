package ir

import (
	"fmt"
	"slices"
)

// Role says what a global is for. Each role is its own name space, so no name in a model can
// collide with one that the compiler makes.
type Role uint8

// The roles.
const (
	Input      Role = iota // one micro-batch of data; the first axis counts samples
	Output                 // a result of the model
	Param                  // a weight; in mixed precision, the float32 master of one that is trained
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
	Cache                  // what a model remembers between calls while it infers, such as keys and values; it starts as zeros, and no file holds it
)

var roleNames = []string{
	"input", "output", "param", "buffer", "constant", "working", "grad", "pending", "cotangent", "optimizer", "activation",
	"boundary", "scaling", "control", "cache",
}

func (r Role) String() string { return roleNames[r] }

// IsData reports whether globals with this role belong to one micro-batch, and so to one entry point. The rest are shared state.
func (r Role) IsData() bool { return r == Input || r == Output || r == Cotangent || r == Activation }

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

// Kind tells apart the globals of one role. That of an [Optimizer] is PyTorch's name for it, such as exp_avg.
type Kind string

// The kinds of other roles.
const (
	Tally           Kind = "tally"            // a Control that accumulates over a step, as gradients do
	Agreed          Kind = "agreed"           // a Control with a row from each rank; the rows must be equal
	InputHistory    Kind = "input_history"    // a Scaling: the latest amaxes of a matmul's input
	GradientHistory Kind = "gradient_history" // likewise of a gradient, which the backward pass records
	Inbound         Kind = "inbound"          // a value from the stage before, or its Cotangent
	Outbound        Kind = "outbound"         // a value for the next stage, or its Cotangent
)

// IsHistory reports whether k is a history of amaxes.
func (k Kind) IsHistory() bool { return k == InputHistory || k == GradientHistory }

// Global is a named tensor that outlives a function call. Its name only identifies it: what it is for is in its other fields.
type Global struct {
	Role  Role
	Name  string
	Entry string // the entry point whose data it is; "" for the main one's, and for shared state
	Type         // of what a rank stores
	Sharding
	Init Source // the first value, whole; nil means zeros, except that a Param must be given one to train

	Kind    Kind
	Of      string // the Param that an Optimizer is state of
	Scaled  bool   // its value is what it holds times the Scaling that [FactorName] names
	Host    bool   // a GPU program keeps it in host memory
	Message string // what an [Agreed] control stands for, for the error if the ranks disagree

	// These describe a Param.
	Frozen  bool     // it is not trained
	Exact   bool     // it is stored in 16 bits only because its first value is exact in them, so no other may be rounded to fit
	FP8     bool     // matmuls are to read it in 8 bits
	Uses    int      // in reproducible mode, how many terms its gradient has
	Unit    string   // the FSDP unit that it is gathered and reduced with, if any
	Aliases []string // its other names, if it is tied, which files of weights use too

	// A Param may be a stack, as the weights of experts are. Each slice of its first axis is then a member.
	Members       []string // their names, under which files of weights hold them
	FrozenMembers []int    // those that are not trained, though the others are

	// These describe an Input.
	Limit    int  // if positive, its elements are from 0 to Limit-1, as indices are
	Labels   bool // [IgnoreLabel] is allowed too
	LossOnly bool // no output depends on it

	// Optional state may be missing from a checkpoint. It then starts as the Param that Default names, or as zero.
	// An Input with a Default takes that input's data when it has none of its own.
	Optional bool
	Default  string
}

// WholeType is the type of g's value, however it is sharded or scaled.
func (g *Global) WholeType() Type {
	t := g.WholeOf(g.Type)
	if g.Scaled {
		t.DType = F32
	}
	return t
}

// Literal returns g's first value if that is in memory, as a constant's always is, and otherwise nil.
func (g *Global) Literal() *Tensor {
	t, _ := g.Init.(*Tensor)
	return t
}

// FactorName names the [Scaling] that a scaled global is multiplied by. Each shard has its own.
func FactorName(role Role, name string) string { return role.String() + "/" + name }

type globalKey struct {
	role        Role
	name, entry string
}

func (g *Global) key() globalKey { return globalKey{g.Role, g.Name, g.Entry} }

// Global returns the global with this role and name, or nil. Of data it returns the main entry point's.
func (m *Module) Global(role Role, name string) *Global { return m.GlobalOf("", role, name) }

// GlobalOf returns the global that an entry point's functions know by this role and name, or nil.
func (m *Module) GlobalOf(entry string, role Role, name string) *Global {
	if !role.IsData() {
		entry = ""
	}
	return m.index[globalKey{role, name, entry}]
}

// Declare returns the global with this role and name, adding it if there is none.
func (m *Module) Declare(role Role, name string, t Type) *Global {
	return m.DeclareIn("", role, name, t)
}

// DeclareIn is [Module.Declare] for an entry point.
func (m *Module) DeclareIn(entry string, role Role, name string, t Type) *Global {
	if g := m.GlobalOf(entry, role, name); g != nil {
		if !g.Type.Equal(t) {
			Fail("%v %q is declared as both %v and %v", role, name, g.Type, t)
		}
		return g
	}
	if err := t.Shape.Check(); err != nil {
		Fail("%v %q: %v", role, name, err)
	}
	g := &Global{Role: role, Name: name, Type: t}
	if role.IsData() {
		g.Entry = entry
	}
	return m.Add(g)
}

// Add appends a global, and returns it.
func (m *Module) Add(g *Global) *Global {
	if m.index == nil {
		m.index = map[globalKey]*Global{}
	}
	m.Globals, m.index[g.key()] = append(m.Globals, g), g
	return g
}

// Remove deletes some globals.
func (m *Module) Remove(unwanted func(*Global) bool) {
	m.Globals = slices.DeleteFunc(m.Globals, func(g *Global) bool {
		drop := unwanted(g)
		if drop {
			delete(m.index, g.key())
		}
		return drop
	})
}

// WithRole lists the globals that have a role, in the order they were declared. Of data it lists the main entry point's.
func (m *Module) WithRole(role Role) []*Global { return m.WithRoleOf("", role) }

// WithRoleOf is [Module.WithRole] for an entry point.
func (m *Module) WithRoleOf(entry string, role Role) (globals []*Global) {
	for _, g := range m.Globals {
		if g.Role == role && (g.Entry == entry || !role.IsData()) {
			globals = append(globals, g)
		}
	}
	return globals
}
