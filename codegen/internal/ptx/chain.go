package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// A chain is products A[m,k]·B[k,n], or reductions along k, or both, where each A and each term is an elementwise function
// of shallow products X[m,d]·Y[d,k]. Attention and its gradients are such, and a position in k is called a key.
// A warp owns whole rows, so no sum is shared. For a tile of rows, a block does this:
//
//	fetch its rows of each X, and find the k-tiles that their bounds reach
//	for each of those
//	  wait until its part of each Y and B has arrived
//	  multiply each X by its Y
//	  compute the terms and each A from those sums, in the registers where they lie
//	  add the terms to the totals, and each A·B to its sums
//	run the epilogue
//
// Every product is a [matMul], with the operands and cores of any other.
type chain struct {
	*kernel
	tiling // of the scores: their columns are the keys of a k-tile
	formulas
	batch, m, k int
	item, top   index.Index

	shallow, products []*matMul
	reductions        []*ir.Value
	sameAs            map[*operand]*operand // for a B that is the transpose of a Y, that Y, whose stages it shares
	shared            *loop.Buffer
}

const chainAcross = 8 // of [scalarCores]

func (k *kernel) newChain() *chain {
	c := &chain{kernel: k, batch: k.Func.Domain[0], m: k.Func.Domain[1], sameAs: map[*operand]*operand{}}
	c.findParts()
	c.findFormulas()
	return c
}

func (k *kernel) chainNest() {
	c := k.newChain()
	c.follow(k.schedule)
	c.layOut()
	if k.schedule.Persistent {
		c.persist()
		return
	}
	c.launch(c.tileCount())
	block := c.block
	if c.sums()[0].Ignores() == ir.LowerLeft { // the longest sweeps start first
		block = block.Times(-1).Plus(c.blocks - 1)
	}
	c.enterTile(c.split(block, c.batch, c.down()))
	reach := c.findReach()
	c.sweep(reach, c.newCopyFeed(reach))
}

// findParts sorts the kernel's sums. X and Y are staged along d and B along n, however they lie in memory.
func (c *chain) findParts() {
	for _, v := range c.Func.Values {
		switch {
		case v.Transient:
			p := c.newMatMul(v)
			p.a.runAlong(true)
			p.b.runAlong(true)
			c.shallow, c.k = append(c.shallow, p), p.n
		case v.Op == ir.OpMatMul:
			p := c.newMatMul(v)
			p.a.alongK = true
			p.b.runAlong(false)
			c.products = append(c.products, p)
		case v.Op.Class() == ir.Reduction:
			c.reductions = append(c.reductions, v)
		}
	}
	for _, p := range c.matMuls() {
		if p.kTile != c.shallow[0].kTile || p.product.Args[0].DType.IsFP8() {
			ir.Fail("the matmuls of a chain must all take 16-bit floats, or all f32")
		}
	}
	for _, p := range c.products {
		if i := slices.IndexFunc(c.shallow, func(s *matMul) bool { return p.b.transposes(s.b) }); i >= 0 {
			c.sameAs[p.b] = c.shallow[i].b
		}
	}
}

func (c *chain) matMuls() []*matMul { return slices.Concat(c.shallow, c.products) }
func (c *chain) kTiles() int        { return index.CeilDiv(c.k, c.columns) }
func (c *chain) down() int          { return index.CeilDiv(c.m, c.rows) }
func (c *chain) tileCount() int     { return c.batch * c.down() }

// sums lists the reductions and the products.
func (c *chain) sums() []*ir.Value {
	sums := slices.Clone(c.reductions)
	for _, p := range c.products {
		sums = append(sums, p.product)
	}
	return sums
}

// streamed lists the operands that are fetched anew for each k-tile.
func (c *chain) streamed() (operands []*operand) {
	for _, p := range c.matMuls() {
		if c.sameAs[p.b] == nil {
			operands = append(operands, p.b)
		}
	}
	return operands
}

// onTensorCores is false for float32s. Tensor cores leave a product in just the layout in which they take
// a left operand; any other A passes through shared memory.
func (c *chain) onTensorCores() bool  { return c.shallow[0].a.dtype != ir.F32 }
func (c *chain) usesWarpGroups() bool { return c.shallow[0].usesWarpGroups() }

