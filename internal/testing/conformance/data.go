package conformance

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

func ints(values ...int) []byte { return ir.TensorOf(ir.TypeOf(ir.I32, len(values)), values...).Data }

// sum is an all-reduce of some bytes, as 32-bit integers.
func (r *rank) sum(data []byte) *collective.Call {
	return &collective.Call{Kind: collective.AllReduce, DType: ir.I32, In: [][]byte{r.place(data)}}
}

// wantMembers checks that g is those ranks of the whole group, in that order.
func (r *rank) wantMembers(g collective.Group, ranks ...int) {
	if g.Size() != len(ranks) || g.Rank() != slices.Index(ranks, r.Rank()) {
		r.t.Errorf("among %v, rank %d calls itself %d of %d", ranks, r.Rank(), g.Rank(), g.Size())
	}
	all := r.place(make([]byte, 4*len(ranks)))
	r.check(r.do(g, &collective.Call{Kind: collective.AllGather, DType: ir.I32, In: [][]byte{r.place(ints(r.Rank()))}, Out: [][]byte{all}}))
	r.wantBytes(fmt.Sprint("all_gather among ", ranks), all, ints(ranks...))
}

func nestedSubgroups(r *rank) {
	if r.Rank() > 2 {
		return
	}
	outer, dup := r.subgroup(r.Group, 2, 0, 1), r.subgroup(r.Group, 2, 0, 1)
	r.wantMembers(outer, 2, 0, 1)
	if r.Rank() != 0 {
		r.wantMembers(r.subgroup(outer, 2, 0), 1, 2)
	}
	r.check(outer.Close())
	r.wantMembers(dup, 2, 0, 1)
}

// sendAndReceive passes a count down a line of ranks and back, as a pipeline does.
func sendAndReceive(r *rank) {
	pairs, count := map[int]collective.Group{}, 0 // by their first ranks
	for first := max(r.Rank()-1, 0); first <= min(r.Rank(), r.Size()-2); first++ {
		pairs[first] = r.subgroup(r.Group, first, first+1)
	}
	pass := func(first, root int) {
		if pair := pairs[first]; pair != nil {
			message := r.place(ints(count + 1))
			r.check(r.do(pair, &collective.Call{Kind: collective.Broadcast, DType: ir.I32, In: [][]byte{message}, Root: root}))
			count = int(binary.LittleEndian.Uint32(r.fetch(message)))
		}
	}
	pass(r.Rank()-1, 0)
	pass(r.Rank(), 0)
	pass(r.Rank(), 1)
	pass(r.Rank()-1, 1)
	if want := 2*(r.Size()-1) - max(r.Rank()-1, 0); count != want {
		r.t.Errorf("rank %d counted %d messages, want %d", r.Rank(), count, want)
	}
}

// groupsInAnyOrder has each rank of a ring begin with the pair that is ahead of it, so no two agree on which group is first.
func groupsInAnyOrder(r *rank) {
	ahead, behind := (r.Rank()+1)%r.Size(), (r.Rank()+r.Size()-1)%r.Size()
	pairs := []collective.Group{r.subgroup(r.Group, r.Rank(), ahead), r.subgroup(r.Group, behind, r.Rank())}
	calls, handles := []*collective.Call{r.sum(ints(r.Rank())), r.sum(ints(r.Rank()))}, make([]collective.Handle, 2)
	for i, pair := range pairs {
		var err error
		handles[i], err = pair.Start(calls[i])
		r.check(err)
	}
	for i, other := range []int{ahead, behind} {
		r.check(pairs[i].Wait(r.ctx, handles[i]))
		r.wantBytes("all_reduce in a pair", calls[i].In[0], ints(r.Rank()+other))
	}
}

// equalSums adds numbers whose order shows. Whichever it is, replicas must get the same bits.
func equalSums(r *rank) {
	for _, n := range []int{5, 30_000} { // a library's algorithm depends on the size
		own := RandomCalls(rand.New(rand.NewPCG(uint64(r.Rank()), 0)), Rough, collective.AllReduce, ir.F32, 1, n)[0]
		own.In[0] = r.place(own.In[0])
		r.check(r.do(r.Group, &own))
		first := r.place(slices.Clone(r.fetch(own.In[0])))
		r.check(r.do(r.Group, &collective.Call{Kind: collective.Broadcast, DType: ir.F32, In: [][]byte{first}}))
		r.wantBytes("all_reduce, to judge by rank 0's", own.In[0], r.fetch(first))
	}
}

