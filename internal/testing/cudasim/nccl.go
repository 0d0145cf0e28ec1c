//go:build cuda

package main

import (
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

// transfer is one call of a collective, a send or a receive.
type transfer struct {
	signature
	comm    *communicator
	stream  *stream
	in, out region
	capture int // how many of its lane had been captured by the end of it, or 0 if it was not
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

func startTransfer(c *call) {
	t := &transfer{stream: c.stream(), comm: c.ready(c.args[1])}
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
		c.endGroup()
	}
}

// endGroup queues one op for the thread's transfers.
func (c *call) endGroup() {
	transfers := c.grouped
	if c.grouped = nil; c.aborting {
		c.aborting = false
		c.synchronise()
	}
	if len(transfers) == 0 {
		return
	}
	c.forbidUnjoinedJob()
	comm, s := transfers[0].comm, transfers[0].stream
	for _, t := range transfers {
		if t.comm != comm || t.stream != s {
			faultf("a group of several communicators or streams is not modelled")
		} else if s.shadow != nil {
			comm.captured[t.lane()]++
			t.capture = comm.captured[t.lane()]
		}
	}
	if s.shadow != nil {
		comm.graphs = append(comm.graphs, s.shadow.graph)
	}
	postings := map[*op][]*posting{}
	k := task{
		name: fmt.Sprintf("rank %d's %s", comm.rank, transfers[0].function),
		queued: func(o *op) {
			comm.order(o)
			comm.queued = append(comm.queued, o)
		},
		run: func(o *op) bool {
			if postings[o] == nil && !comm.aborted {
				postings[o] = comm.post(o, transfers)
			}
			return comm.aborted || comm.complete(postings[o])
		},
	}
	s.expects = comm
	c.start(comm, func() bool {
		c.queue(s, k)
		return true
	})
}

func (t *transfer) lane() lane {
	if t.function == "ncclSend" || t.function == "ncclRecv" {
		return lane{t.function, t.comm.rank, t.peer}
	}
	return lane{rank: t.comm.rank}
}

func (c *communicator) post(o *op, transfers []*transfer) (postings []*posting) {
	c.queued = slices.DeleteFunc(c.queued, func(other *op) bool { return other == o })
	for _, t := range transfers {
		p := &posting{transfer: t, by: o}
		postings, c.posted[t.lane()] = append(postings, p), append(c.posted[t.lane()], p)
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
					faultf("rank %d sends %d of %v, and rank %d receives %d of %v", rank, send.count, send.dtype, peer, recv.count, recv.dtype)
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
			if i := slices.IndexFunc(met, func(p *posting) bool { return p.capture != met[0].capture }); i >= 0 {
				faultf("%s, of capture %d, meets %s, of capture %d (0 is none): graphs must pair up", met[0].by.name, met[0].capture, met[i].by.name, met[i].capture)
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
		"ncclGroupStart": func(c *call) { c.grouping++ },
		"ncclGroupEnd": func(c *call) {
			if c.grouping--; c.grouping == 0 {
				c.endGroup()
			}
		},
	})
	for _, name := range []string{"AllReduce", "ReduceScatter", "Reduce", "AllGather", "Broadcast", "Send", "Recv"} {
		functions["nccl"+name] = startTransfer
	}
}
