// Package runtime runs a compiled [program.Program]. It follows the program's instructions and its
// table of legal calls, and knows nothing of the strategy that produced them.
package runtime

import (
	"context"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Device is the memory and the processor of one rank: a [HostDevice] or an [Accelerator].
// Its arena starts as zeros, and all that it is asked to do takes effect in that order.
type Device interface {
	// Write copies data into the arena, and keeps no hold on data. If it fails, so does the next routine or Read.
	Write(offset int, data []byte)
	// Read fills data from the arena.
	Read(ctx context.Context, offset int, data []byte) error
	// Close frees the arena. Nothing may run afterwards.
	Close() error
}

// HostDevice computes in the host's memory. The engine does its copies and its collectives.
type HostDevice interface {
	Device
	// Arena is the program's memory.
	Arena() []byte
	// Bind does all the work of some consecutive launches that can be done ahead, and returns the rest.
	Bind(launches ...program.Instr) (Launch, error)
}

// Launch runs kernels in order, on the buffers that they were bound to.
type Launch func() error

// Accelerator has memory that the host cannot touch, and runs behind the host. It takes each routine whole.
type Accelerator interface {
	Device
	// Join gives the device this rank's groups, by the names that routines use, and may wait for all ranks to do the same.
	// So may Close, for those of other processes. The groups move only host memory.
	Join(groups map[string]collective.Group) error
	// BindRoutine returns a function that starts r, and need not see it finish. No rank starts
	// a routine until all have bound theirs.
	BindRoutine(r *program.Routine) (func(context.Context) error, error)
}

// HostMemory is the arena of a [HostDevice].
type HostMemory []byte

// Arena implements [HostDevice].
func (m HostMemory) Arena() []byte { return m }

// Write implements [Device]. It costs nothing if data is that part of the arena.
func (m HostMemory) Write(offset int, data []byte) { copy(m[offset:], data) }

// Read implements [Device], likewise.
func (m HostMemory) Read(_ context.Context, offset int, data []byte) error {
	copy(data, m[offset:])
	return nil
}

// Bytes is the part of an arena that a span covers.
func Bytes(arena []byte, s program.Span) []byte {
	return arena[s.Offset : s.Offset+s.Bytes : s.Offset+s.Bytes]
}

// CallOf is the collective that an instruction starts on a rank of its group, given where its buffers lie.
func CallOf(in *program.Instr, rank int, locate func(program.Span) []byte) collective.Call {
	call := collective.Call{Kind: collective.KindOf(in.Op), DType: in.DType, Distance: in.Distance}
	read, written := in.Operands()
	for _, span := range read {
		call.In = append(call.In, locate(span))
	}
	for _, span := range written {
		call.Out = append(call.Out, locate(span))
	}
	switch in.Op {
	case ir.OpRaggedAllToAll:
		call.In, call.Rows = call.In[:1], collective.Rows{RowBytes: in.RowBytes, Sent: call.In[1], Received: call.In[2]}
	case ir.OpSend: // between two ranks, a broadcast is a send
		call.Kind, call.Root = collective.Broadcast, rank
	case ir.OpRecv:
		call.Kind, call.Root = collective.Broadcast, 1-rank
	}
	return call
}