// transposes reports whether one right operand is the transpose of another.
func (o *operand) transposes(other *operand) bool {
	if o.k != other.extent || o.extent != other.k {
		return false
	}
	item, x, k := o.unknown(o.batch), o.unknown(o.extent), o.unknown(o.k)
	return o.At(o.value, o.flat(item, x, k)) == o.At(other.value, other.flat(item, k, x))
}

// follow tiles each product as a schedule says, and chooses its cores. A shallow product takes all of d as one k-tile.
func (c *chain) follow(s program.KernelSchedule) {
	c.schedule, c.threads, c.tiling = s, s.Warps*warpSize, tiling{s.TileRows, s.TileColumns, s.Stages}
	wholeRows := func(n int, o *operand) int { return index.CeilDiv(n, o.perRow()) * o.perRow() }
	for _, p := range c.matMuls() {
		p.tiling, p.a.tile = c.tiling, c.rows
		if p.product.Transient {
			p.kTile = wholeRows(p.k, p.a)
		} else {
			p.kTile, p.columns = c.columns, wholeRows(p.n, p.b)
		}
		switch p.b.tile = p.columns; {
		case !c.onTensorCores():
			p.cores = scalarCores{matMul: p, across: chainAcross}
		case p.usesWarpGroups():
			p.cores = groupCores{p}
		default:
			if !p.product.Transient { // whose A is a whole k-tile of scores
				p.columns = index.CeilDiv(p.n, 2*fragmentColumns) * 2 * fragmentColumns
			}
			p.cores = warpCores{matMul: p, height: c.rows / s.Warps, width: p.columns}
		}
	}
}

// stageRows is how many rows of shared memory one k-tile of the operand takes.
func (o *operand) stageRows() int { return o.tile * o.kTile / o.perRow() }

// placeOperands gives each operand its rows of shared memory, and returns how many they are in all. A left one has no stages.
func (c *chain) placeOperands() (used int) {
	for _, p := range c.matMuls() {
		if p.product.Transient || !c.onTensorCores() {
			p.a.origin = index.Const(used)
			used += p.a.stageRows()
		}
	}
	for _, o := range c.streamed() {
		o.origin, o.pitch = index.Const(used), o.stageRows()
		used += c.stages * o.pitch
	}
	for b, y := range c.sameAs {
		b.origin, b.pitch = y.origin, y.pitch
	}
	return used
}

func (c *chain) layOut() {
	c.shared = c.Buffer(loop.Local, loop.F32, c.placeOperands()*rowWords)
	for _, p := range c.matMuls() {
		p.shared = c.shared
	}
	for _, v := range c.perKey {
		v.stages = c.Buffer(loop.Local, v.kind(), c.stages*c.columns)
	}
}

// enterTile makes the code that is built next that of one tile of rows.
func (c *chain) enterTile(item, tile index.Index) {
	c.item, c.top = item, tile.Times(c.rows)
	for _, p := range c.matMuls() {
		p.item, p.a.first = c.item, c.top
	}
}

// moveTo points an operand at one of the chain's k-tiles, and says which of its own that is. For a Y, the keys are its columns.
func (c *chain) moveTo(o *operand, kTile index.Index) index.Index {
	if o.side == 1 && o.product.Transient {
		o.first = kTile.Times(c.columns)
		return index.Const(0)
	}
	return kTile
}

// row is one of the tile's rows, in its matrix. Past the end of m it repeats the edge.
func (c *chain) row(down index.Index) index.Index {
	row, _ := c.top.Add(down).Confine(c.Builder, c.m)
	return row
}

// ownRows lists the rows of the tile in which a thread has a product's sums, and says which of them each sum is in.
func (mm *matMul) ownRows() (rows []index.Index, of []int) {
	for i := range mm.zeros() {
		row, _ := mm.position(i)
		n := slices.IndexFunc(rows, func(other index.Index) bool { return other.String() == row.String() })
		if n < 0 {
			n, rows = len(rows), append(rows, row)
		}
		of = append(of, n)
	}
	return rows, of
}
