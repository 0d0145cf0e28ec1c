package program

import "github.com/dscc-dev/dscc/ir"

// Routine is a function of the final IR, as instructions.
type Routine struct {
	Name   string      `json:"name"`
	Entry  string      `json:"entry,omitempty"` // at that entry point, it stands in for the main routine of its name
	Instrs []Instr     `json:"instrs"`
	Agree  []Agreement `json:"agree,omitempty"`
}

// Agreement is a control that a routine fills with a row from each rank. The rows must be equal.
type Agreement struct {
	Control string `json:"control"`
	About   string `json:"about"` // for the error
}

// Instr is one step of a routine: an op of the final IR, on buffers.
//
//	call                         run Kernel on Buffers: its arguments, then its results
//	copy                         copy Buffers[0] to Buffers[1]
//	a collective, or a transfer  start it; see [Instr.Operands]
//	wait                         finish the one that this routine started with the same Ticket
type Instr struct {
	Op       ir.Op    `json:"op"`
	Kernel   int      `json:"kernel,omitempty"` // an index into Program.Kernels
	Args     int      `json:"args,omitempty"`   // how many of a call's first buffers it only reads; older folders say none
	Buffers  []Span   `json:"buffers,omitempty"`
	DType    ir.DType `json:"dtype,omitempty"` // of a collective's buffers
	Group    string   `json:"group,omitempty"`
	Distance int      `json:"distance,omitempty"`
	RowBytes int      `json:"row_bytes,omitempty"` // of the rows that a ragged all-to-all counts
	Ticket   int      `json:"ticket,omitempty"`    // counts a routine's collectives from 0
	Scope    string   `json:"scope,omitempty"`     // the module path, for messages

	WritesCommon bool  `json:"writes_common,omitempty"` // a call's results lie in [Program.CommonBytes]
	Share        Share `json:"-"`                       // of a call's tasks; see [Program.InJointArena]
}

// Operands divides a collective's buffers into those it reads and, unless it works in place, those it writes.
func (in *Instr) Operands() (read, written []Span) {
	switch {
	case in.Op.InPlace():
		return in.Buffers, nil
	case in.Op == ir.OpRaggedAllToAll: // the rows, and the counts of those sent and received
		return in.Buffers[:3], in.Buffers[3:]
	}
	return in.Buffers[:len(in.Buffers)/2], in.Buffers[len(in.Buffers)/2:]
}

// Written is the buffers that an instruction may write.
func (in *Instr) Written() []Span {
	switch in.Op {
	case ir.OpCall:
		return in.Buffers[in.Args:]
	case ir.OpWait, ir.OpSend:
		return nil
	}
	read, written := in.Operands()
	if in.Op.InPlace() {
		return read
	}
	return written
}

// Payload is the size of a collective's buffers, whole. For a ragged all-to-all it is what moves if the ranks' loads are even.
func (in *Instr) Payload() (bytes int) {
	whole, written := in.Operands()
	switch in.Op {
	case ir.OpAllGather:
		whole = written
	case ir.OpRaggedAllToAll: // the other has room for the worst case
		return min(whole[0].Bytes, written[0].Bytes)
	}
	for _, span := range whole {
		bytes += span.Bytes
	}
	return bytes
}
