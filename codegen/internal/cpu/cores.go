package cpu

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// tile is the part of a product whose sums stay in registers, and where its operands and those sums lie in memory.
type tile struct {
	rows, columns int
	left, right   func(x int, word index.Index) loop.Address // x is a row of the tile on the left, and a column on the right
	sums          func(row, column int) loop.Address

	// adds is the condition that memory holds earlier sums to add to, or nil if it never does.
	adds *loop.Value
}

// cores is what multiplies: the vector unit or AMX's. A loop over a tile's words carries the values that they hand from call to call.
type cores interface {
	open(t tile) []*loop.Value
	// multiply adds the products of n words, which is a multiple of [wordUnit].
	multiply(t tile, sums []*loop.Value, first index.Index, n int) []*loop.Value
	close(t tile, sums []*loop.Value)
}

// usesTiles reports whether products of a type go to AMX.
func (m Machine) usesTiles(dtype ir.DType) bool { return m.cpu.HasTiles && ir.BF16.Holds(dtype) }

// perWord is how many elements of a type go in a word.
func (m Machine) perWord(dtype ir.DType) int {
	if m.usesTiles(dtype) || m.cpu.DotsBF16 && ir.BF16.Holds(dtype) {
		return 2
	}
	return 1
}

func wordKind(perWord int) loop.Kind { return []loop.Kind{1: loop.F32, 2: loop.I32}[perWord] }

// wordUnit is how many words the cores take at once. Packing pads an operand to a multiple of it, with zeros.
func (m Machine) wordUnit(dtype ir.DType) int {
	if m.usesTiles(dtype) {
		return amxSide
	}
	return 1
}

// withCores builds code that multiplies operands of a type.
func (m Machine) withCores(b *loop.Builder, dtype ir.DType, build func(cores)) {
	if !m.usesTiles(dtype) {
		build(vectorCores{b, m.cpu.Lanes, m.perWord(dtype)})
		return
	}
	var unit tileUnit = realTiles{b}
	if m.target.LowersTiles {
		unit = newLoweredTiles(b)
	}
	unit.configure()
	build(amxCores{b, unit})
	unit.release()
}

// vectorCores add an outer product for each word: a vector of the right operand times each of the left's words in turn.
type vectorCores struct {
	*loop.Builder
	lanes, perWord int
}

func (c vectorCores) open(t tile) []*loop.Value {
	return slices.Repeat([]*loop.Value{c.Splat(c.Float(0), c.lanes)}, t.rows*t.columns/c.lanes)
}

func (c vectorCores) multiply(t tile, sums []*loop.Value, first index.Index, n int) []*loop.Value {
	sums = slices.Clone(sums)
	right := make([]*loop.Value, t.columns/c.lanes)
	for word := range n {
		for v := range right {
			right[v] = c.Load(t.right(v*c.lanes, first.Plus(word)), c.lanes)
		}
		for row := range t.rows {
			address := t.left(row, first.Plus(word)) // of two halves, if the operand is read in place
			left := c.Splat(c.Bitcast(c.Load(address, 32/address.Buffer.Kind.Bits()), wordKind(c.perWord)), c.lanes)
			for v, r := range right {
				sums[row*len(right)+v] = multiplyAdd(c.Builder, left, r, sums[row*len(right)+v])
			}
		}
	}
	return sums
}

// close adds the earlier sums last, which keeps rounding errors smaller than one long chain would.
func (c vectorCores) close(t tile, sums []*loop.Value) {
	vectors := t.columns / c.lanes
	store := func(adds bool) {
		for n, sum := range sums {
			address := t.sums(n/vectors, n%vectors*c.lanes)
			if adds {
				sum = c.Op(loop.Add, c.Load(address, c.lanes), sum)
			}
			c.Store(address, sum)
		}
	}
	t.either(c.Builder, func() { store(true) }, func() { store(false) })
}

// either builds the code for a tile that adds to earlier sums, and for one that does not.
func (t tile) either(b *loop.Builder, adding, fresh func()) {
	switch {
	case t.adds == nil:
		fresh()
	case t.adds.Op == loop.Const:
		adding()
	default:
		b.If(t.adds, adding, fresh)
	}
}

// multiplyAdd adds the products of two vectors of words to sum.
func multiplyAdd(b *loop.Builder, x, y, sum *loop.Value) *loop.Value {
	if x.Kind == loop.I32 {
		return b.Call("llvm.x86.avx512bf16.dpbf16ps.512", sum, x, y)
	}
	return b.MulAdd(x, y, sum)
}

// sweep adds a tile's words from one to another, step at a time. There are at most n.
func sweep(b *loop.Builder, c cores, t tile, sums []*loop.Value, from, to *loop.Value, step, n int) []*loop.Value {
	return b.Fold(from, to, step, sums, func(word *loop.Value, carried []*loop.Value) []*loop.Value {
		return c.multiply(t, carried, index.Of(word, max(n, 2)), step)
	})
}
