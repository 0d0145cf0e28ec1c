//go:build cuda

package nccl

// #include <sched.h>
// #include "abi.h"
//
// static unsigned asyncError(void *f, nccl_comm comm) {
// 	unsigned found = ncclSuccess, result = callCommGetAsyncError(f, comm, &found);
// 	if (found == ncclInProgress) sched_yield(); // NCCL's own thread may have no other core
// 	return result == ncclSuccess ? found : result;
// }
//
// static unsigned initRank(void *f, nccl_comm *comm, int size, nccl_id *id, int rank, int blocking) {
// 	struct nccl_config_2_14 config = NCCL_CONFIG_2_14(blocking);
// 	return callCommInitRankConfig(f, comm, size, *id, rank, &config);
// }
import "C"

import (
	"context"
	"errors"
	"slices"
	"sync"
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
// needs a goroutine that is locked to its thread, with the GPU's context current. After any error,
// that same thread must call [Abort].
//
// No call of NCCL's blocks, since only then may a communicator be aborted. A method polls until its call has ended.
type Communicator struct {
	Stream Stream
	Adders map[ir.DType]Adder // for each 8-bit type that will be summed
	// Poll calls ended until it reports true or fails, or until there is a reason to give up.
	Poll func(ctx context.Context, ended func() (bool, error)) error

	*library
	comm       C.nccl_comm // nil unless it is open
	rank, size int
}

var errClosed = errors.New("the NCCL communicator is closed")

// Join opens the communicator for the ranks of any group or subgroup, which carries NCCL's unique id to them.
// It returns when all of them have called it.
func (c *Communicator) Join(ctx context.Context, group collective.Group) (err error) {
	if c.library, err = load(); err != nil {
		return err
	}
	c.rank, c.size = group.Rank(), group.Size()
	id := new(C.nccl_id)
	if c.rank == 0 {
		if err := c.check("GetUniqueId", C.callGetUniqueId(c.getUniqueID, id)); err != nil {
			return err
		}
	}
	// No rank turns to NCCL until this shows that all are on their way. A broadcast might let
	// its root go early, so the id is summed with the others' zeros.
	greeting := unsafe.Slice((*byte)(unsafe.Pointer(id)), unsafe.Sizeof(*id))
	handle, err := group.Start(&collective.Call{Kind: collective.AllReduce, DType: ir.I64, In: [][]byte{greeting}})
	if err == nil {
		err = group.Wait(ctx, handle)
	}
	if err != nil {
		return err
	}
	var comm C.nccl_comm
	var blocking C.int
	if c.version/100 == mustBlockVersion/100 {
		blocking = 1
	}
	result := C.initRank(c.commInitRankConfig, &comm, C.int(c.size), id, C.int(c.rank), blocking)
	c.comm = comm
	return c.settle(ctx, "CommInitRankConfig", result)
}

// settle waits for the end of a call, which NCCL may have left to a thread of its own.
func (c *Communicator) settle(ctx context.Context, function string, result C.uint) error {
	if result != C.ncclInProgress {
		return c.check(function, result)
	}
	err := c.Poll(ctx, func() (bool, error) {
		if result = C.asyncError(c.commGetAsyncError, c.comm); result == C.ncclInProgress {
			return false, nil
		}
		return true, c.check(function, result)
	})
	if err != nil {
		return err
	}
	// In older releases that thread uses this one's thread-local state until it is joined, which asking for the size does.
	// This thread may serve another rank next.
	return c.check("CommCount", C.callCommCount(c.commCount, c.comm, new(C.int)))
}

// Err says whether NCCL has failed since a collective was queued. Whoever waits for the stream must poll it.
func (c *Communicator) Err() error {
	if c.comm == nil {
		return errClosed
	}
	return c.check("CommGetAsyncError", C.asyncError(c.commGetAsyncError, c.comm))
}

// Close frees a communicator whose stream is empty, and may wait for its other ranks to do the same.
// Any graph that has its collectives must be destroyed first.
func (c *Communicator) Close(ctx context.Context) error {
	if c.comm == nil {
		return nil
	}
	if err := c.settle(ctx, "CommFinalize", C.callCommFinalize(c.commFinalize, c.comm)); err != nil {
		return err
	}
	return c.end("CommDestroy", C.callCommDestroy(c.commDestroy, c.comm))
}

func (c *Communicator) abort() error {
	return c.end("CommAbort", C.callCommAbort(c.commAbort, c.comm))
}

func (c *Communicator) end(function string, result C.uint) error {
	if c.comm = nil; result == C.ncclInProgress { // there is nothing left to ask
		return nil
	}
	return c.check(function, result)
}

// Abort ends the collectives of all a GPU's communicators, finished or not, and otherwise is Close. It waits for no other rank.
// An abort waits for the whole GPU, which another of them may hold up, so all go at once. Where NCCL cannot make one group
// of them, each goes on a thread of its own, which inContext must prepare.
func Abort(all []*Communicator, inContext func(func() error) error) error {
	all = slices.DeleteFunc(slices.Clone(all), func(c *Communicator) bool { return c.comm == nil })
	errs := make([]error, len(all))
	switch {
	case len(all) == 0:
	case len(all) == 1:
		return all[0].abort()
	case all[0].version >= groupAbortVersion:
		l := all[0].library
		started := l.check("GroupStart", C.callGroupStart(l.groupStart))
		for i, c := range all {
			errs[i] = c.abort()
		}
		errs = append(errs, started, all[0].end("GroupEnd", C.callGroupEnd(l.groupEnd)))
	default:
		var aborts sync.WaitGroup
		for i, c := range all {
			aborts.Go(func() { errs[i] = inContext(c.abort) })
		}
		aborts.Wait()
	}
	return errors.Join(errs...)
}
