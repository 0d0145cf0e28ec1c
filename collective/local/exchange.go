package local

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/collective"
)

// exchange is one collective: the ranks' calls, and how far it has got.
type exchange struct {
	group   *group
	handle  collective.Handle
	calls   []collective.Call // by rank
	pending []bool            // by rank: it has started, and has yet to see the end
	first   int               // the rank that started first, whose call the others must match
	joined  int

	last      chunk // the one most recently claimed
	unclaimed int   // bytes of chunks that nobody has taken
	remaining int   // bytes of chunks not yet done, claimed or not
}

func (x *exchange) ready() bool    { return x.joined == len(x.calls) }
func (x *exchange) finished() bool { return x.ready() && x.remaining == 0 }

func (x *exchange) join(rank int, call *collective.Call) error {
	names := x.group.names
	if x.joined == 0 || call.Ragged() { // each rank has counts of its own
		if err := call.Check(len(names)); err != nil {
			return fmt.Errorf("rank %d, in collective %d of ranks %v: %w", names[rank], x.handle, names, err)
		}
	}
	if x.joined == 0 {
		for _, piece := range pieces(call) {
			x.unclaimed += len(piece) * owners(call, len(names))
		}
		x.first, x.remaining = rank, x.unclaimed
	} else if what, theirs, ours := difference(&x.calls[x.first], call); what != "" {
		return fmt.Errorf("%w: in collective %d of ranks %v, %s is %v on rank %d and %v on rank %d",
			collective.ErrMismatch, x.handle, names, what, theirs, names[x.first], ours, names[rank])
	}
	x.calls[rank], x.pending[rank] = *call, true
	if x.joined++; x.ready() && call.Ragged() {
		return x.checkCounts()
	}
	return nil
}

// checkCounts makes sure that each rank of a ragged all-to-all expects as many rows as it is sent.
func (x *exchange) checkCounts() error {
	names := x.group.names
	for from := range x.calls {
		for to := range x.calls {
			if sent, expected := x.calls[from].RowsTo(to), x.calls[to].RowsFrom(from); sent != expected {
				return fmt.Errorf("%w: in collective %d of ranks %v, rank %d sends %d rows to rank %d, which expects %d",
					collective.ErrMismatch, x.handle, names, names[from], sent, names[to], expected)
			}
		}
	}
	return nil
}

// detach swaps a rank's buffers for copies, so that x can finish without it. x must not be ready.
func (x *exchange) detach(rank int) {
	call := &x.calls[rank]
	call.In, call.Out, x.pending[rank] = cloneAll(call.In), cloneAll(call.Out), false
	call.Sent, call.Received = slices.Clone(call.Sent), slices.Clone(call.Received)
}

func cloneAll(buffers [][]byte) [][]byte {
	clones := make([][]byte, len(buffers))
	for i, b := range buffers {
		clones[i] = slices.Clone(b)
	}
	return clones
}

// claim takes the next chunk. There must be one.
func (x *exchange) claim() chunk {
	call, c := &x.calls[0], &x.last
	for c.end == len(pieces(call)[c.buffer]) {
		c.end = 0
		if c.owner++; c.owner == owners(call, len(x.calls)) {
			c.buffer, c.owner = c.buffer+1, 0
		}
	}
	c.begin, c.end = c.end, min(c.end+chunkBytes, len(pieces(call)[c.buffer]))
	x.unclaimed -= c.end - c.begin
	return *c
}
