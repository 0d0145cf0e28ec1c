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

	alongK bool // its staged rows run along k
	copied bool // its pieces are in memory as they are, and need not pass through registers
	packed bool // each staged row is one block of NF4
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
	o.runAlong(o.liesAlongK())
	o.packed = o.canUnpack()
}

func (o *operand) liesAlongK() bool {
	x := o.unknown(o.extent) // and not the first, whose window may be in an image's margin
	return o.extent == 1 || o.k > 1 && o.Contiguous(o.value, func(k index.Index) index.Index { return o.flat(index.Const(0), x, k) })
}

// runAlong makes the staged rows run along k, or else along x. Tensor cores take 8-bit floats only along k,
// so the passes give them transposed copies; any other such operand is gathered byte by byte.
func (o *operand) runAlong(k bool) {
	o.alongK = k || o.dtype.IsFP8()
	o.copied = o.dtype == o.value.DType && o.canCopy()
}

// unknown stands for any index below n.
func (k *kernel) unknown(n int) index.Index { return index.Of(k.Unknown(), n) }

// along is the extent of the axis that staged rows run along.
func (o *operand) along() int {
	if o.alongK {
		return o.k
	}
	return o.extent
}

// anyRow is the flat index of some positions on that axis, in any row of any matrix.
func (o *operand) anyRow(positions index.Index) index.Index {
	if o.alongK {
		return o.flat(o.unknown(o.matrices()), o.unknown(o.extent), positions)
	}
	return o.flat(o.unknown(o.matrices()), positions, o.unknown(o.k))
}

func (o *operand) perPiece() int { return pieceBytes / o.dtype.Size() }
func (o *operand) perRow() int   { return rowBytes / o.dtype.Size() }

// lines is how many runs of memory a staged k-tile has. If they are longer than a row, it is several bands of that many rows.
func (o *operand) lines() int {
	if o.alongK {
		return o.tile
	}
	return o.kTile
}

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
	zeroAtStart := map[bool]ir.Triangle{true: ir.UpperLeft, false: ir.LowerLeft}[o.alongK]
	if v.Op != ir.OpArg || o.triangle() == zeroAtStart {
		return false
	}
	isRun := func(positions index.Index) bool {
		at := o.anyRow(positions)
		straddles := slices.ContainsFunc(o.Inside(o.value, at), func(inside *loop.Value) bool { return inside.Lanes > 1 })
		reads := o.Reads(o.value, at)
		return o.At(o.value, at).Lanes == at.Lanes() && !straddles && len(reads) > 0 && o.Alignment(reads[0]) == pieceBytes
	}
	n := o.perPiece()
	whole, rest := o.along()/n, o.along()%n
	if whole == 0 || !isRun(o.vector(o.unknown(whole), n)) {
		return false
	}
	// A row may end in a short piece, as a slice of longer rows does.
	return rest == 0 || isRun(index.Lanes(o.Builder, rest).Plus(whole*n)) && isRun(o.unknown(whole+1).Times(n))
}

// word is the position in shared memory of the piece that starts at (x, k) of a stage.
func (o *operand) word(stage, x, k index.Index) index.Index {
	line, along := x, k
	if !o.alongK {
		line, along = k, x
	}
	band, column := along.DivMod(o.Builder, o.perRow())
	row := band.Times(o.lines()).Add(line)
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
	if o.packed { // see [matMul.readBlocks]
		return nil
	}
	n, lanes := o.perPiece(), index.Lanes(o.Builder, o.perPiece())
	for first := 0; first < o.tile*o.kTile/n; first += o.threads {
		x, k := o.distribute(first, o.kTile/n)
		k = k.Times(n)
		sourceX, sourceK := x, k.Add(lanes)
		if !o.alongK {
			k, x = o.distribute(first, o.tile/n)
			x = x.Times(n)
			sourceX, sourceK = x.Add(lanes), k
		}
		switch at, inside := o.source(kTile, sourceX, sourceK); {
		case o.copied && o.along()%n != 0:
			at, length, inside := o.shortSource(kTile, x, k)
			o.copy(o.address(stage, x, k), at, o.Min(length, o.length(kTile, x, k)), wanted, inside)
		case o.copied:
			o.copy(o.address(stage, x, k), at, o.length(kTile, x, k), wanted, inside)
		default:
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

// source finds (x, k) of a k-tile in the operand, and the condition, if any, that k is not past its end.
// Past the end of x it repeats the edge; those sums are never stored.
func (o *operand) source(kTile, x, k index.Index) (at index.Index, inside *loop.Value) {
	x, _ = o.first.Add(x).Confine(o.Builder, o.extent)
	k, inside = kTile.Times(o.kTile).Add(k).Confine(o.Builder, o.k)
	return o.flat(o.item.Add(o.group.Index), x, k), inside
}

// shortSource is [operand.source] for the first element of a piece, in rows whose last piece is short. It also counts the piece's bytes.
func (o *operand) shortSource(kTile, x, k index.Index) (at index.Index, length, inside *loop.Value) {
	n, start := o.perPiece(), o.first.Add(x)
	if o.alongK {
		start = kTile.Times(o.kTile).Add(k)
	}
	piece, _ := start.Div(o.Builder, n).Confine(o.Builder, index.CeilDiv(o.along(), n))
	if moved := piece.Times(n).Add(start.Times(-1)); o.alongK {
		k = k.Add(moved)
	} else {
		x = x.Add(moved)
	}
	at, inside = o.source(kTile, x, k)
	return at, o.Max(o.int32(start.Times(-1).Plus(o.along()).Times(o.dtype.Size())), o.Int(loop.I32, 0)), inside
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
