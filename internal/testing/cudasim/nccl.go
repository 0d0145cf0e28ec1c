//go:build cuda

package main

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// clique is the ranks of one communicator. Nothing is buffered: a transfer ends only when its peers have reached theirs.
type clique struct {
	ranks []*communicator
	// posted has the transfers that streams have reached: collectives by rank, sends and receives by rank and peer.
	posted map[lane][]*posting
}

type lane struct {
	function   string // empty for collectives
	rank, peer int
}

type communicator struct {
	*clique
	rank, gpu int
	queued    []*op // those that have not been posted, oldest first
	graphs    []*graph
	aborted   bool
}

// transfer is one call of a collective, a send or a receive.
type transfer struct {
	signature
	comm    *communicator
	stream  *stream
	in, out region
}

// signature is what the ranks must agree on.
type signature struct {
	function, op string
	dtype        ir.DType
	count, peer  int // or root
}

type posting struct {
	*transfer
	by   *op
	done bool
}

func initRank(c *call) {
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
	comm := &communicator{clique: q, rank: rank, gpu: c.current().gpu}
	if len(q.ranks) != size || slices.ContainsFunc(q.ranks, func(other *communicator) bool {
		return other != nil && (other.gpu == comm.gpu || other.rank == rank)
	}) {
		faultf("rank %d of %d on GPU %d clashes with another", rank, size, comm.gpu)
	}
	if q.ranks[rank] = comm; !c.await(timeout, func() bool { return !slices.Contains(q.ranks, nil) }) {
		faultf("some ranks never join, so this call would hang")
	}
	c.value = c.register(comm)
}

func closeCommunicator(c *call) {
	comm := lookUp[*communicator](c.thread, c.args[0])
	for _, h := range c.handles {
		if e, ok := h.object.(*executable); ok && slices.Contains(comm.graphs, e.graph) {
			faultf("a graph still has the communicator's work, so this call would hang")
		}
	}
	comm.aborted = c.function == "ncclCommAbort"
	c.synchronise() // either call frees memory
	delete(c.handles, c.args[0])
}

func startTransfer(c *call) {
	t := &transfer{stream: c.stream(), comm: lookUp[*communicator](c.thread, c.args[1])}
	t.signature = signature{function: c.function, op: letters(c.args[6]), count: c.args[4], peer: c.args[7]}
	ranks := len(t.comm.ranks)
	if err := t.dtype.UnmarshalText([]byte(letters(c.args[5]))); err != nil || t.op == "" || t.peer < 0 || t.peer >= ranks {
		faultf("the type, the operator or the peer of %+v is wrong, or not modelled", t.signature)
	}
	root := 0
	if t.comm.rank == t.peer {
		root = 1
	}
	counts := map[string][2]int{ // of the input and the output
		"ncclAllReduce": {1, 1}, "ncclReduceScatter": {ranks, 1}, "ncclAllGather": {1, ranks},
		"ncclReduce": {1, root}, "ncclBroadcast": {root, 1}, "ncclSend": {1, 0}, "ncclRecv": {0, 1},
	}[t.function]
	for i, r := range []*region{&t.in, &t.out} {
		if size := counts[i] * t.count * t.dtype.Size(); size > 0 {
			*r = c.find(c.args[2+i], size, false)
		}
	}
	if c.grouped = append(c.grouped, t); c.grouping == 0 {
		c.launchGroup()
	}
}

// launchGroup queues one op for the thread's transfers.
func (t *thread) launchGroup() {
	transfers := t.grouped
	if t.grouped = nil; len(transfers) == 0 {
		return
	}
	comm, s := transfers[0].comm, transfers[0].stream
	if slices.ContainsFunc(transfers, func(other *transfer) bool { return other.comm != comm || other.stream != s }) {
		faultf("a group of several communicators or streams is not modelled")
	}
	if s.shadow != nil {
		comm.graphs = append(comm.graphs, s.shadow.graph)
	}
	postings := map[*op][]*posting{}
	t.queue(s, task{
		name:   fmt.Sprintf("rank %d's %s", comm.rank, transfers[0].function),
		queued: func(o *op) { comm.queued = append(comm.queued, o) },
		run: func(o *op) bool {
			if postings[o] == nil && !comm.aborted {
				postings[o] = comm.post(o, transfers)
			}
			return comm.aborted || comm.complete(postings[o])
		},
	})
}

