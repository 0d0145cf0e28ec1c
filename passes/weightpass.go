package passes

import (
	"cmp"
	"fmt"
	"slices"
	"sort"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// addWeightPass moves the matmuls that the stage before does not wait for, which are the weights' gradients, from @backward to
// @backward.weights. The zero-bubble schedule runs that later. It assumes fused IR, so the kernels and their results are those of 1F1B.
//
// What the weight pass reads is held for longer. So a stage defers only as many matmuls as keep its activations within
// those of 1F1B's fullest stage, and first those with the most arithmetic for their bytes.
//
//	dx = call @a(dy, w); store grad w, call @b(x, dy)  →  @backward          dx = call @a(dy, w); store activation deferred.0, dy
//	                                                      @backward.weights  store grad w, call @b(x, load activation deferred.0)
func addWeightPass(c *compilation) {
	if c.Strategy.Pipeline.Schedule != strategy.ZeroBubble || !c.staged() || c.Func(actionFuncs[strategy.SendGrad]) == nil {
		return
	}
	f := c.Func(backwardFunc)
	d := deferrer{compilation: c, f: f, users: f.Users(), rewritten: writtenBy(c.Func(forwardFunc), f)}
	products, budget := d.products(), c.peakOf1F1B()
	n := sort.Search(len(products), func(i int) bool { return d.heldBytes(d.closure(products[:i+1])) > budget })
	const least = 0.05 // of the backward pass; less is not worth its memory
	if share := arithmetic(products[:n]...) / arithmetic(f.Values...); share >= least {
		d.split(d.closure(products[:n]))
		c.writeSchedules()
	} else if reason := "they are too small a part of its work"; c.stage == len(c.stages)-1 {
		if n < len(products) {
			reason = "it would hold more activations than any stage under 1f1b"
		}
		c.warn("zero_bubble puts off none of the last stage's weight gradients, as %s; pipeline.schedule interleaved may idle less", reason)
	}
}

// peakOf1F1B is the bytes of activations that the fullest stage would hold under 1F1B.
func (c *compilation) peakOf1F1B() (peak int) {
	for _, stage := range c.stages {
		bytes, deferred := 0, writtenBy(stage.Func(backwardFunc))
		for _, g := range stage.WithRole(ir.Activation) {
			if !deferred[g] {
				bytes += footprint(g.Bytes())
			}
		}
		peak = max(peak, stage.slots()*bytes)
	}
	return peak
}

type deferrer struct {
	*compilation
	f         *ir.Func
	users     map[*ir.Value][]*ir.Value
	rewritten map[*ir.Global]bool // by each micro-batch's passes
}

// products lists the matmuls that can wait, the most worthwhile first.
func (d deferrer) products() []*ir.Value {
	// The gradient that is handed back is urgent, and so is the update of any state that it reads.
	urgent, state := map[*ir.Value]bool{}, map[*ir.Global]bool{}
	for known := -1; known < len(urgent); {
		stores := slices.DeleteFunc(slices.Clone(d.f.Values), func(v *ir.Value) bool {
			return v.Op != ir.OpStore || v.Global.Role != ir.Cotangent && !state[v.Global]
		})
		known, urgent = len(urgent), d.f.Upstream(nil, stores...)
		for v := range urgent {
			state[v.Global] = true
		}
	}
	products, worth := []*ir.Value{}, map[*ir.Value]float64{}
	for _, v := range slices.Backward(d.f.Values) { // of equals, the later one's operands find more spent room
		if v.Op == ir.OpCall && v.Kernel.Nest == ir.NestMatMul && !urgent[v] {
			products, worth[v] = append(products, v), arithmetic(v)/float64(operandBytes(v)+1)
		}
	}
	slices.SortStableFunc(products, func(a, b *ir.Value) int { return cmp.Compare(worth[b], worth[a]) })
	return products
}

// arithmetic counts the multiply-adds of the matmuls that some ops call.
func arithmetic(ops ...*ir.Value) (total float64) {
	for _, v := range ops {
		switch v.Op {
		case ir.OpCall:
			total += arithmetic(v.Kernel.Values...)
		case ir.OpMatMul:
			total += float64(v.Args[0].Size()) * float64(v.Dim(-1))
		}
	}
	return total
}

// operandBytes is the size of those operands of an op that belong to a micro-batch.
func operandBytes(v *ir.Value) (bytes int) {
	for _, arg := range v.Args {
		if arg.Op != ir.OpLoad || arg.Global.Role.IsData() {
			bytes += arg.Bytes()
		}
	}
	return bytes
}

// closure finds the ops that go with some products: all that follows from them, all that reads an accumulator which those
// store to, and what only they need, if its operands are no larger than its results.
func (d deferrer) closure(products []*ir.Value) map[*ir.Value]bool {
	chosen, late, stored := positions(products), map[*ir.Value]bool{}, map[*ir.Global]bool{}
	for known := -1; known < len(late); {
		known, late = len(late), d.f.Downstream(func(v *ir.Value) bool {
			_, isChosen := chosen[v]
			return isChosen || v.Op == ir.OpLoad && stored[v.Global]
		}, nil)
		for v := range late {
			if v.Op == ir.OpStore {
				stored[v.Global] = true
			}
		}
	}
	for _, v := range slices.Backward(d.f.Values) {
		if late[v] || v.Op != ir.OpCall && v.Op != ir.OpWait {
			continue
		}
		op, bytes, alone := v, 0, true
		if v.Op == ir.OpWait {
			op = v.Args[0]
		}
		for _, result := range d.users[v] {
			bytes, alone = bytes+result.Bytes(), alone && !slices.ContainsFunc(d.users[result], func(user *ir.Value) bool { return !late[user] })
		}
		if alone && operandBytes(op) <= bytes {
			late[op], late[v] = true, true
			for _, result := range d.users[v] {
				late[result] = true
			}
		}
	}
	return late
}

// handedOver finds the values that late ops take from the others: those that they can load again, and those that must be left for them.
func (d deferrer) handedOver(late map[*ir.Value]bool) (loaded, left map[*ir.Value]bool) {
	loaded, left = map[*ir.Value]bool{}, map[*ir.Value]bool{}
	for v := range late {
		for _, arg := range v.Args {
			switch g := arg.Global; {
			case late[arg]:
			case arg.Op == ir.OpLoad && (g.Role == ir.Activation || !g.Role.IsData() && g.Role != ir.Control && !d.rewritten[g]):
				loaded[arg] = true
			default:
				left[arg] = true
			}
		}
	}
	return loaded, left
}

// heldBytes is the activations that the stage would hold with these ops deferred, as [memoryPlan.layOutSlots] arranges them.
func (d deferrer) heldBytes(late map[*ir.Value]bool) int {
	loaded, left := d.handedOver(late)
	at, long := positions(d.f.Values), 0
	var leftBuffers, spent []*buffer
	for _, v := range d.f.Values {
		switch b := (&buffer{bytes: v.Bytes(), first: at[v]}); {
		case left[v]:
			for op := v; op.Op == ir.OpResult || op.Op == ir.OpWait; op = op.Args[0] {
				b.first = at[op.Args[0]]
			}
			long, leftBuffers = long+footprint(b.bytes), append(leftBuffers, b)
		case v.Op != ir.OpLoad || v.Global.Role != ir.Activation:
		case loaded[v]:
			long += footprint(b.bytes)
		default:
			for _, user := range d.users[v] {
				b.last = max(b.last, at[user])
			}
			spent = append(spent, b)
		}
	}
	unshared, outside := lodge(leftBuffers, spent)
	brief, n := footprints(unshared), d.Strategy.Accumulation
	return (long-brief)*min(len(d.stages), n) + brief*min(d.stage+1, n) + footprints(outside)*d.slots()
}

func footprints(buffers []*buffer) (bytes int) {
	for _, b := range buffers {
		bytes += footprint(b.bytes)
	}
	return bytes
}

// split moves the late ops to the weight pass.
func (d deferrer) split(late map[*ir.Value]bool) {
	_, left := d.handedOver(late)
	weights := d.f.Clone(weightsFunc)
	b, number, stored := &ir.Builder{Module: d.Module, Func: d.f}, 0, map[*ir.Global]bool{}
	for i, v := range slices.Clone(d.f.Values) {
		if late[v] && v.Op == ir.OpStore {
			stored[v.Global] = true
		} else if left[v] {
			g := d.Declare(ir.Activation, fmt.Sprint("deferred.", number), v.Type)
			*weights.Values[i] = ir.Value{Op: ir.OpLoad, Type: v.Type, Attrs: ir.Attrs{Global: g}, Sharding: v.Sharding, Scope: v.Scope}
			b.Scope = v.Scope
			b.Store(g, v)
			number++
		}
	}
	dropStores(d.f, func(g *ir.Global) bool { return stored[g] })
	dropStores(weights, func(g *ir.Global) bool { return !stored[g] })
	d.insertAfter(d.f, weights)
}
