package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// scalarCores multiplies float32s, which tensor cores would round, with fused multiply-adds.
// The threads form a grid over the tile, and each has the sums where its few rows and columns cross.
type scalarCores struct {
	*matMul
	immediate
	across int // threads in a row of the grid
}

const pieceFloats = pieceBytes / 4

// lines lists the x that this thread has of an operand. Neighbouring threads have neighbouring pieces.
func (c scalarCores) lines(o *operand) (lines []index.Index) {
	down, across := c.split(c.thread, c.threads/c.across, c.across)
	own, threads, run := down, c.threads/c.across, 1
	if o == c.b {
		own, threads = across, c.across
	}
	if !o.alongK {
		run = pieceFloats
	}
	for i := range o.tile / threads {
		lines = append(lines, own.Plus(i/run*threads).Times(run).Plus(i%run))
	}
	return lines
}

func (c scalarCores) position(i int) (row, column index.Index) {
	columns := c.lines(c.b)
	return c.lines(c.a)[i/len(columns)], columns[i%len(columns)]
}

// load reads four elements of each of this thread's lines, from k on.
func (c scalarCores) load(o *operand, stage, k index.Index) [][pieceFloats]*loop.Value {
	lines := c.lines(o)
	elements := make([][pieceFloats]*loop.Value, len(lines))
	for i, x := range lines {
		first, p := i-i%pieceFloats, 0
		if !o.alongK { // each four lines share four pieces
			x, p = lines[first], i%pieceFloats
		}
		piece := c.Load(o.word(stage, x, k.Plus(p)).In(c.Builder, c.shared), pieceFloats)
		for lane := range pieceFloats {
			if o.alongK {
				elements[i][lane] = c.Lane(piece, lane)
			} else {
				elements[first+lane][p] = c.Lane(piece, lane)
			}
		}
	}
	return elements
}

func (c scalarCores) multiply(sums []*loop.Value, stage index.Index, depth int) []*loop.Value {
	return index.Fold(c.Builder, index.CeilDiv(depth, pieceFloats), sums, func(step index.Index, sums []*loop.Value) (next []*loop.Value) {
		left, right := c.load(c.a, stage, step.Times(pieceFloats)), c.load(c.b, stage, step.Times(pieceFloats))
		for i, sum := range sums {
			for p := range pieceFloats {
				sum = c.MulAdd(left[i/len(right)][p], right[i%len(right)][p], sum)
			}
			next = append(next, sum)
		}
		return next
	})
}
