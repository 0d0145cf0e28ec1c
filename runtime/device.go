// Package runtime runs a compiled [program.Program]. It follows the program's instructions and its
// table of legal calls, and knows nothing of the strategy that produced them.
package runtime

import (
	"github.com/dscc-dev/dscc/ir/program"
)

// Device is the memory and the processor of one rank.
type Device interface {
	// Arena is the program's memory, which starts as zeros.
	Arena() []byte
	// Bind does all the work of some consecutive launches that can be done ahead, and returns the rest.
	Bind(launches ...program.Instr) (Launch, error)
	// Close frees the arena. No launch may run afterwards.
	Close() error
}

// Launch runs kernels in order, on the buffers that they were bound to.
type Launch func() error

// Bytes is the part of an arena that a span covers.
func Bytes(arena []byte, s program.Span) []byte {
	return arena[s.Offset : s.Offset+s.Bytes : s.Offset+s.Bytes]
}
