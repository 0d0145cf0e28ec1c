package conformance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

var errFull = errors.New("disk full")

func malformedCall(r *rank) {
	call := r.sum(ints(1))
	call.Kind = collective.AllGather
	r.wantError(r.do(r.Group, call), nil, "needs 1 outputs, not 0")
}

// oneRowEach is a ragged all-to-all that sends one row to each rank, and has room for two from each.
func (r *rank) oneRowEach() *collective.Call {
	ones := func() []byte { return slices.Repeat(ints(1), r.Size()) }
	return &collective.Call{
		Kind: collective.AllToAll, DType: ir.I32, In: [][]byte{r.place(ones())}, Out: [][]byte{r.place(append(ones(), ones()...))},
		Rows: collective.Rows{RowBytes: ir.I32.Size(), Sent: ones(), Received: ones()},
	}
}

func tooManyRows(r *rank) {
	call := r.oneRowEach()
	call.Sent[0]++
	r.wantError(r.do(r.Group, call), nil, fmt.Sprintf("%d rows are sent, and the buffer holds %d", r.Size()+1, r.Size()))
}

func otherCount(r *rank) {
	call := r.oneRowEach()
	if r.last() {
		call.Received[0]++
	}
	r.wantError(r.do(r.Group, call), collective.ErrMismatch, "expects")
}

func badSubgroup(r *rank) {
	_, err := r.Subgroup([]int{r.Rank(), r.Size()})
	r.wantError(err, nil, fmt.Sprint("no rank ", r.Size()))
}

func secondWait(r *rank) {
	if r.Rank() == 0 {
		alone := r.subgroup(r.Group, 0)
		h, err := alone.Start(r.sum(ints(1)))
		r.check(errors.Join(err, alone.Wait(r.ctx, h)))
		r.wantError(alone.Wait(r.ctx, h), nil, "")
	}
}

func afterClose(r *rank) {
	alone := r.subgroup(r.Group, r.Rank())
	r.check(r.Close())
	r.wantError(r.do(r.Group, r.sum(ints(1))), collective.ErrAborted, "")
	r.wantError(r.do(alone, r.sum(ints(1))), collective.ErrAborted, "")
}

// withoutLastRank has rank 0 wait for a collective that the last rank never starts, and checks how that ends.
func (r *rank) withoutLastRank(wait func(collective.Group, collective.Handle) error) {
	var pair collective.Group
	if r.Rank() == 0 || r.last() {
		pair = r.subgroup(r.Group, 0, r.Size()-1)
	}
	over := r.newFlag()
	if r.Rank() != 0 {
		r.check(over.named(r.Rank()).raise())
		if r.last() {
			r.await(over)
			r.check(over.named(-1).raise())
		}
		return
	}
	for rank := 1; rank < r.Size(); rank++ {
		r.await(over.named(rank))
	}
	h, err := pair.Start(r.sum(ints(1)))
	r.check(err)
	err = wait(pair, h)
	r.wantError(err, collective.ErrAborted, errFull.Error())
	if r.wantError(err, errFull, ""); !r.transport.Deaf {
		r.wantError(err, nil, fmt.Sprintf("ranks [%d] had not started", r.Size()-1))
	}
	r.check(over.raise())
	r.await(over.named(-1))
}

func (f flag) named(n int) flag { return flag(fmt.Sprint(f, n)) }

func contextEnds(r *rank) {
	r.withoutLastRank(func(g collective.Group, h collective.Handle) error {
		ctx, cancel := context.WithTimeoutCause(r.ctx, 10*time.Millisecond, errFull)
		defer cancel()
		return g.Wait(ctx, h)
	})
}

func abortDuringWait(r *rank) {
	r.withoutLastRank(func(g collective.Group, h collective.Handle) error {
		defer time.AfterFunc(10*time.Millisecond, func() { r.Abort(errFull) }).Stop()
		return g.Wait(r.ctx, h)
	})
}

func abortSpreads(r *rank) {
	if r.last() {
		r.subgroup(r.Group, r.Rank()).Abort(errFull)
	}
	r.wantError(r.do(r.Group, r.sum(ints(1))), collective.ErrAborted, fmt.Sprintf("by rank %d: %v", r.Size()-1, errFull))
}

func abortFreesBuffers(r *rank) {
	call := r.sum(slices.Repeat(ints(1), 1<<18))
	var err error
	for n := 0; err == nil; n++ {
		var h collective.Handle
		if h, err = r.Start(call); err == nil {
			if n == 1 && r.last() {
				r.Abort(errFull)
			}
			err = r.Wait(r.ctx, h)
		}
	}
	r.wantError(err, collective.ErrAborted, errFull.Error())
	r.scribble(call.In[0])
	before := slices.Clone(r.fetch(call.In[0]))
	time.Sleep(10 * time.Millisecond)
	r.wantBytes("an aborted all_reduce, which went on writing", call.In[0], before)
}

func leaving(r *rank) {
	if r.Rank() == 0 {
		r.wantError(r.do(r.subgroup(r.Group, 0, r.Size()-1), r.sum(ints(1))), collective.ErrAborted, fmt.Sprintf("by rank %d: it has left", r.Size()-1))
	}
}

func otherType(r *rank) {
	r.mismatch("the element type", func(call *collective.Call) { call.DType = ir.F32 })
}

func otherSize(r *rank) {
	r.mismatch("size in bytes", func(call *collective.Call) { call.In[0] = call.In[0][:4] })
}

func (r *rank) mismatch(phrase string, change func(*collective.Call)) {
	call := r.sum(ints(1, 2))
	if r.last() {
		change(call)
	}
	r.wantError(r.do(r.Group, call), collective.ErrMismatch, phrase)
}
