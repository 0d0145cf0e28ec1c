package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A block of NF4 fills one staged row of 16-bit floats, whichever way the rows run, and one thread unpacks it.
// It scales and rounds the 16 levels once, and then only permutes their bytes.
//
// Blocks are 34 bytes long, so eight of them are whole pieces, and block j of those begins 2j bytes into a window of three pieces.
const (
	alignedBlocks = 8
	windowWords   = 3 * pieceBytes / 4
)

// blockAt finds the block of NF4 that 64 elements of the operand are, in order. The argument is nil if they are none.
func (o *operand) blockAt(at index.Index) (arg *ir.Value, block index.Index) {
	arg, source := o.Unpacks(o.value, at)
	block, within := source.DivMod(o.Builder, ir.NF4Block)
	if block.Lanes() > 1 || within.String() != index.Lanes(o.Builder, ir.NF4Block).String() {
		return nil, block
	}
	return arg, block
}

// inBlocks returns the NF4 argument that the operand reads, if its rows are whole blocks of that.
func (o *operand) inBlocks() *ir.Value {
	if o.along()%ir.NF4Block != 0 {
		return nil
	}
	arg, _ := o.blockAt(o.anyRow(o.vector(o.unknown(o.along()/ir.NF4Block), ir.NF4Block)))
	return arg
}

// canUnpack reports whether the operand is such blocks, rounded once to the 16 bits that are staged.
func (o *operand) canUnpack() bool {
	v := o.value
	for len(v.Args) == 1 && (v.Op.Class() == ir.View || v.Op == ir.OpCast && (v.DType == o.dtype || v.DType == ir.F32)) {
		v = v.Args[0]
	}
	fits := o.triangle() == ir.Whole && o.dtype == o.value.DType && o.kTile == ir.NF4Block
	return fits && v.Size()%(alignedBlocks*ir.NF4Block) == 0 && o.inBlocks() == v
}

// stagedRow is a thread's row of a k-tile of a packed operand.
type stagedRow struct {
	*operand
	x, k       index.Index // where it begins
	exists     *loop.Value // nil unless some threads have none
	blocks     *loop.Buffer
	group, nth index.Index // it is the nth block of a group of eight
	conditions []*loop.Value
}

// kTileAt is the nearest k-tile that there is, for a fetch that may be past the last.
func (mm *matMul) kTileAt(i index.Index) index.Index {
	kTile, _ := i.Confine(mm.Builder, mm.kTiles())
	return kTile
}

// packedRows lists this thread's rows of a k-tile. Eight neighbouring threads have rows in different banks.
func (mm *matMul) packedRows(kTile index.Index) (rows []stagedRow) {
	for _, o := range []*operand{mm.a, mm.b} {
		for first := 0; o.packed && first < o.tile; first += o.threads {
			r, lanes := stagedRow{operand: o}, index.Lanes(o.Builder, ir.NF4Block)
			r.x, r.exists = o.thread.Plus(first).Confine(o.Builder, o.tile)
			sourceX, sourceK := r.x, lanes
			if !o.alongK {
				at := o.unflatten(r.x, []int{o.kTile / swizzleRows, o.tile / o.kTile, swizzleRows})
				r.x, r.k = at[1].Times(o.kTile), at[0].Times(swizzleRows).Add(at[2])
				sourceX, sourceK = r.x.Add(lanes), r.k
			}
			at, inside := o.source(mm.kTileAt(kTile), sourceX, sourceK)
			arg, block := o.blockAt(at)
			r.blocks, r.conditions = o.BufferOf(arg), append(o.Inside(o.value, at), inside)
			r.group, r.nth = block.DivMod(o.Builder, alignedBlocks)
			rows = append(rows, r)
		}
	}
	return rows
}

// readBlocks starts loading this thread's blocks of a k-tile, for [matMul.unpackBlocks] to stage when they have had time to arrive.
func (mm *matMul) readBlocks(kTile index.Index) (words []*loop.Value) {
	for _, r := range mm.packedRows(kTile) {
		window := r.group.Times(alignedBlocks * ir.NF4BlockBytes).Add(r.nth.Times(ir.NF4Block / 2))
		for first := 0; first < 4*windowWords; first += pieceBytes {
			piece := mm.Pack(mm.Load(window.Plus(first).In(mm.Builder, r.blocks), pieceBytes))
			for i := range piece.Lanes {
				words = append(words, mm.Lane(piece, i))
			}
		}
	}
	return words
}

func (mm *matMul) unpackBlocks(kTile, stage index.Index, words []*loop.Value) {
	for i, r := range mm.packedRows(kTile) {
		unpack := func() { r.unpack(stage, words[i*windowWords:][:windowWords]) }
		if r.exists == nil {
			unpack()
		} else {
			mm.If(r.exists, unpack, nil)
		}
	}
}

