//go:build cuda

package main

import (
	"encoding/binary"
	"slices"
)

// This file has the life of a communicator, and the rules that NCCL's guide gives for using several.

// The releases of NCCL that change a rule, in its own numbering.
const (
	groupAbortRelease = 22200
	implicitRelease   = 22600 // of NCCL_LAUNCH_ORDER_IMPLICIT. In this one alone, communicators that do not block hang at random
	ownJobsRelease    = 22700 // before it, a call that is in progress uses its caller's thread-local state until it is joined
)

type communicator struct {
	*clique
	rank     int
	context  *context
	queued   []*op // those that have not been posted, oldest first
	graphs   []*graph
	captured map[lane]int // how many transfers

	blocking, implicit bool
	lax                bool        // it is exempt from the rules about other communicators
	job                func() bool // the call that is in progress, which reports whether it has ended
	caller             *thread     // of the last job, until that is joined
	finalized, aborted bool
}

// launch is an op of a communicator.
type launch struct {
	*op
	comm *communicator
}

func initRank(c *call) {
	c.forbidBesideCollectives()
	c.forbidUnjoinedJob()
	size, rank, id := c.args[0], c.args[1], int(binary.NativeEndian.Uint64(c.data))
	for i, word := range slices.Collect(slices.Chunk(c.data, 8)) {
		if c.cliques[id] == nil || int(binary.NativeEndian.Uint64(word)) != id+i {
			faultf("ncclGetUniqueId did not make this id")
		}
	}
	q := c.cliques[id]
	if q.ranks == nil {
		q.ranks = make([]*communicator, size)
	}
	comm := &communicator{
		clique: q, rank: rank, context: c.current(), captured: map[lane]int{},
		blocking: c.args[2] != 0, implicit: c.args[3] != 0 && c.nccl >= implicitRelease, lax: c.args[4] != 0,
	}
	if len(q.ranks) != size || slices.ContainsFunc(q.ranks, func(other *communicator) bool {
		return other != nil && (other.context.gpu == comm.context.gpu || other.rank == rank)
	}) {
		faultf("rank %d of %d on GPU %d clashes with another", rank, size, comm.context.gpu)
	}
	if !comm.blocking && c.nccl/100 == implicitRelease/100 {
		faultf("with this release, a communicator that does not block may hang")
	}
	q.ranks[rank], comm.context.gaveUp, c.value = comm, false, c.register(comm)
	c.start(comm, func() bool { return !slices.Contains(q.ranks, nil) })
}

// start does a job before the call returns, or else leaves it for ncclCommGetAsyncError to do.
func (c *call) start(comm *communicator, job func() (ended bool)) {
	if !comm.blocking {
		comm.job, comm.caller, c.unjoined, c.status = job, c.thread, true, inProgress
	} else if !c.await(timeout, job) {
		faultf("some rank never does the same, so this call would hang")
	}
}

func asyncError(c *call) {
	if comm := lookUp[*communicator](c.thread, c.args[0]); comm.job != nil {
		if c.await(queryTime, comm.job) {
			comm.job = nil
		} else {
			c.status = inProgress
		}
	}
}

// ready finds a communicator that has no call in progress.
func (t *thread) ready(handle int) *communicator {
	comm := lookUp[*communicator](t, handle)
	if comm.job != nil {
		faultf("the communicator's last call is still in progress")
	}
	comm.join()
	return comm
}

func (c *communicator) join() {
	if c.caller != nil {
		c.caller.unjoined, c.caller = false, nil
	}
}

func (t *thread) forbidUnjoinedJob() {
	if t.unjoined && t.nccl < ownJobsRelease {
		faultf("another communicator's job still has this thread's state")
	}
}

// order holds a launch to one order with the other communicators of its GPU. At worst, an implicit order runs them one at a time.
func (c *communicator) order(o *op) {
	if c.lax {
		return
	}
	last := c.context.lastLaunch
	if c.context.lastLaunch = (launch{o, c}); last.op == nil || last.comm.aborted || last.precedes(o) {
		return
	}
	if last.comm != c && !c.implicit {
		faultf("%s and %s are of two communicators, and neither a stream nor NCCL_LAUNCH_ORDER_IMPLICIT orders them", last.name, o.name)
	}
	o.behind = last.op
}

// forbidBesideCollectives is for a call that may wait for all the process's GPUs. A collective on another may be waiting for the caller,
// unless that has given up.
func (t *thread) forbidBesideCollectives() {
	for _, other := range t.contexts {
		if last := other.lastLaunch; other != t.current() && !t.current().gaveUp && last.op != nil && last.seenAt == 0 && !last.comm.aborted {
			faultf("this may wait for GPU %d of the same process, where %s is not known to have ended", other.gpu, last.name)
		}
	}
}

func finalize(c *call) {
	comm := c.ready(c.args[0])
	c.forbidUnjoinedJob()
	c.forbidGraphsOf(comm)
	comm.finalized = true
	c.start(comm, func() bool {
		return !slices.ContainsFunc(comm.ranks, func(peer *communicator) bool { return !peer.finalized && !peer.aborted })
	})
}

func destroyCommunicator(c *call) {
	comm := c.ready(c.args[0])
	if !comm.finalized {
		faultf("the communicator is not finalized, so nothing could interrupt this call")
	}
	c.forbidBesideCollectives()
	c.synchronise() // it frees memory
	delete(c.handles, c.args[0])
}

func abort(c *call) {
	comm := lookUp[*communicator](c.thread, c.args[0])
	c.forbidGraphsOf(comm)
	switch {
	case comm.blocking && c.nccl/100 != implicitRelease/100:
		faultf("only a communicator that does not block is safe to abort")
	case c.grouping > 0 && c.nccl < groupAbortRelease:
		faultf("this release aborts one communicator of a group at a time")
	}
	comm.join()
	comm.job, comm.aborted, comm.context.gaveUp = nil, true, true
	if delete(c.handles, c.args[0]); c.grouping > 0 {
		c.aborting = true
		return
	}
	for _, h := range c.handles {
		if other, ok := h.object.(*communicator); ok && other.context == comm.context && !other.lax && c.nccl >= groupAbortRelease {
			faultf("the GPU has other communicators: in turn their aborts may hang, and from several threads they are unsafe")
		}
	}
	c.synchronise() // it frees memory
}

func (t *thread) forbidGraphsOf(comm *communicator) {
	for _, h := range t.handles {
		if e, ok := h.object.(*executable); ok && slices.Contains(comm.graphs, e.graph) {
			faultf("a graph still has the communicator's work, so this call would hang")
		}
	}
}

func init() {
	define(map[string]func(*call){
		"ncclGetVersion": func(c *call) { c.value = c.nccl },
		"ncclGetUniqueId": func(c *call) {
			c.value = c.tick << 32
			c.cliques[c.value] = &clique{posted: map[lane][]*posting{}}
		},
		"ncclCommInitRankConfig": initRank,
		"ncclCommGetAsyncError":  asyncError,
		"ncclCommCount":          func(c *call) { c.value = len(c.ready(c.args[0]).ranks) },
		"ncclCommFinalize":       finalize,
		"ncclCommDestroy":        destroyCommunicator,
		"ncclCommAbort":          abort,
	})
}
