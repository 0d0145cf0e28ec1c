//go:build cuda

package nccl

// #include "abi.h"
//
// static unsigned asyncError(void *f, nccl_comm comm) {
// 	unsigned found = ncclSuccess, result = callCommGetAsyncError(f, comm, &found);
// 	return result == ncclSuccess ? found : result;
// }
import "C"

import (
	"context"
	"errors"
	"unsafe"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// Stream is the CUDA stream on which a communicator queues its work.
type Stream interface {
	// Handle is the CUstream.
	Handle() unsafe.Pointer
	// Clear queues the zeroing of some GPU memory.
	Clear(memory []byte) error
	// Copy queues a copy within the GPU.
	Copy(dst, src []byte) error
}

// Communicator is one rank's part of a set of ranks that each have a GPU of their own. Every method
// needs a goroutine that is locked to its thread, with the GPU's context current.
type Communicator struct {
	*library
	comm       C.nccl_comm // nil once closed
	rank, size int
	stream     Stream
	adders     map[ir.DType]Adder
}

var errClosed = errors.New("the NCCL communicator is closed")

// Join makes a communicator for the ranks of any group or subgroup, which carries NCCL's unique id to them.
// It returns when all of them have called it. It needs an adder for each 8-bit type that will be summed.
func Join(ctx context.Context, group collective.Group, stream Stream, adders map[ir.DType]Adder) (*Communicator, error) {
	l, err := load()
	if err != nil {
		return nil, err
	}
	c := &Communicator{library: l, rank: group.Rank(), size: group.Size(), stream: stream, adders: adders}
	id := new(C.nccl_id)
	if c.rank == 0 {
		if err := l.check("GetUniqueId", C.callGetUniqueId(l.getUniqueID, id)); err != nil {
			return nil, err
		}
	}
	// Nothing can interrupt ncclCommInitRank, so no rank enters it until this shows that all are on their way.
	// A broadcast might let its root go early, so the id is summed with the others' zeros.
	greeting := unsafe.Slice((*byte)(unsafe.Pointer(id)), unsafe.Sizeof(*id))
	handle, err := group.Start(&collective.Call{Kind: collective.AllReduce, DType: ir.I64, In: [][]byte{greeting}})
	if err == nil {
		err = group.Wait(ctx, handle)
	}
	if err != nil {
		return nil, err
	}
	var comm C.nccl_comm
	if err := l.check("CommInitRank", C.callCommInitRank(l.commInitRank, &comm, C.int(c.size), *id, C.int(c.rank))); err != nil {
		return nil, err
	}
	c.comm = comm
	return c, nil
}

// Err says whether NCCL has failed since a collective was queued. Whoever waits for the stream must poll it.
func (c *Communicator) Err() error {
	if c.comm == nil {
		return errClosed
	}
	return c.check("CommGetAsyncError", C.asyncError(c.commGetAsyncError, c.comm))
}

// Close frees a communicator whose stream is empty. Any graph that has its collectives must be destroyed first.
func (c *Communicator) Close() error {
	comm := c.comm
	if c.comm = nil; comm == nil {
		return nil
	}
	return c.check("CommDestroy", C.callCommDestroy(c.commDestroy, comm))
}

// Abort ends this rank's collectives, finished or not, and otherwise is Close. It waits for no other rank.
func (c *Communicator) Abort() error {
	comm := c.comm
	if c.comm = nil; comm == nil {
		return nil
	}
	return c.check("CommAbort", C.callCommAbort(c.commAbort, comm))
}
