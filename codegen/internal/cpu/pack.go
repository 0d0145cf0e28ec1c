package cpu

import (
	"math/bits"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// operand is one side of a matmul. Its axes are k and x, where x is m on the left and n on the right.
// Packed, it is a row of panels, one for each tile along x.
type operand struct {
	*matMul
	side           int
	value          *ir.Value
	flat           func(batch, x, k index.Index) index.Index
	chunkOf        func(part) index.Index
	extentX        int
	chunk          int  // how much of x is packed at once
	panel          int  // a tile's extent in x
	alongK         bool // neighbours in k are neighbours in memory
	rowByRow       bool // the packed form has each x's words together, and not each word's panel
	needsNoPacking bool // memory holds it in that form already, and tiles can read it there
	inPlace        bool // they do, and it is not packed
	panelSize      int
	packed         *loop.Buffer
}

func (mm *matMul) leftOperand(v *ir.Value) operand {
	o := operand{matMul: mm, value: v, extentX: mm.m,
		chunkOf: func(p part) index.Index { return p.strip },
		flat: func(batch, x, k index.Index) index.Index {
			return index.Flatten([]index.Index{batch, x, k}, []int{mm.batch, mm.m, mm.k})
		}}
	// A tile reads the left one word at a time, so it never needs transposing.
	o.rowByRow = o.liesAlongK()
	// Tiles of narrower vectors read a row so often that it must be packed clear of the other rows' cache sets.
	o.needsNoPacking = o.rowByRow && mm.lanes == 16 && o.isWordsInRows()
	return o
}

// isWordsInRows reports whether the operand is a mere view, each of whose rows is an unbroken run of words.
func (o *operand) isWordsInRows() bool {
	source := o.value
	for source.Op.Class() == ir.View && source.Op != ir.OpPad && len(source.Args) == 1 {
		source = source.Args[0]
	}
	triangle := o.Anchor().Triangle
	if source.Op != ir.OpArg || source.DType.Size()*o.perWord != 4 || o.k%o.perWord != 0 || triangle == ir.LowerLeft || triangle == ir.UpperLeft {
		return false
	}
	anywhere := o.flat(index.Of(o.Unknown(), o.batch), index.Of(o.Unknown(), o.extentX), index.Lanes(o.Builder, o.k))
	repeats := o.At(o.value, anywhere).Lanes == 1 // one element, broadcast along the row, has a single address too
	return !repeats && o.Reads(o.value, anywhere)[0].Base.Lanes == 1
}

// word loads one word of a part's k-tile, for row x of a panel.
func (o *operand) word(p part, panel index.Index, x int, word index.Index) *loop.Value {
	if !o.inPlace {
		return o.Load(o.packedAt(panel, x, word), 1)
	}
	row, _ := o.chunkOf(p).Times(o.chunk).Add(panel.Times(o.panel)).Plus(x).Confine(o.Builder, o.extentX)
	address := o.Reads(o.value, o.flat(p.batch, row, p.kTile.Times(o.kTile*o.perWord)))[0]
	further := word.Times(o.perWord).In(o.Builder, address.Buffer)
	address.Base, address.Offset = o.Op(loop.Add, address.Base, further.Base), address.Offset+further.Offset
	return o.Bitcast(o.Load(address, o.perWord), wordKind(o.perWord))
}

func (mm *matMul) rightOperand(v *ir.Value) operand {
	o := operand{matMul: mm, side: 1, value: v, extentX: mm.n, chunk: mm.blockColumns, panel: mm.tileColumns,
		chunkOf: func(p part) index.Index { return p.columns },
		flat: func(batch, x, k index.Index) index.Index {
			return index.Flatten([]index.Index{batch, k, x}, []int{mm.batch, mm.k, mm.n})
		}}
	o.prepare()
	return o
}

func (o *operand) liesAlongK() bool {
	x := index.Of(o.Unknown(), o.extentX) // the first may lie in padding, and read nothing
	return o.k > 1 && o.Contiguous(o.value, func(k index.Index) index.Index { return o.flat(index.Const(0), x, k) })
}

func (o *operand) prepare() {
	o.alongK = o.liesAlongK()
	if o.inPlace {
		return
	}
	// The slack takes stores that run past a panel's last word, and staggers panels in the cache.
	o.panelSize = o.panel*o.kTile + 16
	o.packed = o.Buffer(loop.Local, wordKind(o.perWord), o.chunk/o.panel*o.panelSize)
}

// packedAt is the address of a word in a panel.
func (o *operand) packedAt(panel index.Index, x int, word index.Index) loop.Address {
	within := word.Times(o.panel).Plus(x)
	if o.rowByRow {
		within = word.Plus(x * o.kTile)
	}
	return panel.Times(o.panelSize).Add(within).In(o.Builder, o.packed)
}

// region is the part of an operand that is packed at once.
type region struct {
	*operand
	item, firstX, firstK index.Index
	sizeX, sizeK         int
}

func (o *operand) pack(p part) {
	if o.inPlace {
		return
	}
	index.Chunk(o.Builder, o.chunkOf(p), o.extentX, o.chunk, func(firstX index.Index, sizeX int) {
		index.Chunk(o.Builder, p.kTile, o.k, o.kTile*o.perWord, func(firstK index.Index, sizeK int) {
			r := region{o, p.batch, firstX, firstK, sizeX, sizeK}
			switch {
			case o.rowByRow:
				r.copyRows()
			case o.alongK:
				r.transpose()
			default:
				r.copyColumns()
			}
		})
	})
}

func (r region) element(x, k index.Index, lanes int) *loop.Value {
	return r.Splat(r.Operand(r.side, r.flat(r.item, r.firstX.Add(x), r.firstK.Add(k))), lanes)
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
	index.Chunks(r.Builder, r.sizeX, r.panel, func(first index.Index, rows int) {
		r.eachRun(func(word index.Index, _ int, fetch func(index.Index) *loop.Value) {
			for x := range rows {
				r.Store(r.packedAt(first.Div(r.Builder, r.panel), x, word), fetch(first.Plus(x)))
			}
		})
	})
}

// transpose reads squares of lanes × lanes words along k, and transposes them in registers.
func (r region) transpose() {
	zero := r.Int(r.packed.Kind, 0)
	index.Chunks(r.Builder, r.sizeX, r.lanes, func(first index.Index, rows int) {
		panel, within := first.DivMod(r.Builder, r.panel)
		r.eachRun(func(word index.Index, words int, fetch func(index.Index) *loop.Value) {
			square := make([]*loop.Value, r.lanes)
			for x := range square {
				square[x] = r.Extend(fetch(first.Plus(min(x, rows-1))), zero, r.lanes)
			}
			transposeSquare(r.Builder, square)
			for w, vector := range square[:words] {
				r.Store(panel.Times(r.panelSize).Add(word.Plus(w).Times(r.panel)).Add(within).In(r.Builder, r.packed), vector)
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
	// Vectors are read on their own boundaries, where views seldom jump. A panel of the left operand is then cut
	// from two of them, and stored at a width that is a power of two; the next word overwrites the excess.
	lanes, piece, span := r.lanes, r.lanes, r.panel
	if r.side == 0 {
		piece = 1 << bits.Len(uint(r.panel-1))
		lanes, span = max(r.lanes, piece), r.chunk
	}
	index.Chunks(r.Builder, r.sizeK, r.perWord, func(k index.Index, depth int) {
		index.Chunks(r.Builder, r.sizeX, span, func(first index.Index, n int) {
			var vectors []*loop.Value
			for x := 0; x < n; x += lanes {
				vectors = append(vectors, r.Extend(r.column(first.Plus(x), min(lanes, n-x), k, depth), r.Int(r.packed.Kind, 0), lanes))
			}
			for x := 0; x < n; x += min(piece, r.panel) {
				v := r.Window(vectors[x/lanes], vectors[min(x/lanes+1, len(vectors)-1)], x%lanes, piece)
				r.Store(r.packedAt(first.Div(r.Builder, r.panel).Plus(x/r.panel), x%r.panel, k.Div(r.Builder, r.perWord)), v)
			}
		})
	})
}

// column computes one word, of depth elements from k on, for each of n neighbours in x.
func (r region) column(x index.Index, n int, k index.Index, depth int) *loop.Value {
	x = x.Add(index.Lanes(r.Builder, n))
	word := r.element(x, k, n)
	if r.perWord == 2 {
		word = r.Imm(loop.ShiftRight, r.Bitcast(word, loop.I32), 16)
	}
	if depth == 2 {
		word = r.Op(loop.Or, word, r.Bitcast(r.element(x, k.Plus(1), n), loop.I32))
	}
	return word
}
