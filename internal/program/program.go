// Package program is what the compiler hands the runtime: where each tensor lies, which kernels
// exist, the instructions of each routine, and which routines a call runs. It is plain data, and
// its JSON form is the manifest of a compiled folder.
package program

import (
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
	Ops      ir.OpCounts   `json:"ops,omitempty"`

	HostTarget target.Target `json:"host_target,omitzero"` // of the kernels that a GPU program runs on the host

	// A pipeline has the fields above, and a program for each stage that has the rest. See [Program.Parts].
	Stages []*Program `json:"stages,omitempty"`

	ArenaBytes  int             `json:"arena_bytes"`
	HostBytes   int             `json:"host_bytes,omitempty"` // see [HostBase]
	Tensors     []Tensor        `json:"tensors"`
	Routines    []Routine       `json:"routines"`
	Transitions []Transition    `json:"transitions"`
	Refusals    map[Call]string `json:"refusals,omitempty"` // why a call has no transition at all
	Hooks       []Hook          `json:"hooks,omitempty"`
	Entries     []Entry         `json:"entries,omitempty"` // beside the main one, from the shortest

	// CommonBytes, at the start of the arena, are the same on every rank, and only loading and updates write them.
	// Joint says that this program is one rank's view of an arena that has them once for all; see [Program.InJointArena].
	CommonBytes int  `json:"common_bytes,omitempty"`
	Joint       bool `json:"-"`

	// These describe a stage.
	Modules   []string           `json:"modules,omitempty"`
	Schedules []PipelineSchedule `json:"schedules,omitempty"`
	Slots     Slots              `json:"slots,omitzero"`
}

// Entry is another entry point than the main one. It has its own [Routine] for each call that touches data.
type Entry struct {
	Name      string   `json:"name"`
	Positions int      `json:"positions,omitempty"` // if it is the main one for shorter sequences: the extent of its inputs' second axis
	Tensors   []Tensor `json:"tensors"`             // its inputs, outputs and their gradients, which replace the program's
}

// Tensor is where a global lies in the arena.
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
	// Exact says that a frozen parameter takes only the values that its type holds exactly.
	Exact bool `json:"exact,omitempty"`
	// Aliases are the other names of a tied parameter.
	Aliases []string `json:"aliases,omitempty"`
	// Members are the names under which files of weights hold the slices of a stack.
	Members []string `json:"members,omitempty"`
	// Scaled says that the value is what is stored times the scaling that [ir.FactorName] names.
	Scaled bool `json:"scaled,omitempty"`
	// Diverges says that each rank trains its own value of a parameter. The one to save is their mean.
	Diverges bool `json:"diverges,omitempty"`
	// SharedBy, if not 0, says that each run of so many ranks has a value of its own, which a checkpoint keeps.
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

// Tensor returns the tensor with this role and name, or nil.
func (p *Program) Tensor(role ir.Role, name string) *Tensor {
	for i := range p.Tensors {
		if t := &p.Tensors[i]; t.Role == role && t.Name == name {
			return t
		}
	}
	return nil
}

// Routine returns the main entry point's routine with this name, or nil.
func (p *Program) Routine(name string) *Routine {
	for i := range p.Routines {
		if r := &p.Routines[i]; r.Name == name && r.Entry == "" {
			return r
		}
	}
	return nil
}
