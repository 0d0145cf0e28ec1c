package passes

import (
	"cmp"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// bucket merges the collectives of single parameters, since each collective has a fixed cost. They
// fill buckets in the order that kernels finish their operands or need their results, and a bucket
// closes on reaching its cap, as in PyTorch. A unit is a bucket whatever its size.
// Nothing is copied: a collective takes a list of tensors.
//
//	all_reduce(a), all_reduce(b), all_reduce(c)  →  all_reduce(a, b), all_reduce(c)
func bucket(c *compilation) {
	for _, f := range c.Funcs {
		users, absorbed := f.Users(), map[*ir.Value]bool{}
		for _, queue := range c.queues(f, users) {
			for _, members := range c.fill(queue) {
				for _, v := range members[1:] {
					absorb(members[0], v, users)
					absorbed[v], absorbed[users[v][0]] = true, true
				}
			}
		}
		f.Values = slices.DeleteFunc(f.Values, func(v *ir.Value) bool { return absorbed[v] })
		restoreOrder(f)
	}
}

// queues lists the collectives of f that may share buckets, each kind in order.
func (c *compilation) queues(f *ir.Func, users map[*ir.Value][]*ir.Value) (queues [][]*ir.Value) {
	type kind struct {
		op          ir.Op
		dtype       ir.DType
		purpose     ir.Purpose
		group, unit string
	}
	at, declared := positions(f.Values), positions(c.Globals)
	due, queueOf := map[*ir.Value]int{}, map[kind]int{}
	for _, v := range f.Values {
		p := c.paramOf(v)
		switch {
		case p == nil:
			continue
		case fetches(v):
			result := users[users[v][0]][0]
			due[v] = at[users[result][0]]
		case c.Strategy.Buckets.InParameterOrder || c.crossesStages(v): // an order that stages share
			due[v] = declared[p]
		default:
			due[v] = at[v.Args[0]]
		}
		key := kind{v.Op, v.Args[0].DType, v.Purpose, v.Group, p.Unit}
		if _, known := queueOf[key]; !known {
			queueOf[key], queues = len(queues), append(queues, nil)
		}
		queues[queueOf[key]] = append(queues[queueOf[key]], v)
	}
	for _, queue := range queues {
		slices.SortStableFunc(queue, func(x, y *ir.Value) int { return cmp.Compare(due[x], due[y]) })
	}
	return queues
}

func (c *compilation) crossesStages(v *ir.Value) bool { return c.mesh.StagesOf(v.Group) != nil }

// fill cuts a queue into buckets.
func (c *compilation) fill(queue []*ir.Value) (buckets [][]*ir.Value) {
	limit, size := c.bucketCap(queue[0]), func(i int) int { return c.blockOf(c.paramOf(queue[i])).Size() }
	for len(queue) > 0 {
		n := 1
		for total := size(0); n < len(queue) && total < limit; n++ {
			if total += size(n); total > limit && c.Strategy.Buckets.NeverOverflow {
				break
			}
		}
		buckets, queue = append(buckets, queue[:n]), queue[n:]
	}
	return buckets
}

// bucketCap is the number of elements at which a bucket of collectives like v closes.
func (c *compilation) bucketCap(v *ir.Value) int {
	p, size := c.paramOf(v), v.Args[0].DType.Size()
	switch {
	case p.Unit != "" || c.crossesStages(v):
		return math.MaxInt
	case v.Op != ir.OpAllGather:
		return (c.Strategy.Reduction.BucketBytes + size - 1) / size
	case c.placementOf(p).gather == strategy.AfterUpdate:
		return c.Strategy.Buckets.AfterUpdate
	}
	// The usual sizes would hold all of a small model, and sharding its weights would save nothing.
	const fewestBuckets = 16
	total := 0
	for _, p := range c.WithRole(ir.Param) {
		total += c.blockOf(p).Size()
	}
	return min(c.Strategy.Buckets.Prefetch, total/fewestBuckets)
}

// absorb makes a bucket's first collective do the work of another.
func absorb(first, v *ir.Value, users map[*ir.Value][]*ir.Value) {
	if len(first.Args) == 1 { // copies of a function share these
		first.Shapes, first.Params = slices.Clone(first.Shapes), slices.Clone(first.Params)
	}
	for _, result := range users[users[v][0]] {
		result.Args[0], result.Index = users[first][0], len(first.Args)
	}
	first.Args, first.Shapes, first.Params = append(first.Args, v.Args[0]), append(first.Shapes, v.Shapes...), append(first.Params, v.Params...)
}

// restoreOrder puts off each op until its operands exist, and otherwise keeps the order.
// A load can go anywhere, so it comes forward instead.
func restoreOrder(f *ir.Func) {
	old, placed, waiting := f.Values, map[*ir.Value]bool{}, map[*ir.Value][]*ir.Value{}
	f.Values = nil
	seen := map[*ir.Value]int{} // how many of an op's operands are known to be placed
	var try func(v *ir.Value)
	try = func(v *ir.Value) {
		for i := seen[v]; i < len(v.Args); i++ {
			if arg := v.Args[i]; arg.Op == ir.OpLoad {
				try(arg)
			} else if !placed[arg] {
				seen[v], waiting[arg] = i, append(waiting[arg], v)
				return
			}
		}
		if !placed[v] {
			placed[v], f.Values = true, append(f.Values, v)
			for _, next := range waiting[v] {
				try(next)
			}
		}
	}
	for _, v := range old {
		try(v)
	}
}
