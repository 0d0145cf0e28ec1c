// Package collective is the interface between a running program and whatever carries data among its ranks.
package collective

import (
	"context"
	"errors"
	"math"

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

	// Start begins a collective, and does not wait for the other ranks. The call and its buffers
	// belong to the group until Wait returns.
	Start(call *Call) (Handle, error)
	// Wait finishes a collective. If ctx ends first, the group is aborted.
	Wait(ctx context.Context, h Handle) error

	// Subgroup returns this rank's membership of a group of the listed ranks, numbered in that
	// order. Each of them asks for it with the same list. It shares this group's fate: aborting
	// either aborts both, and closing this one closes it.
	Subgroup(ranks []int) (Group, error)

	// Abort makes every unfinished and later collective fail, on every rank.
	Abort(cause error)
	// Close leaves the group. A collective that this rank never started then fails with [ErrAborted].
	Close() error
}

// Kind is what a collective does, under its name in logs.
type Kind string

// The kinds. Rank r's shard of a whole buffer is the r-th run of the shard's length. The last shards
// may reach past the end, or lie wholly beyond it. A sum of 8-bit floats is divided by [ir.Headroom].
const (
	AllReduce     Kind = "all_reduce"     // each In becomes its sum over the ranks
	AllMax        Kind = "all_max"        // each In becomes its largest value on any rank, element by element
	Broadcast     Kind = "broadcast"      // each In becomes that of rank Root
	ReduceScatter Kind = "reduce_scatter" // Out[i] becomes this rank's shard of the sum of In[i], with zeros past the end
	AllGather     Kind = "all_gather"     // Out[i] becomes the whole of which In[i] is this rank's shard
	Shift         Kind = "shift"          // Out[i] becomes In[i] of the rank that is Distance before this one, in a ring
	AllToAll      Kind = "all_to_all"     // block r of Out[i] becomes this rank's block of rank r's In[i]; they are equal, unless [Rows] counts them
)

// KindOf is the name in logs of the collective that an op of the IR starts. A send and a receive reach a
// transport as a [Broadcast] between two ranks.
func KindOf(op ir.Op) Kind {
	switch op {
	case ir.OpReplicate: // the IR's broadcast stretches axes
		return Broadcast
	case ir.OpRaggedAllToAll:
		return AllToAll
	}
	return Kind(op.String())
}

// Call is one collective on any number of buffers. With none, it is a barrier.
type Call struct {
	Kind     Kind
	DType    ir.DType
	In, Out  [][]byte // a kind that has Out leaves In as it is, and the two do not overlap
	Distance int
	Root     int
	Rows
}

// Handle names a collective that has been started.
type Handle uint64

// Adder adds src to dst, element by element. It may be called from several goroutines at once.
// It is not given 8-bit floats, which go to [SumFP8].
type Adder func(dtype ir.DType, dst, src []byte)

var (
	// ErrAborted means that a rank failed, gave up or left. The error wraps its reason too.
	ErrAborted = errors.New("the ranks were stopped")
	// ErrStuck means that some rank took too long. A group has no clock: this is the cause that its callers give it.
	ErrStuck = errors.New("the job is stuck")
	// ErrMismatch means that two ranks disagree about the kind, the type, the root or the sizes of a collective.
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

// Max raises each element of dst to that of src, for any element type. A NaN beats every number.
func Max(dtype ir.DType, dst, src []byte) {
	best, other := ir.Tensor{Type: ir.Type{DType: dtype}, Data: dst}, ir.Tensor{Type: ir.Type{DType: dtype}, Data: src}
	for i := range len(dst) / dtype.Size() {
		if !dtype.IsFloat() {
			best.SetInt(i, max(best.Int(i), other.Int(i)))
		} else if x := other.Float(i); x > best.Float(i) || math.IsNaN(x) {
			copy(best.Element(i), other.Element(i)) // SetFloat would saturate an 8-bit infinity
		}
	}
}
