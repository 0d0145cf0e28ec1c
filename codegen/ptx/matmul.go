package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A block computes a tile × tile square of C[m,n] = A[m,k]·B[k,n]. For each slab of k its threads
// stage both operands in shared memory, and then each adds to its own share × share sums. Staging
// computes the operands, and the epilogue the results, whatever multiplies in between.
const (
	side   = 16 // threads along each edge of the square
	share  = 4
	tile   = side * share
	slab   = 16
	stride = tile + 1 // keeps a column of a staged slab out of a single bank
)

// operand is one side of a matmul. Its axes are k and x, where x is m on the left and n on the right.
type operand struct {
	side   int
	flat   func(x, k index.Index) index.Index
	first  index.Index // the block's first x
	extent int
	staged *loop.Buffer
}

func (k *kernel) matMulNest() int {
	product, domain := k.Anchor(), k.Func.Domain
	m, n, depth := domain[1], domain[2], product.Args[0].Dim(-1)
	grid := ir.Shape{domain[0], index.CeilDiv(m, tile), index.CeilDiv(n, tile)}
	at := index.Of(k.block, grid.Size()).Unflatten(k.Builder, grid)
	matrix := func(row, column index.Index, rows, columns int) index.Index {
		return index.Flatten([]index.Index{at[0], row, column}, []int{domain[0], rows, columns})
	}
	a := operand{0, func(x, p index.Index) index.Index { return matrix(x, p, m, depth) },
		at[1].Times(tile), m, k.Buffer(loop.Local, loop.F32, slab*stride)}
	b := operand{1, func(x, p index.Index) index.Index { return matrix(p, x, depth, n) },
		at[2].Times(tile), n, k.Buffer(loop.Local, loop.F32, slab*stride)}

	row, column := k.thread().DivMod(k.Builder, side)
	zeros := slices.Repeat([]*loop.Value{k.Float(0)}, share*share)
	sums := index.Fold(k.Builder, index.CeilDiv(depth, slab), zeros, func(s index.Index, sums []*loop.Value) []*loop.Value {
		k.stage(a, s.Times(slab), depth)
		k.stage(b, s.Times(slab), depth)
		k.barrier()
		sums = k.multiply(sums, a, b, row, column)
		k.barrier()
		return sums
	})

	// The sums pass through shared memory, so that one loop holds the only copy of the epilogue.
	finished := k.Buffer(loop.Local, loop.F32, tile*tile)
	for i, sum := range sums {
		k.Store(k.thread().Plus(i*blockThreads).In(k.Builder, finished), sum)
	}
	index.Each(k.Builder, len(sums), func(i index.Index) {
		down, across := i.DivMod(k.Builder, share)
		k.below(a.first.Add(row).Add(down.Times(side)), m, func(row index.Index) {
			k.below(b.first.Add(column).Add(across.Times(side)), n, func(column index.Index) {
				sum := k.Load(k.thread().Add(i.Times(blockThreads)).In(k.Builder, finished), 1)
				k.Provide(product, func(index.Index) *loop.Value { return sum })
				k.Point(matrix(row, column, m, n))
			})
		})
	})
	return grid.Size()
}

// stage copies one slab of an operand to shared memory, with zeros past the end of k. Past the end
// of x it repeats the edge; those sums are never stored.
func (k *kernel) stage(o operand, firstK index.Index, depth int) {
	index.Each(k.Builder, tile*slab/blockThreads, func(round index.Index) {
		item := round.Times(blockThreads).Add(k.thread())
		p, x := item.DivMod(k.Builder, tile)
		if depth > 1 && k.Contiguous(k.Anchor().Args[o.side], func(step index.Index) index.Index { return o.flat(index.Const(0), step) }) {
			x, p = item.DivMod(k.Builder, slab) // neighbouring threads should read neighbouring elements
		}
		sourceX, _ := o.first.Add(x).Confine(k.Builder, o.extent)
		sourceK, inside := firstK.Add(p).Confine(k.Builder, depth)
		v := k.Operand(o.side, o.flat(sourceX, sourceK))
		if inside != nil {
			v = k.Select(inside, v, k.Float(0))
		}
		k.Store(p.Times(stride).Add(x).In(k.Builder, o.staged), v)
	})
}

// multiply adds one staged slab to a thread's sums, with fused multiply-adds.
func (k *kernel) multiply(sums []*loop.Value, a, b operand, row, column index.Index) []*loop.Value {
	return index.Fold(k.Builder, slab, sums, func(p index.Index, sums []*loop.Value) (next []*loop.Value) {
		fragment := func(o operand, x index.Index) (elements [share]*loop.Value) {
			for i := range elements {
				elements[i] = k.Load(p.Times(stride).Add(x).Plus(i*side).In(k.Builder, o.staged), 1)
			}
			return elements
		}
		left, right := fragment(a, row), fragment(b, column)
		for i, sum := range sums {
			next = append(next, k.MulAdd(left[i/share], right[i%share], sum))
		}
		return next
	})
}
