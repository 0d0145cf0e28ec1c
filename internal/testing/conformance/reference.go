package conformance

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// Kinds lists every kind of collective.
var Kinds = []collective.Kind{
	collective.AllReduce, collective.AllMax, collective.Broadcast, collective.ReduceScatter, collective.AllGather, collective.Shift, collective.AllToAll,
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// Noise draws an element.
type Noise func(*rand.Rand) float64

// Rough gives numbers of many sizes, so that the order of a sum shows in its bits.
func Rough(random *rand.Rand) float64 { return math.Ldexp(random.Float64()-0.5, random.IntN(12)) }

// small gives numbers whose sums are exact in any order.
func small(random *rand.Rand) float64 { return float64(1 + random.IntN(8)) }

// RandomCalls is each rank's call on wholes of those lengths. Outputs start as noise too.
func RandomCalls(random *rand.Rand, draw Noise, kind collective.Kind, dtype ir.DType, ranks int, wholes ...int) []collective.Call {
	noise := func(n int) []byte {
		x := ir.NewTensor(ir.TypeOf(dtype, n))
		for i := range n {
			x.SetFloat(i, draw(random))
		}
		return x.Data
	}
	call := collective.Call{Kind: kind, DType: dtype}
	switch kind {
	case collective.Shift:
		call.Distance = random.IntN(4*ranks) - 2*ranks
	case collective.Broadcast:
		call.Root = random.IntN(ranks)
	}
	calls := slices.Repeat([]collective.Call{call}, ranks)
	for _, whole := range wholes {
		in, out, shard := whole, whole, (whole+ranks-1)/ranks+pick(random, 0, 0, 1, 16, whole)
		switch kind {
		case collective.ReduceScatter:
			out = shard
		case collective.AllGather:
			in = shard
		case collective.AllToAll:
			in, out = ranks*shard, ranks*shard
		}
		for rank := range calls {
			c := &calls[rank]
			if c.In = append(c.In, noise(in)); !kind.InPlace() {
				c.Out = append(c.Out, noise(out))
			}
		}
	}
	return calls
}

// RaggedCalls is each rank's call of a ragged all-to-all, in which one sends another up to so many rows, and often none.
// The buffers have room to spare.
func RaggedCalls(random *rand.Rand, dtype ir.DType, ranks, most int) []collective.Call {
	sent, received, fullest := make([][]int, ranks), make([][]int, ranks), 0
	for from := range ranks {
		for to := range ranks {
			rows := pick(random, 0, random.IntN(most+1), random.IntN(most+1))
			sent[from], received[to] = append(sent[from], rows), append(received[to], rows)
			fullest = max(fullest, total(sent[from]), total(received[to]))
		}
	}
	width := pick(random, 1, 3, 8)
	calls := RandomCalls(random, Rough, collective.Shift, dtype, ranks, (fullest+random.IntN(3))*width)
	for rank := range calls {
		c := &calls[rank]
		c.Kind, c.Distance, c.Rows = collective.AllToAll, 0, collective.Rows{RowBytes: width * dtype.Size(), Sent: ints(sent[rank]...), Received: ints(received[rank]...)}
	}
	return calls
}

func total(counts []int) (sum int) {
	for _, n := range counts {
		sum += n
	}
	return sum
}

// blockFor is the part of an all-to-all's input that goes to a rank.
func blockFor(call collective.Call, input, rank, ranks int) []byte {
	in := call.In[input]
	if !call.Ragged() {
		return in[rank*len(in)/ranks : (rank+1)*len(in)/ranks]
	}
	for earlier := range rank {
		in = in[call.RowsTo(earlier)*call.RowBytes:]
	}
	return in[:call.RowsTo(rank)*call.RowBytes]
}

// combine folds one input over the ranks, divides, and only then rounds to the element type.
func combine(calls []collective.Call, input int, f func(x, y float64) float64, divisor int) []byte {
	t := ir.TypeOf(calls[0].DType, len(calls[0].In[input])/calls[0].DType.Size())
	totals := (&ir.Tensor{Type: t, Data: calls[0].In[input]}).Floats()
	for _, c := range calls[1:] {
		for i, x := range (&ir.Tensor{Type: t, Data: c.In[input]}).Floats() {
			totals[i] = f(totals[i], x)
		}
	}
	for i := range totals {
		totals[i] /= float64(divisor)
	}
	return ir.TensorOf(t, totals...).Data
}

// reference is what a rank's inputs and then its outputs should become.
func reference(calls []collective.Call, rank int) [][]byte {
	own, ranks := calls[rank], len(calls)
	var ins, outs [][]byte
	for i, in := range own.In {
		sum, joined := bytes.Clone(calls[0].In[i]), bytes.Clone(calls[0].In[i])
		for _, c := range calls[1:] {
			collective.Add(own.DType, sum, c.In[i])
			joined = append(joined, c.In[i]...)
		}
		if own.DType.IsFP8() {
			sum = combine(calls, i, func(x, y float64) float64 { return float64(float32(x + y)) }, ir.Headroom(ranks))
		}
		switch own.Kind {
		case collective.AllReduce:
			in = sum
		case collective.AllMax:
			in = combine(calls, i, math.Max, 1)
		case collective.Broadcast:
			in = calls[own.Root].In[i]
		case collective.ReduceScatter:
			shard := len(own.Out[i])
			outs = append(outs, append(sum, make([]byte, ranks*shard)...)[rank*shard:][:shard])
		case collective.AllGather:
			outs = append(outs, joined[:len(own.Out[i])])
		case collective.Shift:
			outs = append(outs, bytes.Clone(calls[(rank-own.Distance+2*ranks)%ranks].In[i]))
		case collective.AllToAll:
			var blocks []byte
			for _, c := range calls {
				blocks = append(blocks, blockFor(c, i, rank, ranks)...)
			}
			outs = append(outs, append(blocks, make([]byte, len(own.Out[i])-len(blocks))...))
		}
		ins = append(ins, bytes.Clone(in))
	}
	return append(ins, outs...)
}
