package mpi

import (
	"encoding/binary"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// pass is one of MPI's collectives, repeated until it has carried some streams.
type pass int

const (
	agree       pass = iota // on the call's signature
	checkCounts             // of a ragged all-to-all: see [checksumOfCounts]
	reduce
	reduceShares // MPI adds the terms of each rank's share
	addShares    // each rank gets every term of its share, and adds them in rank order
	gather
	broadcast
	tradeBlocks
	tradeRagged
)

var operationOf = [...]operation{
	agree: allReduce, checkCounts: allReduce, reduce: allReduce, reduceShares: reduceScatter, addShares: allToAll,
	gather: allGather, broadcast: bcast, tradeBlocks: allToAll, tradeRagged: allToAllV,
}

// appendPasses adds those that carry out a call, once the ranks have agreed on it.
func appendPasses(passes []pass, call *collective.Call, inRankOrder bool) []pass {
	switch kind := call.Kind; {
	case len(call.In) == 0: // a barrier
		return passes
	case kind == collective.AllReduce && inRankOrder:
		return append(passes, addShares, gather)
	case kind == collective.ReduceScatter && inRankOrder:
		return append(passes, addShares)
	case kind == collective.AllReduce, kind == collective.AllMax:
		return append(passes, reduce)
	case kind == collective.ReduceScatter:
		return append(passes, reduceShares)
	case kind == collective.AllGather:
		return append(passes, gather)
	case kind == collective.Broadcast:
		return append(passes, broadcast)
	case kind == collective.Shift:
		return append(passes, tradeRagged)
	case call.Ragged():
		return append(passes, checkCounts, tradeRagged)
	}
	return append(passes, tradeBlocks)
}

// inRankOrder reports whether a call is a sum that dscc adds itself. An integer sum is the same in any order, and MPI has no floats of under 32 bits.
func (v *mover) inRankOrder(call *collective.Call) bool {
	switch {
	case call.Kind != collective.AllReduce && call.Kind != collective.ReduceScatter, !call.DType.IsFloat():
		return false
	case call.DType == ir.F32, call.DType == ir.F64:
		return v.ranks <= v.orderedRanks
	}
	return true
}

// openStreams says what a pass sends and receives. Where MPI takes a block for each rank there is a stream for each, and otherwise one.
func (v *mover) openStreams(call *collective.Call, p pass) {
	n, self := v.ranks, v.self
	outs, ins := operationOf[p].blocks(n)
	v.out, v.in = v.out[:outs], v.in[:ins]
	switch p {
	case agree:
		v.out[0].add(v.ballot[:])
		v.in[0].add(v.ballot[:])
	case checkCounts:
		binary.LittleEndian.PutUint64(v.checksum[:], checksumOfCounts(call, self, n))
		v.out[0].add(v.checksum[:])
		v.in[0].add(v.checksum[:])
	case reduce:
		v.out[0].add(call.In...)
		v.in[0].add(call.In...)
	case reduceShares, addShares:
		for rank := range n {
			v.out[rank].addShare(call, rank, n)
		}
		v.in = v.in[:1]
		if call.Kind.InPlace() {
			v.in[0].addShare(call, self, n)
		}
		for i, shard := range call.Out {
			used := len(v.out[self].parts[i])
			v.in[0].add(shard[:used])
			v.clear(shard[used:])
		}
	case gather:
		for rank := range n {
			v.in[rank].addShare(call, rank, n)
		}
		if call.Kind.InPlace() {
			v.out[0].addShare(call, self, n)
		}
		for i := range call.Out {
			v.out[0].add(call.In[i][:len(v.in[self].parts[i])])
		}
	case broadcast:
		if self == call.Root {
			v.out[0].add(call.In...)
		} else {
			v.in[0].add(call.In...)
		}
	case tradeBlocks, tradeRagged:
		v.openTrade(call)
	}
}

func (v *mover) openTrade(call *collective.Call) {
	n := v.ranks
	if call.Kind == collective.Shift {
		distance := call.Distance%n + n
		v.out[(v.self+distance)%n].add(call.In...)
		v.in[(v.self+2*n-distance)%n].add(call.Out...)
		return
	}
	for i := range call.In {
		for rank, block := range call.Sends(i, n) {
			v.out[rank].add(block.Of(call.In[i]))
		}
		for rank, block := range call.Receives(i, n) {
			v.in[rank].add(block.Of(call.Out[i]))
		}
	}
	v.clear(call.Unused())
}

func (v *mover) clear(memory []byte) {
	if !v.dry {
		clear(memory)
	}
}
