// Package program is what the compiler hands the runtime: where each tensor lies, which kernels
// exist, the instructions of each routine, and which routines a call runs. It is plain data, and
// its JSON form is the manifest of a compiled folder.
package program

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// Alignment is the byte boundary on which every buffer in the arena starts.
const Alignment = 64

// Program is one compiled training step. Every rank of a stage runs the same one, in an arena of its own.
type Program struct {
	Target   target.Target `json:"target,omitzero"`
	Settings Settings      `json:"settings,omitzero"`
	Mesh     ir.Mesh       `json:"mesh,omitzero"`
	Kernels  []Kernel      `json:"kernels,omitempty"`
	Ops      OpCounts      `json:"ops,omitempty"`

	HostTarget target.Target `json:"host_target,omitzero"` // of the kernels that a GPU program runs on the host

	// A pipeline has the fields above, and a program for each stage that has the rest. See [Program.Parts].
	Stages []*Program `json:"stages,omitempty"`

	ArenaBytes  int             `json:"arena_bytes"`
	HostBytes   int             `json:"host_bytes,omitempty"` // see [HostBase]
	Tensors     []Tensor        `json:"tensors"`
	Routines    []Routine       `json:"routines"`
	Transitions []Transition    `json:"transitions"`
	Refusals    map[Call]string `json:"refusals,omitempty"` // why a call has no transition at all
	Chores      []Chore         `json:"chores,omitempty"`
	Lengths     []Length        `json:"lengths,omitempty"` // from the shortest

	// These describe a stage.
	Modules    []string    `json:"modules,omitempty"`
	Timetables []Timetable `json:"timetables,omitempty"`
	Slots      Slots       `json:"slots,omitzero"`
}

// OpCounts is how many of the model's ops, by name, run in each precision.
type OpCounts map[string]map[ir.DType]int

// Tensor is the place of a global in the arena.
type Tensor struct {
	Role ir.Role `json:"role"`
	Name string  `json:"name"`
	ir.Type
	ir.Sharding
	Offset int `json:"offset"`
	// Transient says that other calls reuse its memory. So it is with activations, and with the
	// outputs that only Evaluate writes.
	Transient bool `json:"transient,omitempty"`

	// Kind tells apart the tensors of one role, and Of is the parameter that optimizer state belongs to.
	Kind ir.Kind `json:"kind,omitempty"`
	Of   string  `json:"of,omitempty"`
	// Frozen says that a parameter is not trained.
	Frozen bool `json:"frozen,omitempty"`
	// Aliases are the other names of a tied parameter.
	Aliases []string `json:"aliases,omitempty"`
	// Scaled says that the value is what is stored times the scaling that [ir.FactorName] names.
	Scaled bool `json:"scaled,omitempty"`
	// Diverges says that each rank trains its own value of a parameter. The one to save is their mean.
	Diverges bool `json:"diverges,omitempty"`
	// SharedBy, if not 0, says that each run of so many replicas has a value of its own, which a checkpoint keeps.
	SharedBy int `json:"shared_by,omitempty"`
	// Optional marks the state of a strategy. Where a checkpoint lacks it, it is the parameter that Default names, or zero.
	Optional bool `json:"optional,omitempty"`

	// These describe an input.
	Limit   int    `json:"limit,omitempty"`   // if positive, its elements are indices, in [0, Limit)
	Labels  bool   `json:"labels,omitempty"`  // ir.IgnoreLabel is allowed too
	Default string `json:"default,omitempty"` // the input whose data it takes when the data has none for it
	// LossOnly says that no output depends on it.
	LossOnly bool `json:"loss_only,omitempty"`
}

// WholeType is t's type in the model, however it is stored.
func (t *Tensor) WholeType() ir.Type {
	return (&ir.Global{Type: t.Type, Sharding: t.Sharding, Scaled: t.Scaled}).WholeType()
}

// Span is a run of bytes in the arena.
type Span struct {
	Offset int `json:"offset"`
	Bytes  int `json:"bytes"`
}

// Routine is a function of the final IR, as instructions.
type Routine struct {
	Name   string  `json:"name"`
	Instrs []Instr `json:"instrs"`
	// Agree names controls that the routine fills with a row from each rank. The rows must be equal.
	Agree []string `json:"agree,omitempty"`
}

// Opcode says what an instruction does.
type Opcode string

// The opcodes. A collective's is also its kind in logs.
const (
	Launch Opcode = "launch" // run Kernel on Buffers: its arguments, then its results
	Copy   Opcode = "copy"   // copy Buffers[0] to Buffers[1]
	Wait   Opcode = "wait"   // finish the collective that this routine started with the same Ticket

	// These start one collective over Group.
	AllReduce     Opcode = "all_reduce"     // sum each of Buffers, in place
	ReduceScatter Opcode = "reduce_scatter" // Buffers are some whole tensors, then this rank's shard of each one's sum
	AllGather     Opcode = "all_gather"     // Buffers are some shards, then the whole of each
	Broadcast     Opcode = "broadcast"      // give each of Buffers the first rank's value, in place
	Shift         Opcode = "shift"          // Buffers are some tensors, then the same ones of the rank that is Distance before this one
	AllMax        Opcode = "all_max"        // take the largest of each of Buffers, in place
	Send          Opcode = "send"           // give Buffers to the other rank of a group of two
	Recv          Opcode = "recv"           // and take them
)

// IsCollective reports whether op starts a collective.
func (op Opcode) IsCollective() bool {
	return op.InPlace() || op == ReduceScatter || op == AllGather || op == Shift
}

// InPlace reports whether op starts a collective that has no buffers but its operands.
func (op Opcode) InPlace() bool {
	return slices.Contains([]Opcode{AllReduce, AllMax, Broadcast, Send, Recv}, op)
}

// Instr is one step of a routine.
type Instr struct {
	Op       Opcode   `json:"op"`
	Kernel   int      `json:"kernel,omitempty"` // an index into Program.Kernels
	Buffers  []Span   `json:"buffers,omitempty"`
	DType    ir.DType `json:"dtype,omitempty"` // of a collective's buffers
	Group    string   `json:"group,omitempty"`
	Distance int      `json:"distance,omitempty"`
	Ticket   int      `json:"ticket,omitempty"` // counts a routine's collectives from 0
	Scope    string   `json:"scope,omitempty"`  // the module path, for messages
}

// Operands parts a collective's buffers into those it reads and, unless it works in place, those it writes.
func (in *Instr) Operands() (read, written []Span) {
	if in.Op.InPlace() {
		return in.Buffers, nil
	}
	return in.Buffers[:len(in.Buffers)/2], in.Buffers[len(in.Buffers)/2:]
}

// Payload is the size of a collective's buffers, whole.
func (in *Instr) Payload() (bytes int) {
	whole, written := in.Operands()
	if in.Op == AllGather {
		whole = written
	}
	for _, span := range whole {
		bytes += span.Bytes
	}
	return bytes
}

// Tensor returns the tensor with this role and name, or nil.
func (p *Program) Tensor(role ir.Role, name string) *Tensor {
	for i := range p.Tensors {
		if t := &p.Tensors[i]; t.Role == role && t.Name == name {
			return t
		}
	}
	return nil
}

// Routine returns the routine with this name, or nil.
func (p *Program) Routine(name string) *Routine {
	for i := range p.Routines {
		if r := &p.Routines[i]; r.Name == name {
			return r
		}
	}
	return nil
}
