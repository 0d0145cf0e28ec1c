package conformance

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// step is one rank's part in one collective.
type step struct {
	group int
	call  *collective.Call
	want  [][]byte
}

func (tr *Transport) randomPrograms(t *testing.T) {
	draw := Rough
	if tr.AnyOrder {
		draw = small
	}
	for seed := range uint64(cmp.Or(tr.Programs, 10)) {
		name, plan := "program ", tr.randomPlan
		if seed%10 == 1 && tr.Ranks > 2 {
			name, plan = "mesh ", tr.meshPlan
		}
		t.Run(fmt.Sprint(name, seed), func(t *testing.T) {
			groups, steps := plan(rand.New(rand.NewPCG(seed, uint64(tr.Ranks))), draw)
			tr.onEachRank(t, func(r *rank) { r.play(rand.New(rand.NewPCG(uint64(r.Rank()), seed)), groups, steps[r.Rank()]) })
		})
	}
}

// meshPlan is a step of training on a mesh of two axes: a gradient's bucket stays in flight among the replicas while
// activations go through each replica's own ranks, and through all. The ragged blocks are more than a transport moves at once.
func (tr *Transport) meshPlan(random *rand.Rand, draw Noise) (groups [][]int, steps [][]step) {
	const inner = 2
	groups, steps = [][]int{ir.AxisRange(0, tr.Ranks)}, make([][]step, tr.Ranks)
	groups = append(groups, make([][]int, inner)...)
	for rank := range tr.Ranks {
		groups[1+rank%inner] = append(groups[1+rank%inner], rank)
	}
	groups = slices.AppendSeq(groups, slices.Chunk(groups[0], inner))
	add := func(group int, calls []collective.Call) {
		for i, rank := range groups[group] {
			steps[rank] = append(steps[rank], step{group, &calls[i], reference(calls, i)})
		}
	}
	for group := 1; group < len(groups); group++ {
		kinds := []collective.Kind{collective.AllReduce}
		if group > inner {
			kinds = []collective.Kind{collective.AllGather, collective.AllToAll, collective.ReduceScatter, collective.AllReduce}
		}
		for _, kind := range kinds {
			add(group, RandomCalls(random, draw, kind, pick(random, ir.F32, ir.BF16, ir.F16), len(groups[group]), 3000))
		}
	}
	add(0, RaggedCalls(random, ir.I64, tr.Ranks, 20_000/tr.Ranks))
	return groups, steps
}

// randomPlan is some lists of ranks, the first of them everyone, and each rank's steps in those groups.
func (tr *Transport) randomPlan(random *rand.Rand, draw Noise) (groups [][]int, steps [][]step) {
	ranks := tr.Ranks
	groups, steps = [][]int{ir.AxisRange(0, ranks)}, make([][]step, ranks)
	for range 3 {
		groups = append(groups, pick(random, random.Perm(ranks)[random.IntN(ranks):], groups[len(groups)-1]))
	}
	for range 8 {
		group, wholes := random.IntN(len(groups)), make([]int, random.IntN(4))
		for i := range wholes {
			if wholes[i] = random.IntN(pick(random, 2, 8, 200, 2000)); random.IntN(50) == 0 {
				wholes[i] += 70_000 // more than a transport moves at once
			}
		}
		kind, dtype := pick(random, Kinds...), pick(random, ir.F32, ir.BF16, ir.F16, ir.E4M3, ir.E5M2, ir.F64, ir.I32, ir.I64)
		if (kind == collective.AllGather || kind == collective.AllToAll) && random.IntN(4) == 0 {
			dtype = ir.Bool
		}
		calls := RandomCalls(random, draw, kind, dtype, len(groups[group]), wholes...)
		if random.IntN(len(Kinds)) == 0 {
			calls = RaggedCalls(random, dtype, len(groups[group]), pick(random, 1, 20, 300))
		}
		if tr.Lacks != nil && tr.Lacks(calls[0].Kind, dtype) {
			continue
		}
		for i, rank := range groups[group] {
			steps[rank] = append(steps[rank], step{group, &calls[i], reference(calls, i)})
		}
	}
	return groups, steps
}

// play takes a rank through its steps, a few at a time. It dawdles, waits in any order, and may leave
// without waiting for the last ones. It scribbles on each buffer that it gets back, which no other rank may notice.
func (r *rank) play(random *rand.Rand, groups [][]int, steps []step) {
	dawdle := func() {
		for range random.IntN(3) {
			runtime.Gosched()
		}
	}
	members := map[int]collective.Group{0: r.Group}
	for i, ranks := range groups {
		if dawdle(); i > 0 && slices.Contains(ranks, r.Rank()) {
			members[i] = r.subgroup(r.Group, ranks...)
		}
	}
	for left := steps; len(left) > 0; {
		n := 1 + random.IntN(len(left))
		batch, handles := left[:n], make([]collective.Handle, n)
		for i, s := range batch {
			for _, buffers := range [][][]byte{s.call.In, s.call.Out} {
				for j := range buffers {
					buffers[j] = r.place(buffers[j])
				}
			}
			dawdle()
			var err error
			handles[i], err = members[s.group].Start(s.call)
			r.check(err)
		}
		if left = left[n:]; len(left) == 0 && r.transport.Detaches && random.IntN(3) == 0 {
			break
		}
		for _, i := range random.Perm(n) {
			s := batch[i]
			dawdle()
			r.check(members[s.group].Wait(r.ctx, handles[i]))
			for j, buffer := range slices.Concat(s.call.In, s.call.Out) {
				r.wantBytes(fmt.Sprintf("%s on %v among %v", s.call.Kind, s.call.DType, groups[s.group]), buffer, s.want[j])
				r.scribble(buffer)
			}
		}
	}
	r.check(r.Close())
	for _, s := range steps {
		r.scribble(slices.Concat(s.call.In, s.call.Out)...)
	}
}

func (r *rank) scribble(buffers ...[]byte) {
	for _, buffer := range buffers {
		if r.transport.Place == nil {
			clear(buffer)
		}
	}
}
