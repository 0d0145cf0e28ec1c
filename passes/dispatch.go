package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// This is the part of the experts pass that moves rows between ranks.

// exchange carries one routing's rows to their experts and back. They leave sorted by expert, and so by rank. A rank has room
// for all that could come to it. It keeps those that do come at the front, sorted by expert, and the rest of the room is spare.
type exchange struct {
	*ir.Builder
	attrs          ir.Attrs
	rows, room     int
	sent, received *ir.Value // how many rows go to each rank, and come from each
	keys           *ir.Value // the expert of each row as it arrives; nil if a rank has only one
	ends           *ir.Value // of the rows of this rank's experts
	dispatched     map[cargo]*ir.Value
}

// cargo is a value in the type that it travels in. Each matmul rounds its own operand, and one exchange serves them all.
type cargo struct {
	value *ir.Value
	dtype ir.DType
}

func cargoOf(x *ir.Value) cargo {
	if narrows(x) {
		return cargo{x.Args[0], x.DType}
	}
	return cargo{x, x.DType}
}

// newExchange tells each rank how many rows are coming for each of its experts.
func newExchange(b *ir.Builder, ends *ir.Value, rows int, group string, ranks int) *exchange {
	experts := ends.Size()
	own := ir.Deal{Units: experts}.Share(ranks)
	e := &exchange{Builder: b, attrs: ir.Attrs{Group: group, Purpose: ir.ForActivations}, rows: rows, room: ranks * rows, dispatched: map[cargo]*ir.Value{}}
	if ends.Distinct > own && ends.Args[0].Size() == rows { // a token then sends a rank no more rows than it has experts
		e.room = ranks * rows / ends.Distinct * own
	}
	ends = b.Op(ir.OpMin, ends, b.Like(ends, float64(rows)))
	leaving := b.Reshape(b.Frame(b.Sub(ends, b.Frame(ends, 0, -1, experts)), 0, 0, ranks*own), ranks, own)
	arriving := b.AllToAll(e.attrs, leaving)
	// Every trip, forward and backward, reads the same two buffers of counts, so a GPU's host fetches them once.
	e.sent, e.received = b.Op(ir.OpKeep, b.Reshape(b.Sum(leaving, 1), ranks)), b.Op(ir.OpKeep, b.Reshape(b.Sum(arriving, 1), ranks))
	e.ends = b.Op(ir.OpCopy, runEnds(b, b.Sum(arriving, 0)))
	if own > 1 {
		// Rows arrive in a run for each rank and expert. Spare ones count as the last expert's, and stay behind its real ones.
		passed := b.Op(ir.OpLe, b.Op(ir.OpKeep, runEnds(b, arriving)), b.Iota(ir.TypeOf(ir.I32, e.room, 1), 0))
		run := b.Op(ir.OpMin, b.Sum(b.Cast(passed, ir.I32), 1), b.Like(ends, float64(ranks*own-1)))
		e.keys = b.Reshape(b.Op(ir.OpRem, run, b.Like(run, float64(own))), e.room)
	}
	return e
}

// runEnds is where each of some runs ends, given their lengths.
func runEnds(b *ir.Builder, lengths *ir.Value) *ir.Value {
	n := lengths.Size() // which is small, for this takes n² steps
	reached := b.Op(ir.OpLe, b.Iota(ir.TypeOf(ir.I32, n), 0), b.Iota(ir.TypeOf(ir.I32, n, 1), 0))
	return b.Reshape(b.Sum(b.Where(reached, b.Reshape(lengths, 1, n)), 1), n)
}

// dispatch gives this rank the rows of x that are for its experts, from all ranks. What was combined is here already.
func (e *exchange) dispatch(x *ir.Value) *ir.Value {
	switch key := cargoOf(x); {
	case e.dispatched[key] != nil:
		return e.dispatched[key]
	case isWidening(x) || x.Op == ir.OpBroadcast: // it would only make more to send
		if holdsFirstAxis(x, 0) {
			return withRows(e.Builder, x, e.room, e.dispatch(x.Args[0]))
		}
		return e.clearSpare(withRows(e.Builder, x, e.room, x.Args[0]), isVariable(x))
	}
	arrived := e.RaggedAllToAll(e.attrs, x, e.sent, e.received, e.room)
	if e.keys != nil {
		arrived = e.Permute(arrived, e.keys, e.ends.Size())
	}
	e.dispatched[cargoOf(x)] = arrived
	return arrived
}

// combine is the inverse of dispatch.
func (e *exchange) combine(y *ir.Value) *ir.Value {
	leaving := y
	if e.keys != nil {
		leaving = e.Unpermute(y, e.keys, e.ends.Size())
	}
	home := e.RaggedAllToAll(e.attrs, leaving, e.received, e.sent, e.rows)
	e.dispatched[cargoOf(home)] = y
	return home
}

// clearSpare puts zeros in the spare rows of x, and so in those of its gradient, if that is needed.
func (e *exchange) clearSpare(x *ir.Value, needed bool) *ir.Value {
	if !needed {
		return x
	}
	column := ir.Shape(slices.Repeat([]int{1}, x.Rank())).With(0, e.room)
	return e.Where(e.Op(ir.OpLt, e.Iota(ir.TypeOf(ir.I32, column...), 0), e.Total(e.received)), x)
}
