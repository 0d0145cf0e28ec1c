package local_test

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/ir"
)

var kinds = []collective.Kind{collective.AllReduce, collective.AllMax, collective.Broadcast, collective.ReduceScatter, collective.AllGather, collective.Shift}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// randomCalls is each rank's call on wholes of those lengths. Outputs start as noise too.
func randomCalls(random *rand.Rand, kind collective.Kind, dtype ir.DType, ranks int, wholes ...int) []collective.Call {
	noise := func(n int) []byte {
		x := ir.NewTensor(ir.TypeOf(dtype, n))
		for i := range n {
			x.SetFloat(i, math.Ldexp(random.Float64()-0.5, random.IntN(12))) // so that order shows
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
			if c.In = append(c.In, noise(in)); kind != collective.AllReduce && kind != collective.AllMax && kind != collective.Broadcast {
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
			sum = combine(calls, i, func(x, y float64) float64 { return float64(float32(x + y)) }, collective.Headroom(ranks))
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

// step is one rank's part in one collective.
type step struct {
	group int
	call  *collective.Call
	want  [][]byte
}

// randomPlan is some lists of ranks, the first of them everyone, and each rank's steps in those groups.
func randomPlan(random *rand.Rand, ranks int) (groups [][]int, steps [][]step) {
	groups, steps = [][]int{ir.AxisRange(0, ranks)}, make([][]step, ranks)
	for range 3 {
		groups = append(groups, pick(random, random.Perm(ranks)[random.IntN(ranks):], groups[len(groups)-1]))
	}
	for range 8 {
		group, wholes := random.IntN(len(groups)), make([]int, random.IntN(4))
		for i := range wholes {
			if wholes[i] = random.IntN(pick(random, 2, 8, 200)); random.IntN(50) == 0 {
				wholes[i] += 70_000 // several chunks
			}
		}
		dtype := pick(random, ir.F32, ir.BF16, ir.F16, ir.E4M3, ir.E5M2, ir.F64, ir.I32, ir.I64)
		calls := randomCalls(random, pick(random, kinds...), dtype, len(groups[group]), wholes...)
		for i, rank := range groups[group] {
			steps[rank] = append(steps[rank], step{group, &calls[i], reference(calls, i)})
		}
	}
	return groups, steps
}

// play takes a rank through its steps, a few at a time. It dawdles, waits in any order, and may leave
// without waiting for the last ones. Then it scribbles on its buffers, which no other rank may notice.
func play(t *testing.T, random *rand.Rand, g collective.Group, groups [][]int, steps []step) {
	dawdle := func() { time.Sleep(time.Duration(random.IntN(3)) * time.Microsecond) }
	members := map[int]collective.Group{0: g}
	for i, ranks := range groups {
		if dawdle(); i > 0 && slices.Contains(ranks, g.Rank()) {
			members[i] = subgroup(t, g, ranks...)
		}
	}
	scribble := func(s step) {
		for _, b := range slices.Concat(s.call.In, s.call.Out) {
			clear(b)
		}
	}
	for left := steps; len(left) > 0; {
		n := 1 + random.IntN(len(left))
		batch, handles := left[:n], make([]collective.Handle, n)
		for i, s := range batch {
			dawdle()
			handles[i] = start(t, members[s.group], s.call)
		}
		if left = left[n:]; len(left) == 0 && random.IntN(3) == 0 {
			break
		}
		for _, i := range random.Perm(n) {
			s := batch[i]
			dawdle()
			wait(t, members[s.group], handles[i])
			if !slices.EqualFunc(slices.Concat(s.call.In, s.call.Out), s.want, bytes.Equal) {
				t.Errorf("rank %d has the wrong result of %s on %v among %v", g.Rank(), s.call.Kind, s.call.DType, groups[s.group])
			}
			scribble(s)
		}
	}
	_ = g.Close()
	for _, s := range steps {
		scribble(s)
	}
}

func TestRandomProgramsMatchTheReference(t *testing.T) {
	for seed := range uint64(100) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			ranks := 1 + random.IntN(6)
			groups, steps := randomPlan(random, ranks)
			var done sync.WaitGroup
			for rank, g := range local.New(ranks, local.Options{Background: seed%2 == 0}) {
				done.Go(func() { play(t, rand.New(rand.NewPCG(seed, uint64(1+rank))), g, groups, steps[rank]) })
			}
			if done.Wait(); t.Failed() {
				t.Fatalf("with seed %d", seed)
			}
		})
	}
}

func TestAbortAtAnyMomentFreesEveryBuffer(t *testing.T) {
	for seed := range uint64(50) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			g := newGroup(t, 3, local.Options{Background: seed%2 == 0, Add: func(_ ir.DType, dst, _ []byte) {
				time.Sleep(10 * time.Microsecond)
				dst[0] = 1
			}})
			var done sync.WaitGroup
			buffers := make([][]byte, len(g))
			for rank, m := range g {
				buffers[rank] = make([]byte, 300_000)
				done.Go(func() {
					var err error
					for h := collective.Handle(0); err == nil; {
						if h, err = m.Start(allReduce(buffers[rank])); err == nil {
							err = m.Wait(t.Context(), h)
						}
					}
					wantError(t, err, collective.ErrAborted, errFull.Error())
					clear(buffers[rank])
				})
			}
			time.Sleep(time.Duration(random.IntN(200)) * time.Microsecond)
			pick(random, g...).Abort(errFull)
			done.Wait()
			time.Sleep(time.Second)
			if slices.Max(slices.Concat(buffers...)) != 0 {
				t.Errorf("seed %d: a buffer was written after its rank had its error", seed)
			}
		})
	}
}
