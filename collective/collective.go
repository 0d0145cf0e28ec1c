// Package collective is the interface between a running program and whatever carries data among its ranks.
package collective

import (
	"context"
	"errors"

	"github.com/dscc-dev/dscc/ir"
)

// Group is one rank's membership of a set of ranks. Every rank starts the same collectives in the
// same order. Only Abort may be called while another call is running.
//
// Once a call has returned an error, or Abort or Close has returned, the group no longer touches
// any memory that this rank gave it.
type Group interface {
	// Rank is this rank's number, from 0.
	Rank() int
	// Size is the number of ranks.
	Size() int

	// StartAllReduce begins one collective that replaces each element of the segments by its sum
	// over the ranks. It does not wait for them. The segments, and the list of them, belong to
	// the group until Wait returns.
	StartAllReduce(dtype ir.DType, segments [][]byte) (Handle, error)
	// Wait finishes a collective. If ctx ends first, the group is aborted.
	Wait(ctx context.Context, h Handle) error

	// Abort makes every unfinished and later collective fail, on every rank.
	Abort(cause error)
	// Close leaves the group. A rank that still needs this one gets [ErrAborted].
	Close() error
}

// Handle names a collective that has been started.
type Handle uint64

// Adder adds src to dst, element by element. It may be called from several goroutines at once.
type Adder func(dtype ir.DType, dst, src []byte)

var (
	// ErrAborted means that a rank failed, gave up or left. The error wraps its reason too.
	ErrAborted = errors.New("the ranks were stopped")
	// ErrMismatch means that two ranks disagree about the type or the sizes of a collective.
	ErrMismatch = errors.New("the ranks started different collectives")
)

// Add is an [Adder] in plain Go, for any element type.
func Add(dtype ir.DType, dst, src []byte) {
	sum, term := ir.Tensor{Type: ir.Type{DType: dtype}, Data: dst}, ir.Tensor{Type: ir.Type{DType: dtype}, Data: src}
	for i := range len(dst) / dtype.Size() {
		if dtype.IsFloat() {
			sum.SetFloat(i, sum.Float(i)+term.Float(i))
		} else {
			sum.SetInt(i, sum.Int(i)+term.Int(i))
		}
	}
}
