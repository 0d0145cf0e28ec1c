package cpu

import (
	"math/bits"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// operand is one side of a product. Its axes are k and x, where x is m on the left and n on the right.
//
// Packing computes it, so views and casts on it cost no pass of their own. Packed, it is a row of panels, one for each tile
// along x, and holds words of 32 bits: one float32, or two bfloat16s that are neighbours in k. An 8-bit float is widened to one
// or the other, which is exact. Every panel is a full one: past the edge of x it has stale numbers, whose sums are never read.
type operand struct {
	*kernel
	side              int
	value             *ir.Value
	fetch             func(at index.Index) *loop.Value
	batch, extentX, k int
	perWord           int
	alongK            bool           // neighbours in k are neighbours in memory
	rowByRow          bool           // the packed form has each x's words together, and not each word's panel
	terms             *element.Group // if not nil, every other term is packed as zero, or not at all

	panel, depth int // a panel's extent in x, and in words
	unit         int // the words that are packed are padded with zeros to a multiple of this
	panelSize    int
	packed       *loop.Buffer
}

// newOperand finds how a side of a product lies in memory. The cores take it either as a tile's left operand, or as its right.
func (k *kernel) newOperand(product *ir.Value, side int, onLeft bool) *operand {
	v := product.Args[side]
	fetch := func(at index.Index) *loop.Value { return k.OperandOf(product, side, at) }
	o := &operand{kernel: k, side: side, value: v, fetch: fetch, perWord: k.perWord(v.DType), unit: k.wordUnit(v.DType),
		batch: v.Shape[:v.Rank()-2].Size(), extentX: v.Dim(side - 2), k: v.Dim(-1 - side)}
	x := index.Of(k.Unknown(), o.extentX) // the first may lie in padding, and read nothing
	o.alongK = o.k > 1 && k.Contiguous(v, func(k index.Index) index.Index { return o.flat(index.Const(0), x, k) })
	// The vector unit reads the left one word at a time, so there it never needs transposing.
	o.rowByRow = onLeft && (o.alongK || k.usesTiles(v.DType))
	return o
}

func (o *operand) flat(item, x, k index.Index) index.Index {
	if o.side == 0 {
		return index.Flatten([]index.Index{item, x, k}, []int{o.batch, o.extentX, o.k})
	}
	return index.Flatten([]index.Index{item, k, x}, []int{o.batch, o.k, o.extentX})
}

// words is the whole extent in k, with its padding.
func (o *operand) words() int { return roundUp(index.CeilDiv(o.k, o.perWord), o.unit) }

// allocate makes room for some panels.
func (o *operand) allocate(panels, panel, depth int) {
	// The slack takes stores that run past a panel's last word, and staggers panels in the cache.
	o.panel, o.depth, o.panelSize = panel, depth, roundUp(panel*depth, lineWords)+lineWords
	o.packed = o.Buffer(loop.Local, wordKind(o.perWord), panels*o.panelSize)
}

// packedAt is the address of a word in a panel.
func (o *operand) packedAt(panel, x, word index.Index) loop.Address {
	within := word.Times(o.panel).Add(x)
	if o.rowByRow {
		within = x.Times(o.depth).Add(word)
	}
	return panel.Times(o.panelSize).Add(within).In(o.Builder, o.packed)
}

// inPanel locates the words of one panel, for a [tile].
func (o *operand) inPanel(panel index.Index) func(x int, word index.Index) loop.Address {
	return func(x int, word index.Index) loop.Address { return o.packedAt(panel, index.Const(x), word) }
}

// region is the part of an operand that is packed at once, into the panels from firstPanel on and their words from firstWord on.
type region struct {
	*operand
	item, firstX, firstK, firstPanel, firstWord index.Index
	sizeX, sizeK                                int
}

func (r region) pack() {
	switch {
	case r.rowByRow && r.alongK:
		r.copyRows()
	case r.rowByRow:
		r.transposeColumns()
	case r.alongK:
		r.transposeRows()
	default:
		r.copyColumns()
	}
	r.pad()
}

// put stores words, which are neighbours in the packed form, from that of x on.
func (r region) put(x, word index.Index, words *loop.Value) {
	panel, within := x.DivMod(r.Builder, r.panel)
	r.Store(r.packedAt(r.firstPanel.Add(panel), within, r.firstWord.Add(word)), words)
}

func (r region) zero() *loop.Value { return r.Int(r.packed.Kind, 0) }

func (r region) pad() {
	used := index.CeilDiv(r.sizeK, r.perWord)
	switch missing := roundUp(used, r.unit) - used; {
	case missing == 0:
	case r.rowByRow:
		index.Each(r.Builder, r.sizeX, func(x index.Index) { r.put(x, index.Const(used), r.Splat(r.zero(), missing)) })
	default:
		index.Each(r.Builder, index.CeilDiv(r.sizeX, r.panel), func(panel index.Index) {
			index.Each(r.Builder, missing, func(word index.Index) { r.put(panel.Times(r.panel), word.Plus(used), r.Splat(r.zero(), r.panel)) })
		})
	}
}

func (r region) element(x, k index.Index, lanes int) *loop.Value {
	v := r.fetch(r.flat(r.item, r.firstX.Add(x), r.firstK.Add(k)))
	if r.terms != nil {
		v = r.Select(r.terms.Has(r.Builder, r.firstK.Add(k)), v, r.Float(0))
	}
	return r.Splat(v, lanes)
}

// eachRun covers k with vectors of words. fetch computes the current one for some x.
func (r region) eachRun(body func(word index.Index, words int, fetch func(x index.Index) *loop.Value)) {
	index.Chunks(r.Builder, r.sizeK, r.lanes*r.perWord, func(k index.Index, n int) {
		words := index.CeilDiv(n, r.perWord)
		body(k.Div(r.Builder, r.perWord), words, func(x index.Index) *loop.Value {
			run := r.element(x, k.Add(index.Lanes(r.Builder, n)), n)
			if r.perWord == 2 {
				return r.Bitcast(r.Extend(r.BF16Bits(run), r.Int(loop.I16, 0), 2*words), loop.I32)
			}
			return run
		})
	})
}

func (r region) copyRows() {
	const mostUnrolled = 8
	index.Chunks(r.Builder, r.sizeX, min(r.panel, mostUnrolled), func(first index.Index, rows int) {
		r.eachRun(func(word index.Index, _ int, fetch func(index.Index) *loop.Value) {
			for x := range rows {
				r.put(first.Plus(x), word, fetch(first.Plus(x)))
			}
		})
	})
}

// transposeRows reads squares of lanes × lanes words along k, and transposes them in registers.
func (r region) transposeRows() {
	index.Chunks(r.Builder, r.sizeX, r.lanes, func(first index.Index, rows int) {
		r.eachRun(func(word index.Index, words int, fetch func(index.Index) *loop.Value) {
			square := make([]*loop.Value, r.lanes)
			for x := range square {
				square[x] = r.Extend(fetch(first.Plus(min(x, rows-1))), r.zero(), r.lanes)
			}
			transposeSquare(r.Builder, square)
			for w, vector := range square[:words] {
				r.put(first, word.Plus(w), vector)
			}
		})
	})
}

// transposeColumns does the same with squares that it reads along x.
func (r region) transposeColumns() {
	index.Chunks(r.Builder, r.sizeK, r.lanes*r.perWord, func(k index.Index, depth int) {
		index.Chunks(r.Builder, r.sizeX, r.lanes, func(first index.Index, rows int) {
			square := make([]*loop.Value, r.lanes)
			for w := range square {
				square[w] = r.Splat(r.zero(), r.lanes)
				if done := w * r.perWord; done < depth {
					square[w] = r.Extend(r.column(first, rows, k.Plus(done), min(r.perWord, depth-done)), r.zero(), r.lanes)
				}
			}
			transposeSquare(r.Builder, square)
			for x, vector := range square[:rows] {
				r.put(first.Plus(x), k.Div(r.Builder, r.perWord), vector)
			}
		})
	})
}

// transposeSquare swaps the off-diagonal blocks of each size in turn.
func transposeSquare(b *loop.Builder, rows []*loop.Value) {
	n := len(rows)
	for size := n / 2; size > 0; size /= 2 {
		upper, lower := make([]int, n), make([]int, n)
		for lane := range n {
			if upper[lane], lower[lane] = lane, lane+size; lane&size != 0 {
				upper[lane], lower[lane] = n+lane-size, n+lane
			}
		}
		for i := range rows {
			if i&size == 0 {
				rows[i], rows[i+size] = b.Shuffle(rows[i], rows[i+size], upper), b.Shuffle(rows[i], rows[i+size], lower)
			}
		}
	}
}

// copyColumns reads along x, one word of k at a time, and distributes the vectors among the panels.
func (r region) copyColumns() {
	// Vectors are read on their own boundaries, where views seldom jump. A panel that is no whole number of them is then
	// cut from two, and stored at a width that is a power of two; the next word overwrites the excess.
	lanes, piece, span := r.lanes, r.lanes, r.panel
	if r.panel%r.lanes != 0 {
		piece = 1 << bits.Len(uint(r.panel-1))
		lanes = max(r.lanes, piece)
		for span%lanes != 0 {
			span += r.panel
		}
	}
	index.Chunks(r.Builder, r.sizeK, r.perWord, func(k index.Index, depth int) {
		index.Chunks(r.Builder, r.sizeX, span, func(first index.Index, n int) {
			var vectors []*loop.Value
			for x := 0; x < n; x += lanes {
				vectors = append(vectors, r.Extend(r.column(first.Plus(x), min(lanes, n-x), k, depth), r.zero(), lanes))
			}
			for x := 0; x < n; x += min(piece, r.panel) {
				r.put(first.Plus(x), k.Div(r.Builder, r.perWord), r.Window(vectors[x/lanes], vectors[min(x/lanes+1, len(vectors)-1)], x%lanes, piece))
			}
		})
	})
}

// column computes one word, of depth elements from k on, for each of n neighbours in x.
func (r region) column(x index.Index, n int, k index.Index, depth int) *loop.Value {
	x = x.Add(index.Lanes(r.Builder, n))
	even, odd := r.element(x, k, n), r.Float(0)
	if r.perWord == 1 {
		return even
	} else if depth == 2 {
		odd = r.element(x, k.Plus(1), n)
	}
	return r.pair(even, odd)
}

// pair makes words of two vectors that bfloat16s hold exactly.
func (k *kernel) pair(even, odd *loop.Value) *loop.Value {
	return k.Op(loop.Or, k.Imm(loop.ShiftRight, k.Bitcast(even, loop.I32), 16), k.Bitcast(odd, loop.I32))
}

func roundUp(n, unit int) int { return index.CeilDiv(n, unit) * unit }
