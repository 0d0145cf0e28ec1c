package mpi

import (
	"errors"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// A piece stays in the second-level cache from its arrival to its last copy, and a few rounds in flight hide the latency.
const (
	maxPiece   = 256 << 10
	minPiece   = 16 << 10
	roundPeers = 16 // with more, pieces shrink
	window     = 3
)

// mover moves the data of one rank's collectives in one group. A collective is a few passes, and a pass is rounds.
// A round is one call of MPI, on at most a piece for each rank. Every rank makes the same calls in the same order.
type mover struct {
	post         *post
	comm         communicator
	self, ranks  int
	piece        int
	orderedRanks int
	add          collective.Adder

	passes   []pass // of the call that is under way
	at       int    // among them
	ballot   ballot
	checksum [widest]byte
	counts   []byte // a copy of a ragged call's, which outlasts the caller's memory

	dry      bool // the callers have their memory back, so rounds carry rubbish
	resigned bool
	over     bool // no rank will make another call of MPI in the group

	out, in         []stream
	offset, longest int // how far the rounds that have begun reach into the streams, and how far they must
	rounds          [window]round
	begun, done     int
}

type round struct {
	request
	pending int
}

func newMover(w *World, comm communicator, self int, add collective.Adder) mover {
	n := len(comm.names)
	v := mover{
		post: &w.post, comm: comm, self: self, ranks: n, orderedRanks: w.orderedRanks, add: add,
		piece: max(maxPiece/((n-1)/roundPeers+1)/minPiece, 1) * minPiece,
		out:   make([]stream, n), in: make([]stream, n),
	}
	for i := range v.rounds {
		v.rounds[i].layout = layout{make([]int32, n), make([]int32, n), make([]int32, n)}
	}
	return v
}

// agreed reports whether every rank is known to have started the call that is under way.
func (v *mover) agreed() bool { return v.at > 0 }

// move takes a call as far as it can go, and reports whether that was the end. Until then it must get the same call.
func (v *mover) move(call *collective.Call) (ended bool, err error) {
	if len(v.passes) == 0 {
		if call.Ragged() {
			v.counts = append(append(v.counts[:0], call.Sent...), call.Received...)
			call.Sent, call.Received = v.counts[:len(call.Sent)], v.counts[len(call.Sent):]
		}
		v.ballot.cast(call, v.orderedRanks, v.comm.names[v.self])
		v.passes = appendPasses(append(v.passes, agree), call, v.inRankOrder(call))
		v.enter(call)
	}
	for len(v.passes) > 0 {
		switch oldest := &v.rounds[v.done%window]; {
		case v.done < v.begun && oldest.pending == 0:
			v.endRound(call, oldest)
			v.done++
		case v.begun < v.done+window && v.offset < v.longest:
			v.beginRound(call, &v.rounds[v.begun%window])
			v.begun++
		case v.done < v.begun:
			return false, nil
		default:
			if err := v.endPass(call); err != nil {
				v.over = true // every rank finds the same
				return false, err
			}
		}
	}
	return true, nil
}

// windDown ends what a failure has left in MPI, which cannot cancel a collective, and reports whether it has. Each rank goes through
// the motions of the call that it was in, if any, and then resigns. Every ballot that is still open thus finds its match.
func (v *mover) windDown(open []collective.Call) bool {
	if v.dry = true; !v.over && !v.resigned && len(v.passes) > 0 {
		if ended, _ := v.move(&open[0]); !ended {
			return v.over
		}
	}
	if v.resigned = true; !v.over {
		ended, _ := v.move(&resignation)
		v.over = v.over || ended
	}
	return v.over
}

func (v *mover) enter(call *collective.Call) {
	p := v.passes[v.at]
	v.openStreams(call, p)
	v.offset, v.longest = 0, 0
	if p == tradeRagged { // two other ranks may have more to trade than this one has
		v.longest = v.ballot.longestBlock()
	}
	for _, streams := range [...][]stream{v.out, v.in} {
		for i := range streams {
			v.longest = max(v.longest, streams[i].size)
		}
	}
}

// endPass goes on to the next, unless this one has found that the ranks disagree.
func (v *mover) endPass(call *collective.Call) (err error) {
	for _, streams := range [...][]stream{v.out, v.in} {
		for i := range streams {
			streams[i].reset()
		}
	}
	switch v.passes[v.at] {
	case agree:
		err = v.ballot.dissent()
	case checkCounts:
		if v.checksum != [widest]byte{} {
			err = errors.New("some rank is sent another number of rows than it expects")
		}
	}
	if err != nil {
		return err
	}
	if v.at++; v.at < len(v.passes) {
		v.enter(call)
	} else {
		v.passes, v.at = v.passes[:0], 0
	}
	return nil
}

// copies reports whether a pass may touch its streams. The first two are on the mover's own memory.
func (v *mover) copies(p pass) bool { return !v.dry || p == agree || p == checkCounts }

// beginRound copies the next block of each stream to where MPI may see it. The blocks are all of one size, so that of a shorter stream ends in rubbish.
func (v *mover) beginRound(call *collective.Call, r *round) {
	p := v.passes[v.at]
	op := operationOf[p]
	outs, ins := op.blocks(v.ranks)
	block := min(v.longest-v.offset, v.piece*v.ranks/max(outs, ins))
	r.request = request{op: op, comm: &v.comm, block: block, peer: call.Root, layout: r.layout, pending: &r.pending}
	if r.data = v.post.take(outs * block); op == bcast {
		r.result = r.data
	} else {
		r.result = v.post.take(ins * block)
	}
	for i := 0; i < len(v.out) && v.copies(p); i++ {
		v.out[i].read(r.data[i*block:][:block])
	}
	switch {
	case p == agree:
		r.reduction = reduction{max: true, size: widest}
	case p == checkCounts:
		r.reduction = reduction{size: widest}
	case p == reduce && call.Kind == collective.AllMax:
		if r.reduction = (reduction{max: true, size: call.DType.Size()}); call.DType.IsFloat() {
			toKeys(call.DType, r.data)
		}
	case p == reduce, p == reduceShares:
		r.reduction = reduction{float: call.DType.IsFloat(), size: call.DType.Size()}
	case p == tradeRagged:
		for rank := range v.ranks {
			r.offsets[rank], r.sent[rank], r.received[rank] = int32(rank*block), int32(v.out[rank].within(v.offset, block)), int32(v.in[rank].within(v.offset, block))
		}
	}
	v.offset += block
	v.post.queue(r.request)
}

func (v *mover) endRound(call *collective.Call, r *round) {
	p := v.passes[v.at]
	switch {
	case v.dry: // the adder may be gone too
	case p == addShares:
		v.addBlocks(call.DType, r.result, r.block)
	case p == reduce && r.max && call.DType.IsFloat():
		flipNegatives(call.DType, r.result)
	}
	for i := 0; i < len(v.in) && v.copies(p); i++ {
		v.in[i].write(r.result[i*r.block:][:r.block])
	}
	if v.post.give(r.data); r.op != bcast {
		v.post.give(r.result)
	}
}

// addBlocks adds the others to the first, in rank order.
func (v *mover) addBlocks(dtype ir.DType, blocks []byte, size int) {
	term := func(rank int) []byte { return blocks[rank*size:][:size] }
	if dtype.IsFP8() {
		collective.SumFP8(dtype, term(0), v.ranks, term)
		return
	}
	for rank := 1; rank < v.ranks; rank++ {
		v.add(dtype, term(0), term(rank))
	}
}
