package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A staged k-tile is rows of 128 bytes, each of eight pieces. Piece p of row r lies in position p xor (r mod 8), so that
// eight neighbouring pieces are in different banks whether they are in a row or a column. This is wgmma's 128-byte swizzle.
const (
	rowBytes    = 128
	rowWords    = rowBytes / 4
	pieceBytes  = loop.MaxAccess
	swizzleRows = rowBytes / pieceBytes
)

// operand is one side of a matmul. Its axes are k and x, where x is m on the left and n on the right.
// A staged row runs the way that memory does: it is one x, or else one k of a square of the k-tile.
type operand struct {
	*matMul
	side   int
	value  *ir.Value
	dtype  ir.DType // as it is staged
	extent int      // in x
	tile   int
	first  index.Index // the tile's first x

	origin index.Index   // the row of shared memory where its first stage begins
	pitch  int           // rows from one stage to the next
	held   []*loop.Value // a left operand that is in registers and not staged: its words, fragment by fragment

	alongK     bool // its staged rows run along k
	transposed bool // memory runs along x, and it is transposed in registers, since ldmatrix cannot do so for 8-bit floats
	copied     bool // its pieces are in memory as they are, and need not pass through registers
}

func (mm *matMul) newOperand(side, extent int) *operand {
	v := mm.product.Args[side]
	return &operand{matMul: mm, side: side, value: v, dtype: mm.stagedType(v.DType), extent: extent}
}

// stagedType is an operand's own type if tensor cores multiply both operands as they are.
// Otherwise both are widened, exactly, to a half or a float32.
func (mm *matMul) stagedType(own ir.DType) ir.DType {
	left, right := mm.product.Args[0].DType, mm.product.Args[1].DType
	switch {
	case slices.Contains(mm.NarrowFloats, left) && slices.Contains(mm.NarrowFloats, right):
		return own
	case ir.F16.Holds(left) && ir.F16.Holds(right):
		return ir.F16
	}
	return ir.F32
}

// followMemory stages the operand the way that it lies.
func (o *operand) followMemory() {
	x := index.Of(o.Unknown(), o.extent) // and not the first, whose window may be in an image's margin
	o.runAlong(o.extent == 1 || o.k > 1 && o.Contiguous(o.value, func(k index.Index) index.Index { return o.flat(index.Const(0), x, k) }))
}

// runAlong makes the staged rows run along k, or else along x.
func (o *operand) runAlong(k bool) {
	o.transposed = !k && o.dtype.IsFP8()
	o.alongK = k || o.transposed
	o.copied = o.dtype == o.value.DType && !o.transposed && o.canCopy()
}

func (o *operand) perPiece() int { return pieceBytes / o.dtype.Size() }

func (o *operand) flat(item, x, k index.Index) index.Index {
	if o.side == 0 {
		return index.Flatten([]index.Index{item, x, k}, []int{o.matrices(), o.m, o.k})
	}
	return index.Flatten([]index.Index{item, k, x}, []int{o.matrices(), o.k, o.n})
}

// triangle says which half of the operand is zero, if either is.
func (o *operand) triangle() ir.Triangle {
	if t := o.product.Triangle; o.side == 0 && t != ir.LowerResult {
		return t
	}
	return ir.Whole
}

// canCopy reports whether every piece is 16 aligned bytes of an argument, or else lies wholly in the margin of a pad.
// A copy can zero only the end of a piece.
func (o *operand) canCopy() bool {
	v := o.value
	for v.Op.Class() == ir.View && len(v.Args) == 1 {
		v = v.Args[0]
	}
	along, across, zeroAtStart := o.k, o.extent, ir.UpperLeft
	if !o.alongK {
		along, across, zeroAtStart = o.extent, o.k, ir.LowerLeft
	}
	if v.Op != ir.OpArg || along%o.perPiece() != 0 || o.triangle() == zeroAtStart || o.alongK && o.product.Grouped == ir.Depth {
		return false
	}
	unknown := func(n int) index.Index { return index.Of(o.Unknown(), n) }
	x, k := unknown(across), o.vector(unknown(along/o.perPiece()), o.perPiece())
	if !o.alongK {
		x, k = k, x
	}
	at := o.flat(unknown(o.matrices()), x, k)
	straddles := slices.ContainsFunc(o.Inside(o.value, at), func(inside *loop.Value) bool { return inside.Lanes > 1 })
	return o.At(o.value, at).Lanes > 1 && !straddles && o.Alignment(o.Reads(o.value, at)[0]) == pieceBytes
}

// word is the position in shared memory of the piece that starts at (x, k) of a stage.
func (o *operand) word(stage, x, k index.Index) index.Index {
	row, column := x, k
	if !o.alongK {
		square, within := x.DivMod(o.Builder, o.kTile)
		row, column = square.Times(o.kTile).Add(k), within
	}
	_, phase := row.DivMod(o.Builder, swizzleRows)
	position := o.Op(loop.Xor, o.int32(column.Div(o.Builder, o.perPiece())), o.int32(phase))
	row = stage.Times(o.pitch).Add(o.origin).Add(row)
	return row.Times(rowWords).Add(index.Of(o.Convert(position, loop.I64), swizzleRows).Times(pieceBytes / 4))
}

// address is [operand.word] as instructions take it.
func (o *operand) address(stage, x, k index.Index) *loop.Value {
	return o.Op(loop.Add, o.Start(o.shared), o.int32(o.word(stage, x, k).Times(4)))
}

// piece is some bits that are still to be stored to shared memory.
type piece struct {
	word index.Index
	bits *loop.Value
}

func (mm *matMul) store(pieces []piece) {
	for _, p := range pieces {
		mm.Store(p.word.In(mm.Builder, mm.shared), p.bits)
	}
}

