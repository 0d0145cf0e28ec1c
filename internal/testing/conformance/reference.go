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
var Kinds = []collective.Kind{collective.AllReduce, collective.AllMax, collective.Broadcast, collective.ReduceScatter, collective.AllGather, collective.Shift}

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
		}
		ins = append(ins, bytes.Clone(in))
	}
	return append(ins, outs...)
}
