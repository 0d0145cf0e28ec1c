package mpi

import "github.com/dscc-dev/dscc/collective"

// A piece stays in the second-level cache from its arrival to its last copy, and a few rounds in flight hide the latency.
const (
	maxPiece   = 256 << 10
	minPiece   = 16 << 10
	roundPeers = 16 // with more, pieces shrink
	window     = 3
)

// mover moves the data of one rank's collectives in one group. A collective is one or two passes, and
// a pass is rounds, in each of which the rank sends and receives at most one piece for each other rank.
type mover struct {
	post  *post
	peers []int // by rank: its number in the World
	tags  []int // by rank: what it receives under
	self  int
	piece int
	add   collective.Adder

	passes      []pass // those that remain. The first is under way
	out, in     []stream
	rounds      [window]round
	begun, done int
}

type round struct {
	sent     [][]byte
	received [][]byte // by rank
	pending  int
}

// pass is a pattern of messages.
type pass int

const (
	reduce  pass = iota // each rank gets every term of its share, and combines them
	scatter             // each rank gets its share from the root
	gather              // each rank gives all the others its share
	shift
)

var passesOf = map[collective.Kind][]pass{
	collective.AllReduce:     {reduce, gather},
	collective.AllMax:        {reduce, gather},
	collective.Broadcast:     {scatter, gather},
	collective.ReduceScatter: {reduce},
	collective.AllGather:     {gather},
	collective.Shift:         {shift},
}

func newMover(p *post, peers []int, self, tag int, add collective.Adder) mover {
	n := len(peers)
	v := mover{
		post: p, peers: peers, tags: make([]int, n), self: self, add: add, out: make([]stream, n), in: make([]stream, n),
		piece: max(maxPiece/((n-1)/roundPeers+1)/minPiece, 1) * minPiece,
	}
	v.tags[self] = tag
	for i := range v.rounds {
		v.rounds[i].received = make([][]byte, n)
	}
	return v
}

// move takes a call as far as it can go, and reports whether that was the end. Until then it must get the same call.
func (v *mover) move(call *collective.Call) bool {
	if len(v.passes) == 0 {
		v.enter(call, passesOf[call.Kind])
	}
	for len(v.passes) > 0 {
		switch oldest := &v.rounds[v.done%window]; {
		case v.done < v.begun && oldest.pending == 0:
			v.endRound(call, oldest)
			v.done++
		case v.begun < v.done+window && v.unclaimed():
			v.beginRound(call, &v.rounds[v.begun%window])
			v.begun++
		case v.done < v.begun:
			return false
		default:
			v.enter(call, v.passes[1:])
		}
	}
	return true
}

// enter sets the streams for the first of some passes: out by the rank that it goes to, and in by the one
// that it comes from. But a gather has one out, and a reduction one in, under this rank's own number.
func (v *mover) enter(call *collective.Call, passes []pass) {
	n, self := len(v.peers), v.self
	for rank := range n {
		v.out[rank].reset()
		v.in[rank].reset()
	}
	if v.passes = passes; len(passes) == 0 {
		return
	}
	switch passes[0] {
	case reduce:
		for rank := range n {
			v.out[rank].addShare(call, rank, n)
		}
		if call.Kind.InPlace() {
			v.in[self].addShare(call, self, n)
		}
		for i, shard := range call.Out {
			used := len(v.out[self].parts[i])
			v.in[self].add(shard[:used])
			clear(shard[used:])
		}
	case scatter:
		for rank := range n {
			if self == call.Root && rank != self {
				v.out[rank].addShare(call, rank, n)
			}
		}
		if self != call.Root {
			v.in[call.Root].addShare(call, self, n)
		}
	case gather:
		for rank := range n {
			if gathers(call, self, rank) {
				v.in[rank].addShare(call, rank, n)
			}
		}
		if call.Kind.InPlace() {
			v.out[self].addShare(call, self, n)
		}
		for i := range call.Out {
			v.out[self].add(call.In[i][:len(v.in[self].parts[i])])
		}
	case shift:
		distance := call.Distance%n + n
		v.out[(self+distance)%n].add(call.In...)
		v.in[(self+2*n-distance)%n].add(call.Out...)
	}
}

// gathers reports whether a rank still lacks the share of an owner when the gather begins.
func gathers(call *collective.Call, rank, owner int) bool {
	return call.Kind == collective.AllGather || rank != owner && (call.Kind != collective.Broadcast || rank != call.Root)
}

func (v *mover) unclaimed() bool {
	for rank := range v.peers {
		if v.out[rank].left+v.in[rank].left > 0 {
			return true
		}
	}
	return false
}

func (v *mover) beginRound(call *collective.Call, r *round) {
	n, pass := len(v.peers), v.passes[0]
	var size int
	for rank, peer := range v.peers {
		if pass != reduce {
			size = v.in[rank].claim(v.piece)
		} else if rank == 0 {
			size = v.in[v.self].claim(v.piece)
		}
		if r.received[rank] = nil; size > 0 && rank != v.self {
			r.received[rank] = v.post.take(size)
			v.post.queue(transfer{data: r.received[rank], peer: peer, tag: v.tags[v.self], receives: true, pending: &r.pending})
		}
	}
	var piece []byte
	for i := range n {
		rank := (v.self + i) % n // so that the ranks do not all turn to the same one first
		if pass != gather || i == 0 {
			piece = v.pack(r, &v.out[rank])
		}
		switch {
		case piece == nil || pass == gather && !gathers(call, rank, v.self):
		case i == 0:
			r.received[rank] = piece
		default:
			v.post.queue(transfer{data: piece, peer: v.peers[rank], tag: v.tags[rank], pending: &r.pending})
		}
	}
}

// pack copies out the next piece of a stream, if there is one.
func (v *mover) pack(r *round, s *stream) []byte {
	size := s.claim(v.piece)
	if size == 0 {
		return nil
	}
	piece := v.post.take(size)
	s.read(piece)
	r.sent = append(r.sent, piece)
	return piece
}

func (v *mover) endRound(call *collective.Call, r *round) {
	if v.passes[0] == reduce && r.received[0] != nil {
		v.combine(call, r.received)
		v.in[v.self].write(r.received[0])
	}
	for rank, piece := range r.received {
		if v.passes[0] != reduce {
			v.in[rank].write(piece)
		}
		if piece != nil && rank != v.self {
			v.post.give(piece)
		}
	}
	for _, piece := range r.sent {
		v.post.give(piece)
	}
	r.sent = r.sent[:0]
}

// combine folds the terms into the first, in rank order.
func (v *mover) combine(call *collective.Call, terms [][]byte) {
	fold := v.add
	if call.Kind == collective.AllMax {
		fold = collective.Max
	} else if call.DType.IsFP8() {
		collective.SumFP8(call.DType, terms[0], len(terms), func(rank int) []byte { return terms[rank] })
		return
	}
	for _, term := range terms[1:] {
		fold(call.DType, terms[0], term)
	}
}