// fetch starts this thread's share of the copies of a k-tile, or else computes its share and returns it.
// If the k-tile is not wanted, the stage may get anything.
func (o *operand) fetch(kTile, stage index.Index, wanted *loop.Value) (pieces []piece) {
	if o.transposed {
		return o.fetchTransposed(kTile, stage)
	}
	n, lanes := o.perPiece(), index.Lanes(o.Builder, o.perPiece())
	for first := 0; first < o.tile*swizzleRows; first += o.threads {
		x, k := o.distribute(first, swizzleRows)
		k = k.Times(n)
		sourceX, sourceK := x, k.Add(lanes)
		if !o.alongK {
			k, x = o.distribute(first, o.tile/n)
			x = x.Times(n)
			sourceX, sourceK = x.Add(lanes), k
		}
		at, inside := o.source(kTile, sourceX, sourceK)
		if o.copied {
			o.copy(o.address(stage, x, k), at, o.length(kTile, x, k), wanted, inside)
		} else {
			pieces = append(pieces, piece{o.word(stage, x, k), o.compute(at, inside, n)})
		}
	}
	return pieces
}

// distribute gives neighbouring threads neighbouring positions in lines of some length, from a first position on.
func (k *kernel) distribute(first, length int) (line, position index.Index) {
	line, position = k.split(k.thread.Plus(first%length), index.CeilDiv(k.threads+first%length, length), length)
	return line.Plus(first / length), position
}

// source finds (x, k) of a k-tile in the operand, and the condition, if any, that k is not past its end, or outside its group.
// Past the end of x it repeats the edge; those sums are never stored.
func (o *operand) source(kTile, x, k index.Index) (at index.Index, inside *loop.Value) {
	x, _ = o.first.Add(x).Confine(o.Builder, o.extent)
	term := kTile.Times(o.kTile).Add(k)
	if k, inside = term.Confine(o.Builder, o.k); o.product.Grouped == ir.Depth {
		inside = o.group.Has(o.Builder, term)
	}
	return o.flat(o.item.Add(o.group.Index), x, k), inside
}

func (o *operand) compute(at index.Index, inside *loop.Value, lanes int) *loop.Value {
	bits := o.Splat(o.Bits(o.OperandOf(o.product, o.side, at), o.dtype), lanes)
	if inside != nil {
		bits = o.Select(inside, bits, o.Int(bits.Kind, 0))
	}
	return bits
}

// length is how many bytes of the piece at (x, k) come before the triangle that is zero.
func (o *operand) length(kTile, x, k index.Index) *loop.Value {
	whole := o.Int(loop.I32, pieceBytes)
	if o.triangle() == ir.Whole {
		return whole
	}
	toDiagonal := o.first.Add(x).Add(kTile.Times(o.kTile).Add(k).Times(-1))
	if !o.alongK {
		toDiagonal = toDiagonal.Times(-1)
	}
	return o.Max(o.Min(o.int32(toDiagonal.Plus(1).Times(o.dtype.Size())), whole), o.Int(loop.I32, 0))
}

// copy starts filling a piece with some bytes, if all the conditions hold, and the rest of it with zeros.
func (o *operand) copy(to *loop.Value, at index.Index, length *loop.Value, conditions ...*loop.Value) {
	for _, cond := range append(conditions, o.Inside(o.value, at)...) {
		if cond != nil {
			length = o.Select(cond, length, o.Int(loop.I32, 0))
		}
	}
	reads := o.Reads(o.value, at)
	if len(reads) == 0 { // it is plainly in a margin, and any address will do
		reads, length = []loop.Address{index.Const(0).In(o.Builder, o.Kernel.Buffers[0])}, o.Int(loop.I32, 0)
	}
	source := reads[0]
	offset := o.Imm(loop.Mul, o.Imm(loop.Add, source.Base, int64(source.Offset)), int64(o.dtype.Size()))
	o.asm("cp.async.cg.shared.global [$0], [$1], 16, $2;", 0, to, o.Op(loop.Add, o.Start(source.Buffer), offset), length)
}

// fetchTransposed makes pieces four at a time, from 16 words that each hold one k of four neighbours in x.
func (o *operand) fetchTransposed(kTile, stage index.Index) (pieces []piece) {
	const side = 4
	for first := 0; first < o.tile*swizzleRows/side; first += o.threads {
		k, x := o.distribute(first, o.tile/side)
		k = k.Times(pieceBytes)
		var transposed [side][]*loop.Value
		for top := 0; top < pieceBytes; top += side {
			var square [side]*loop.Value
			for i := range square {
				at, inside := o.source(kTile, o.vector(x, side), k.Plus(top+i))
				square[i] = o.Pack(o.compute(at, inside, side))
			}
			for i, word := range o.transposeBytes(square) {
				transposed[i] = append(transposed[i], word)
			}
		}
		for i, words := range transposed {
			pieces = append(pieces, piece{o.word(stage, x.Times(side).Plus(i), k), o.Join(words...)})
		}
	}
	return pieces
}

func (k *kernel) transposeBytes(w [4]*loop.Value) [4]*loop.Value {
	// A digit of the selector picks one of the eight bytes of two words.
	pick := func(x, y *loop.Value, selector int64) *loop.Value {
		return k.Call("llvm.nvvm.prmt", x, y, k.Int(loop.I32, selector))
	}
	w = [4]*loop.Value{pick(w[0], w[1], 0x6240), pick(w[0], w[1], 0x7351), pick(w[2], w[3], 0x6240), pick(w[2], w[3], 0x7351)}
	return [4]*loop.Value{pick(w[0], w[2], 0x5410), pick(w[1], w[3], 0x5410), pick(w[0], w[2], 0x7632), pick(w[1], w[3], 0x7632)}
}
