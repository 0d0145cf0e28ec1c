package ptx

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// A tensor-core instruction gives a warp 16 rows of sums, in fragments of 8 columns, from two pieces of k.
// Of each fragment, lane 4g+t holds columns 2t and 2t+1 of rows g and g+8.
const (
	fragmentRows    = 16
	fragmentColumns = 8
	fragmentSums    = 4
	fragmentWords   = 4 // of a left operand, which lie as two fragments of sums do
	stepPieces      = 2
)

// positionInStrip says where a thread's ith sum lies in its warp's row of fragments.
func (k *kernel) positionInStrip(i int) (row, column index.Index) {
	g, t := k.split(k.member(warpSize), warpSize/4, 4)
	return g.Plus(i / 2 % 2 * 8), t.Times(2).Plus(i/fragmentSums*fragmentColumns + i%2)
}

// warpCores multiplies with mma.sync, from registers that ldmatrix fills.
type warpCores struct {
	*matMul
	immediate
	height, width int // of a warp's part of the tile
}

// corner is where this warp's part of the tile begins.
func (c warpCores) corner() (row, column index.Index) {
	down, across := c.split(c.thread.Div(c.Builder, warpSize), c.rows/c.height, c.columns/c.width)
	return down.Times(c.height), across.Times(c.width)
}

func (c warpCores) position(i int) (row, column index.Index) {
	perStrip := c.width / fragmentColumns * fragmentSums
	top, left := c.corner()
	row, column = c.positionInStrip(i % perStrip)
	return top.Add(row).Plus(i / perStrip * fragmentRows), left.Add(column)
}

// patchCorner is for a warp that is one patch wide.
func (c warpCores) patchCorner(patch index.Index) (row, column index.Index) {
	top, left := c.corner()
	return top.Add(patch.Times(fragmentRows)), left
}

func (c warpCores) multiply(sums []*loop.Value, stage index.Index, depth int) []*loop.Value {
	step := stepPieces * c.a.perPiece()
	text := fmt.Sprintf("mma.sync.aligned.m16n8k%d.row.col.f32.%v.%v.f32 %s, %s, %s, %[4]s;",
		step, c.a.dtype, c.b.dtype, registers(0, 4), registers(8, 4), registers(12, 2))
	top, left := c.corner()
	for k := 0; k < depth; k += step {
		var right [][]*loop.Value
		for x := 0; x < c.width; x += 2 * fragmentColumns {
			w := c.b.loadFragments(stage, left.Plus(x), k)
			right = append(right, w[:2], w[2:])
		}
		var next []*loop.Value
		for x := 0; x < c.height; x += fragmentRows {
			a := c.a.leftFragments(stage, top, x, k)
			for _, b := range right {
				next = append(next, c.accumulate(text, sums[len(next):][:fragmentSums], slices.Concat(a, b)...)...)
			}
		}
		sums = next
	}
	return sums
}

// leftFragments is [operand.loadFragments] for the strip that is some rows below a warp's first, unless the operand is in registers already.
func (o *operand) leftFragments(stage, top index.Index, down, k int) []*loop.Value {
	if o.held == nil {
		return o.loadFragments(stage, top.Plus(down), k)
	}
	return o.held[(down/fragmentRows*o.kTile+k)/(stepPieces*o.perPiece())*fragmentWords:][:fragmentWords]
}

// loadFragments loads 16 of x by two pieces of k, as four words: the two halves of x for one piece, then for the other.
// For a right operand they are the two pieces for one half, then for the other, since mma.sync takes each two in neighbouring registers.
func (o *operand) loadFragments(stage, x index.Index, k int) []*loop.Value {
	at := o.unflatten(o.member(warpSize), []int{stepPieces, 2, 8}) // which row this lane points to
	if o.side == 1 {
		at[0], at[1] = at[1], at[0]
	}
	rowX, rowK, layout := x.Add(at[1].Times(8)), at[0].Times(o.perPiece()).Plus(k), ""
	if o.alongK {
		rowX = rowX.Add(at[2])
	} else {
		rowK, layout = rowK.Add(at[2]), ".trans"
	}
	return o.asm("ldmatrix.sync.aligned.m8n8.x4"+layout+".shared.b16 "+registers(0, 4)+", [$4];", 4, o.address(stage, rowX, rowK))
}
