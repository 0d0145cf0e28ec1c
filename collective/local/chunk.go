package local

import (
	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// chunkBytes keeps a partial sum in the second-level cache from its first addition to its last copy.
const chunkBytes = 64 << 10

// chunk is a unit of work: a run of bytes in one of its owner's pieces, and all that is to be done
// with the same elements on the other ranks.
type chunk struct{ buffer, owner, begin, end int }

// pieces are the buffers that are cut into chunks: the shards, if the kind has any, and what an all-to-all fills.
func pieces(call *collective.Call) [][]byte {
	if call.Kind == collective.ReduceScatter || call.Kind == collective.AllToAll {
		return call.Out
	}
	return call.In
}

// owners is the number of ranks whose pieces are cut. Rank 0's stand for all if all end up the same.
func owners(call *collective.Call, ranks int) int {
	if call.Kind.InPlace() {
		return 1
	}
	return ranks
}

// move needs no lock: no two chunks write the same bytes, and the calls are fixed once all have joined.
func (c chunk) move(calls []collective.Call, add collective.Adder) {
	own := &calls[c.owner]
	piece := c.of(pieces(own))
	switch own.Kind {
	case collective.AllReduce:
		sum(own.DType, piece, len(calls), func(rank int) []byte { return c.of(calls[rank].In) }, add)
		c.spread(calls, 0)
	case collective.AllMax:
		for _, other := range calls[1:] {
			collective.Max(own.DType, piece, c.of(other.In))
		}
		c.spread(calls, 0)
	case collective.Broadcast:
		c.spread(calls, own.Root)
	case collective.ReduceScatter:
		term := func(rank int) []byte { return c.within(calls[rank].In, own.Out) }
		n := copy(piece, term(0))
		clear(piece[n:])
		sum(own.DType, piece[:n], len(calls), term, add)
	case collective.AllGather:
		for _, other := range calls {
			copy(c.within(other.Out, own.In), piece)
		}
	case collective.Shift:
		n := len(calls)
		copy(c.of(calls[(c.owner+own.Distance%n+n)%n].Out), piece)
	case collective.AllToAll:
		c.collect(calls)
	}
}

// collect fills a chunk of an all-to-all's output from the blocks that reach into it, and with zeros past the last.
func (c chunk) collect(calls []collective.Call) {
	out, at := calls[c.owner].Out[c.buffer], c.begin
	for from, block := range calls[c.owner].Receives(c.buffer, len(calls)) {
		if end := min(block.End, c.end); at < end {
			at += copy(out[at:end], c.sentBy(&calls[from], len(calls))[at-block.Begin:])
		}
	}
	clear(out[at:c.end])
}

// sentBy is the block of an all-to-all that another rank has for the chunk's owner.
func (c chunk) sentBy(call *collective.Call, ranks int) []byte {
	for to, block := range call.Sends(c.buffer, ranks) {
		if to == c.owner {
			return block.Of(call.In[c.buffer])
		}
	}
	return nil
}

// sum adds the other ranks' terms to total, which holds rank 0's.
func sum(dtype ir.DType, total []byte, ranks int, term func(rank int) []byte, add collective.Adder) {
	if dtype.IsFP8() {
		collective.SumFP8(dtype, total, ranks, term)
		return
	}
	for rank := 1; rank < ranks; rank++ {
		add(dtype, total, term(rank))
	}
}

// spread copies a chunk of one rank's input to every other's.
func (c chunk) spread(calls []collective.Call, from int) {
	for rank := range calls {
		if rank != from {
			copy(c.of(calls[rank].In), c.of(calls[from].In))
		}
	}
}

func (c chunk) of(buffers [][]byte) []byte { return buffers[c.buffer][c.begin:c.end] }

// within is where a chunk of a shard lies in the whole, less whatever is past the end.
func (c chunk) within(wholes, shards [][]byte) []byte {
	whole, base := wholes[c.buffer], c.owner*len(shards[c.buffer])
	return whole[min(base+c.begin, len(whole)):min(base+c.end, len(whole))]
}
