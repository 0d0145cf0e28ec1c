package passes

import (
	"cmp"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/ir"
)

// bucket merges the collectives of single parameters, since each collective has a fixed cost. They
// fill buckets in the order that kernels finish their operands or need their results, and a bucket
// closes on reaching its cap, as in PyTorch. An FSDP unit is a bucket whatever its size.
// Nothing is copied: a collective takes a list of tensors.
//
//	all_reduce(a), all_reduce(b), all_reduce(c)  →  all_reduce(a, b), all_reduce(c)
func bucket(c *compilation) {
	for _, f := range c.Funcs {
		users := f.Users()
		var merged []*ir.Value
		for _, queue := range c.queues(f, users) {
			for _, members := range c.fill(queue) {
				merged = append(merged, mergeCollectives(members, users))
			}
		}
		// The first member's start and wait now stand for its whole bucket.
		f.Values = slices.DeleteFunc(f.Values, func(v *ir.Value) bool {
			if v.Op == ir.OpWait {
				v = v.Args[0]
			}
			return c.carried(v) != nil && !slices.Contains(merged, v)
		})
		restoreOrder(f)
	}
}

// fetches reports whether v gathers state as it stood on entry, and so could start at any time.
func fetches(v *ir.Value) bool {
	return v.Op == ir.OpAllGather && !slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return arg.Op != ir.OpLoad })
}

// queues lists the collectives of f that may share buckets, each kind in order.
func (c *compilation) queues(f *ir.Func, users map[*ir.Value][]*ir.Value) (queues [][]*ir.Value) {
	at, due := positions(f), map[*ir.Value]int{}
	for _, v := range f.Values {
		if c.carried(v) == nil {
			continue
		}
		switch {
		case fetches(v):
			result := users[users[v][0]][0]
			due[v] = at[users[result][0]]
		case c.Config.Backend == config.LegacyDDP || c.mesh.StagesOf(v.Group) != nil: // an order that stages share
			due[v] = slices.Index(c.Globals, c.carried(v))
		default:
			due[v] = at[v.Args[0]]
		}
		i := slices.IndexFunc(queues, func(q []*ir.Value) bool {
			return q[0].Op == v.Op && q[0].Group == v.Group && q[0].Args[0].DType == v.Args[0].DType && c.carried(q[0]).Unit == c.carried(v).Unit
		})
		if i < 0 {
			i, queues = len(queues), append(queues, nil)
		}
		queues[i] = append(queues[i], v)
	}
	for _, queue := range queues {
		slices.SortStableFunc(queue, func(x, y *ir.Value) int { return cmp.Compare(due[x], due[y]) })
	}
	return queues
}

// fill cuts a queue into buckets.
func (c *compilation) fill(queue []*ir.Value) (buckets [][]*ir.Value) {
	limit, size := c.bucketCap(queue[0]), func(i int) int { return c.carried(queue[i]).WholeType().Size() }
	for len(queue) > 0 {
		n := 1
		for total := size(0); n < len(queue) && total < limit; n++ {
			if total += size(n); total > limit && c.Config.Backend == config.LegacyDDP {
				break // fairseq's buffer is flushed before it overflows
			}
		}
		buckets, queue = append(buckets, queue[:n]), queue[n:]
	}
	return buckets
}

// bucketCap is the number of elements at which a bucket of collectives like v closes.
func (c *compilation) bucketCap(v *ir.Value) int {
	zero, size := c.Config.Sharding, v.Args[0].DType.Size()
	switch {
	case c.carried(v).Unit != "" || c.Config.Backend == config.TPU || c.mesh.StagesOf(v.Group) != nil:
		return math.MaxInt
	case v.Op != ir.OpAllGather:
		return (c.Config.Reduction.BucketBytes + size - 1) / size
	case c.placementOf(c.carried(v)).gather == afterUpdate && zero.Stage == 3: // all that persist, as in DeepSpeed
		return math.MaxInt
	case c.placementOf(c.carried(v)).gather == afterUpdate:
		return zero.GatherBucket
	}
	// One bucket is in use while the next arrives. DeepSpeed's default sizes would hold all of a small
	// model, and stage 3 would save nothing.
	const fewestBuckets = 16
	total := 0
	for _, p := range c.WithRole(ir.Param) {
		total += p.WholeType().Size()
	}
	return min(zero.PrefetchBucket, zero.MaxLive/2, total/fewestBuckets)
}

// mergeCollectives makes the first member do the work of all, and returns it.
func mergeCollectives(members []*ir.Value, users map[*ir.Value][]*ir.Value) *ir.Value {
	first := members[0]
	for i, v := range members[1:] {
		first.Args, first.Shapes = append(first.Args, v.Args[0]), slices.Concat(first.Shapes, v.Shapes)
		for _, result := range users[users[v][0]] {
			result.Args[0], result.Index = users[first][0], i+1
		}
	}
	return first
}

// restoreOrder puts off each op until its operands exist, and otherwise keeps the order.
// A load can go anywhere, so it comes forward instead.
func restoreOrder(f *ir.Func) {
	old, placed, waiting := f.Values, map[*ir.Value]bool{}, map[*ir.Value][]*ir.Value{}
	f.Values = nil
	var try func(v *ir.Value)
	try = func(v *ir.Value) {
		for _, arg := range v.Args {
			if arg.Op == ir.OpLoad {
				try(arg)
			} else if !placed[arg] {
				waiting[arg] = append(waiting[arg], v)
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