func nanWins(r *rank) {
	for _, dtype := range []ir.DType{ir.E4M3, ir.E5M2, ir.F16, ir.BF16, ir.F32, ir.F64} {
		x := ir.TensorOf(ir.TypeOf(dtype, 3), math.Inf(1), math.Inf(1), -2)
		if r.last() {
			x = ir.TensorOf(x.Type, math.NaN(), math.NaN(), -1)
			x.Element(1)[dtype.Size()-1] |= 0x80 // the sign
		}
		placed := r.place(x.Data)
		r.check(r.do(r.Group, &collective.Call{Kind: collective.AllMax, DType: dtype, In: [][]byte{placed}}))
		if x.Data = r.fetch(placed); !math.IsNaN(x.Float(0)) || !math.IsNaN(x.Float(1)) || x.Float(2) != -1 {
			r.t.Errorf("rank %d has %v as the maximum of %v", r.Rank(), x.Floats(), dtype)
		}
	}
}

// flag is a file that all ranks can see, by which they can tell each other something without the transport.
type flag string

func (r *rank) newFlag() flag {
	path := make([]byte, 1024)
	if r.Rank() == 0 {
		copy(path, filepath.Join(r.t.TempDir(), "flag"))
	}
	path = r.place(path)
	r.check(r.do(r.Group, &collective.Call{Kind: collective.Broadcast, DType: ir.I32, In: [][]byte{path}}))
	return flag(bytes.TrimRight(r.fetch(path), "\x00"))
}

func (f flag) raise() error { return os.WriteFile(string(f), nil, 0o666) }

func (f flag) raised() bool {
	_, err := os.Stat(string(f))
	return err == nil
}

func (r *rank) await(f flag) {
	for !f.raised() && r.ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
}

func barrierHolds(r *rank) {
	arrived := r.newFlag()
	if r.last() {
		time.Sleep(10 * time.Millisecond)
		r.check(arrived.raise())
	}
	if r.check(r.do(r.Group, &collective.Call{})); !arrived.raised() {
		r.t.Errorf("rank %d passed before the last rank arrived", r.Rank())
	}
	r.check(r.do(r.Group, &collective.Call{})) // rank 0 removes the flag as it ends
}

// progress has every rank but the last stay out of the group, as if computing, until the last has its result.
func progress(r *rank) {
	const n = 1 << 18
	finished, call := r.newFlag(), r.sum(bytes.Repeat(ints(1), n))
	h, err := r.Start(call)
	if r.check(err); !r.last() {
		r.await(finished)
	}
	if r.check(r.Wait(r.ctx, h)); r.last() {
		r.check(finished.raise())
	}
	r.wantBytes("all_reduce", call.In[0], bytes.Repeat(ints(r.Size()), n))
	r.check(r.do(r.Group, &collective.Call{}))
}

// huge passes more bytes, and more elements, than a 32-bit integer can count.
func huge(r *rank) {
	const size, stride = 1<<31 + 1<<20, 1<<20 - 8
	if r.Rank() > 1 {
		return
	}
	pair, data := r.subgroup(r.Group, 0, 1), make([]byte, size)
	for at := 0; at < size && r.Rank() == 1; at += stride {
		binary.LittleEndian.PutUint32(data[at:], uint32(at/stride+1))
	}
	data = r.place(data)
	r.check(r.do(pair, &collective.Call{Kind: collective.Broadcast, DType: ir.E4M3, In: [][]byte{data}, Root: 1}))
	r.check(r.do(pair, &collective.Call{Kind: collective.AllReduce, DType: ir.I64, In: [][]byte{data}}))
	data = r.fetch(data)
	for at := 0; at < size; at += stride {
		if got, want := binary.LittleEndian.Uint32(data[at:]), uint32(2*(at/stride+1)); got != want {
			r.t.Errorf("rank %d has %d at byte %d, want %d", r.Rank(), got, at, want)
			return
		}
	}
}
