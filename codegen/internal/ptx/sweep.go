package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// sweep is a chain's loop over k, for one tile of rows. It waits for a multiply only when it needs the result.
// With registers and stages to spare, the products also lag a step behind, as in FlashAttention 3:
//
//	wait for A·B, shrink its sums, and make the terms of the k-tile before the next A
//	start X·Y for this k-tile, and then that A·B
//	wait for X·Y, and compute its terms while A·B runs
type sweep struct {
	*chain
	reach reach
	feed  feed

	ownRows []index.Index // in which the thread has scores
	rowOf   []int         // which of them each score is in

	results  map[*matMul][]*loop.Value
	totals   map[*ir.Value][]*loop.Value // the thread's part of each reduction, for each of its rows
	factors  []*loop.Value               // by which each row's sums must shrink, since its maximum rose in the latest k-tile
	isFenced bool                        // no register of a wgmma has been used since the last one started
	running  []*matMul                   // started and not yet waited for, oldest first
}

// feed brings a sweep's operands to shared memory. A step is one of its k-tiles, counted from the first.
type feed interface {
	stage(step index.Index) index.Index
	// await returns once a step's operands have arrived. The step ends by calling finish.
	await(step index.Index) (finish func())
	// inTurn starts a step's multiplies, when it is this warpgroup's turn.
	inTurn(start func())
	// release and releaseRows say that this warp has finished with a step's operands, and with each X.
	release(step index.Index)
	releaseRows()
}

func (c *chain) sweep(r reach, f feed) {
	w := &sweep{chain: c, reach: r, feed: f, results: map[*matMul][]*loop.Value{}, totals: map[*ir.Value][]*loop.Value{}}
	w.ownRows, w.rowOf = c.shallow[0].ownRows()
	for _, p := range c.products {
		w.results[p] = p.zeros()
	}
	for _, v := range c.reductions {
		w.totals[v] = slices.Repeat([]*loop.Value{c.Monoid(v).Identity}, len(w.ownRows))
	}
	if c.greatest != nil {
		w.factors = make([]*loop.Value, len(w.ownRows))
	}
	if c.lags() {
		w.runLagging()
	} else {
		w.loop(0, nil, w.step)
		f.releaseRows()
	}
	w.epilogue()
}

// loop runs the steps from some first one on. It carries the sums, the totals, and some more values, all in place.
func (w *sweep) loop(first int, state [][]*loop.Value, body func(step index.Index)) {
	for _, p := range w.products {
		state = append(state, w.results[p])
	}
	for _, v := range w.reductions {
		state = append(state, w.totals[v])
	}
	assign := func(values []*loop.Value) {
		for _, part := range state {
			values = values[copy(part, values):]
		}
	}
	assign(w.Fold(w.int32(index.Const(first)), w.reach.count, 1, slices.Concat(state...), func(counter *loop.Value, carried []*loop.Value) []*loop.Value {
		assign(carried)
		body(w.stepAt(counter))
		return slices.Concat(state...)
	}))
}

// step does all of one k-tile. Each product runs while the next one's A is computed.
func (w *sweep) step(step index.Index) {
	finish := w.feed.await(step)
	w.start(step, w.shallow...)
	s := w.scoresOf(step)
	s.weigh()
	for _, p := range w.products {
		w.hand(p, s.termsOf(p.product))
		w.start(step, p)
	}
	w.drain()
	w.feed.release(step)
	finish()
}

// runLagging waits for the products at the top of the next step. In the same basic block as the terms, ptxas would move the wait before them.
func (w *sweep) runLagging() {
	terms := make([][]*loop.Value, len(w.products))
	weigh := func(s *scores) {
		s.weigh()
		for i, p := range w.products {
			terms[i] = append(terms[i][:0], s.termsOf(p.product)...)
		}
		w.result(w.shallow[len(w.shallow)-1])
	}
	// handOver waits for the products of the step before some step, if there is one, and gives them its terms.
	handOver := func(step index.Index) {
		w.running = slices.Clone(w.products)
		w.drain()
		w.If(w.Imm(loop.Ne, w.int32(step), 0), func() { w.feed.release(step.Plus(-1)) }, nil)
		for i, p := range w.products {
			w.hand(p, terms[i])
		}
	}

	finish := w.feed.await(index.Const(0))
	w.start(index.Const(0), w.shallow...)
	weigh(w.scoresOf(index.Const(0)))
	finish()
	w.loop(1, append(slices.Clone(terms), w.factors), func(step index.Index) {
		handOver(step.Plus(-1))
		finish := w.feed.await(step)
		w.feed.inTurn(func() {
			w.start(step, w.shallow...)
			w.start(step.Plus(-1), w.products...)
		})
		weigh(w.scoresOf(step))
		finish()
	})
	w.feed.releaseRows()
	last := w.stepAt(w.Imm(loop.Add, w.reach.count, -1))
	handOver(last)
	w.start(last, w.products...)
	w.drain()
	w.feed.release(last)
}

func (w *sweep) scoresOf(step index.Index) *scores {
	return &scores{sweep: w, first: w.kTileOf(w.reach, step).Times(w.columns), stage: w.feed.stage(step)}
}

// start begins some multiplies of a step. Those in a row share one fence, which keeps ptxas from rounding an A
// after the next scores have begun, when there are no registers for both.
func (w *sweep) start(step index.Index, matMuls ...*matMul) {
	for _, p := range matMuls {
		if p.product.Transient {
			w.results[p] = p.zeros()
		}
		p.isFenced, w.isFenced = w.isFenced, true
		copy(w.results[p], p.multiply(w.results[p], w.feed.stage(step), min(p.k, p.kTile)))
		w.running = append(w.running, p)
	}
}

// result is a product's sums. If it is still running, this waits for it, and so for all that started before it.
func (w *sweep) result(p *matMul) []*loop.Value {
	if n := slices.Index(w.running, p) + 1; n > 0 {
		var sums []*loop.Value
		for _, done := range w.running[:n] {
			sums = append(sums, w.results[done]...)
		}
		sums = p.finish(sums, len(w.running)-n)
		for _, done := range w.running[:n] {
			sums = sums[copy(w.results[done], sums):]
		}
		w.running, w.isFenced = w.running[n:], false
	}
	return w.results[p]
}

func (w *sweep) drain() {
	if len(w.running) > 0 {
		w.result(w.running[len(w.running)-1])
	}
}

// rowTeam is how many neighbouring threads share a row.
func (w *sweep) rowTeam() int { return w.threads * len(w.ownRows) / w.rows }