func (c *communicator) post(o *op, transfers []*transfer) (postings []*posting) {
	c.queued = slices.DeleteFunc(c.queued, func(other *op) bool { return other == o })
	for _, t := range transfers {
		p, key := &posting{transfer: t, by: o}, lane{rank: c.rank}
		if t.function == "ncclSend" || t.function == "ncclRecv" {
			key = lane{t.function, c.rank, t.peer}
		}
		postings, c.posted[key] = append(postings, p), append(c.posted[key], p)
	}
	return postings
}

// complete brings the other ranks as far as some postings need them, and reports whether that was enough.
func (c *communicator) complete(postings []*posting) bool {
	for progress := true; progress; {
		if c.match(); !slices.ContainsFunc(postings, func(p *posting) bool { return !p.done }) {
			return true
		}
		progress = false
		for _, peer := range c.ranks {
			if n := len(peer.queued); n > 0 && peer != c && !peer.aborted {
				peer.queued[0].advance()
				progress = progress || len(peer.queued) < n
			}
		}
	}
	return false
}

// match carries out every transfer whose ranks have all posted it.
func (q *clique) match() {
	var everyone []lane
	for rank := range q.ranks {
		everyone = append(everyone, lane{rank: rank})
		for peer := range q.ranks {
			for pair := range q.meetings(lane{"ncclSend", rank, peer}, lane{"ncclRecv", peer, rank}) {
				if send, recv := pair[0], pair[1]; send.dtype != recv.dtype || send.count != recv.count {
					faultf("%+v meets %+v", send.signature, recv.signature)
				}
				copy(pair[1].out.use(pair[1].by, true), pair[0].in.use(pair[0].by, false))
			}
		}
	}
	for all := range q.meetings(everyone...) {
		carry(all)
	}
}

// meetings takes the first posting of each of some lanes, for as long as all have one.
func (q *clique) meetings(lanes ...lane) func(func([]*posting) bool) {
	return func(yield func([]*posting) bool) {
		for !slices.ContainsFunc(lanes, func(l lane) bool { return len(q.posted[l]) == 0 || q.ranks[l.rank].aborted }) {
			var met []*posting
			for _, l := range lanes {
				q.posted[l][0].done = true
				met, q.posted[l] = append(met, q.posted[l][0]), q.posted[l][1:]
			}
			if !yield(met) {
				return
			}
		}
	}
}

// carry does a collective. It adds from the last rank to the first, since NCCL promises no order.
func carry(all []*posting) {
	var result []byte
	for _, p := range slices.Backward(all) {
		if p.signature != all[0].signature {
			faultf("%+v meets %+v", p.signature, all[0].signature)
		}
		switch in := p.in.use(p.by, false); {
		case result == nil || p.function == "ncclAllGather" || p.function == "ncclBroadcast":
			result = slices.Concat(in, result)
		case p.op == "sum":
			collective.Add(p.dtype, result, in)
		default:
			raise(p.dtype, result, in)
		}
	}
	for rank, p := range all {
		out, part := p.out.use(p.by, true), result
		if p.function == "ncclReduceScatter" {
			part = result[rank*len(out):]
		}
		copy(out, part)
	}
}

// raise is a maximum in which a NaN loses, as it does in C's fmax.
func raise(dtype ir.DType, dst, src []byte) {
	best, other := ir.Tensor{Type: ir.Type{DType: dtype}, Data: dst}, ir.Tensor{Type: ir.Type{DType: dtype}, Data: src}
	for i := range len(dst) / dtype.Size() {
		if math.IsNaN(best.Float(i)) {
			copy(best.Element(i), other.Element(i))
		} else if !math.IsNaN(other.Float(i)) {
			collective.Max(dtype, best.Element(i), other.Element(i))
		}
	}
}

func init() {
	define(map[string]func(*call){
		"ncclGetUniqueId": func(c *call) {
			c.value = c.tick << 32
			c.cliques[c.value] = &clique{posted: map[lane][]*posting{}}
		},
		"ncclCommInitRank":      initRank,
		"ncclCommGetAsyncError": func(c *call) { lookUp[*communicator](c.thread, c.args[0]) },
		"ncclCommDestroy":       closeCommunicator,
		"ncclCommAbort":         closeCommunicator,
		"ncclGroupStart":        func(c *call) { c.grouping++ },
		"ncclGroupEnd": func(c *call) {
			if c.grouping--; c.grouping == 0 {
				c.launchGroup()
			}
		},
	})
	for _, name := range []string{"AllReduce", "ReduceScatter", "Reduce", "AllGather", "Broadcast", "Send", "Recv"} {
		functions["nccl"+name] = startTransfer
	}
}