func (r stagedRow) unpack(stage index.Index, window []*loop.Value) {
	scale, codes := r.align(window)
	levels := r.scaledLevels(scale)
	const half = ir.NF4Block / 2
	for piece := range half / r.perPiece() {
		var front, back []*loop.Value
		for _, word := range codes[2*piece:][:2] {
			// A selector has four digits, of three bits each. The fourth bit of a code then chooses between two results.
			low, top := r.Imm(loop.And, word, 0x77777777), r.Imm(loop.Or, r.Imm(loop.And, r.Imm(loop.ShiftRight, word, 1), 0x44444444), 0x32103210)
			for _, shift := range []int64{0, 16} {
				low, top := r.Imm(loop.ShiftRight, low, shift), r.Imm(loop.ShiftRight, top, shift)
				var bytes [2]*loop.Value
				for i, l := range levels {
					bytes[i] = r.permute(r.permute(l[0], l[1], low), r.permute(l[2], l[3], low), top)
				}
				front = append(front, r.permute(bytes[0], bytes[1], r.Int(loop.I32, 0x6240)))
				back = append(back, r.permute(bytes[0], bytes[1], r.Int(loop.I32, 0x7351)))
			}
		}
		for i, words := range [][]*loop.Value{front, back} {
			x, k := r.x, r.k
			if along := piece*r.perPiece() + i*half; r.alongK {
				k = k.Plus(along)
			} else {
				x = x.Plus(along)
			}
			r.Store(r.word(stage, x, k).In(r.Builder, r.shared), r.Join(words...))
		}
	}
}

// align finds a block's scale and its words of codes in its window. The scale is zero if the row is not inside the operand.
func (r stagedRow) align(window []*loop.Value) (scale *loop.Value, codes []*loop.Value) {
	bit := func(n int) *loop.Value { return r.Imm(loop.Ne, r.Imm(loop.And, r.int32(r.nth), int64(n)), 0) }
	for _, words := range []int{2, 1} {
		shifted := make([]*loop.Value, len(window)-words)
		for i := range shifted {
			shifted[i] = r.Select(bit(2*words), window[i+words], window[i])
		}
		window = shifted
	}
	selector := func(odd, even int64) *loop.Value {
		return r.Select(bit(1), r.Int(loop.I32, odd), r.Int(loop.I32, even))
	}
	scale = r.Bitcast(r.permute(window[0], r.Int(loop.I32, 0), selector(0x3244, 0x1044)), loop.F32)
	for _, inside := range r.conditions {
		if inside != nil {
			scale = r.Select(inside, scale, r.Float(0))
		}
	}
	for i, next := range window[1:] {
		codes = append(codes, r.permute(window[i], next, selector(0x7654, 0x5432)))
	}
	return scale, codes
}

// scaledLevels gives the low bytes of the 16 values that a block's elements can have, and then the high bytes.
func (r stagedRow) scaledLevels(scale *loop.Value) (planes [2][]*loop.Value) {
	pair := func(levels []float32) *loop.Value {
		scaled := func(i int) *loop.Value { return r.Op(loop.Mul, r.Float(float64(levels[i])), scale) }
		return r.roundPair(scaled(0), scaled(1), r.dtype)
	}
	for levels := range slices.Chunk(ir.NF4Levels[:], 4) {
		front, back := pair(levels), pair(levels[2:])
		for i, selector := range []int64{0x6420, 0x7531} {
			planes[i] = append(planes[i], r.permute(front, back, r.Int(loop.I32, selector)))
		}
	}
	return planes
}

// permute picks four of the eight bytes of two words, by the four lowest hexadecimal digits of a selector.
func (k *kernel) permute(x, y, selector *loop.Value) *loop.Value {
	return k.Call("llvm.nvvm.prmt", x, y, selector)
}

// shuffleLevels has an NF4 argument look its levels up in the lanes of the warp, which takes one instruction for each element.
// All the warp must then read it together, in even runs within half a block.
func (k *kernel) shuffleLevels(arg *ir.Value) {
	own, lane := k.Float(0), k.int32(k.member(len(ir.NF4Levels)))
	for code, level := range ir.NF4Levels {
		own = k.Select(k.Imm(loop.Eq, lane, int64(code)), k.Float(float64(level)), own)
	}
	k.Provide(arg, func(at index.Index) *loop.Value {
		scale, codes := k.loadRun(arg, at)
		for i, code := range codes { // only five bits name the lane, and both halves of the warp have all the levels
			codes[i] = k.Together("llvm.nvvm.shfl.sync.idx.f32", loop.F32, k.Int(loop.I32, -1), own, code, k.Int(loop.I32, warpSize-1))
		}
		return k.Op(loop.Mul, k.Join(codes...), scale)
	})
}

// loadRun loads the scale of such a run, and a word for each element, whose four lowest bits are its code.
func (k *kernel) loadRun(arg *ir.Value, at index.Index) (scale *loop.Value, codes []*loop.Value) {
	twoBytes := func(at index.Index) *loop.Value {
		return k.ZeroExtend(k.Bitcast(k.Load(at.In(k.Builder, k.BufferOf(arg)), 2), loop.I16), loop.I32)
	}
	halves, position := at.Add(index.Lanes(k.Builder, at.Lanes()).Times(-1)).DivMod(k.Builder, ir.NF4Block/2)
	block, half := halves.DivMod(k.Builder, 2)
	start := block.Times(ir.NF4BlockBytes)
	for i := range at.Lanes() {
		pair := twoBytes(start.Add(position).Plus(ir.NF4ScaleBytes + i/2*2))
		codes = append(codes, k.Op(loop.ShiftRight, pair, k.int32(half.Times(4).Plus(i%2*8))))
	}
	return k.Bitcast(k.Imm(loop.ShiftLeft, twoBytes(start), 16), loop.F32), codes
}
