package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// A chain is products A[m,k]·B[k,n], or reductions along k, or both, where each A and each term is an elementwise function
// of shallow products X[m,d]·Y[d,k]. Attention and its gradients are such. A warp owns 16 rows, so no sum is shared:
//
//	fetch the block's rows of each X
//	for each k-tile
//	  wait until its part of each Y and B has arrived, and start fetching the next
//	  multiply each X by its Y
//	  compute the terms and each A from those sums, in the registers where they lie
//	  add the terms to the totals, and each A·B to its sums
//	run the epilogue
//
// Every product is a [matMul], with the operands and cores of any other.
type chain struct {
	*kernel
	tiling
	batch, m, k, kTile int
	item, top          index.Index
	ignored            ir.Triangle // by every sum

	shallow, products []*matMul
	reductions        []*ir.Value
	sameAs            map[*operand]*operand // for a B that is the transpose of a Y, that Y, whose stages it shares
	shared            *loop.Buffer
}

const chainAcross = 8 // of [scalarCores]

func (k *kernel) newChain() *chain {
	c := &chain{kernel: k, batch: k.Func.Domain[0], m: k.Func.Domain[1], sameAs: map[*operand]*operand{}}
	c.findParts()
	return c
}

func (k *kernel) chainNest() {
	c := k.newChain()
	c.follow(k.schedule)
	c.placeOperands()
	c.findTile()
	c.layOut()
	sums, totals := c.sweep()
	c.shareTotals(totals)
	c.barrier()
	if len(c.products) > 0 {
		c.products[0].epilogue(c.products, sums)
	}
	if len(c.products) == 0 || k.Func.Domain[2] > 1 {
		c.below(c.thread, c.rows, func(down index.Index) {
			c.below(c.top.Add(down), c.m, func(row index.Index) { c.Results(c.batch*c.m, c.item.Times(c.m).Add(row))() })
		})
	}
}

// findParts sorts the kernel's sums. X and Y are staged along d and B along n, however they lie in memory.
func (c *chain) findParts() {
	transients, ignored := c.Func.Transients(), []ir.Triangle{}
	for _, v := range c.Func.Values {
		switch {
		case v.Transient:
			p := c.newMatMul(v)
			p.a.runAlong(true)
			p.b.runAlong(true)
			c.shallow, c.k, c.kTile = append(c.shallow, p), p.n, p.kTile
		case v.Op == ir.OpMatMul:
			p := c.newMatMul(v)
			p.a.alongK = true
			p.b.runAlong(false)
			c.products, ignored = append(c.products, p), append(ignored, v.Ignores())
		case v.Running && slices.ContainsFunc(c.Func.Values, func(sum *ir.Value) bool { return c.Func.Shrinks(sum, v) }):
			ir.Fail("only a CPU's chain takes a running maximum beside other sums")
		case v.Op.Class() == ir.Reduction:
			c.reductions, ignored = append(c.reductions, v), append(ignored, v.Ignores())
		case v.Op == ir.OpExp && v.DType == ir.F32 && transients[v] != nil:
			c.Provide(v, func(at index.Index) *loop.Value { return c.quickExp(c.At(v.Args[0], at)) })
		}
	}
	if len(slices.Compact(ignored)) == 1 {
		c.ignored = ignored[0]
	}
	for _, p := range c.matMuls() {
		if p.kTile != c.kTile || p.product.Args[0].DType.IsFP8() {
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
func (c *chain) kTiles() int        { return index.CeilDiv(c.k, c.kTile) }

// onTensorCores is false for float32s. Tensor cores leave a product in just the layout in which they take
// a left operand; any other A passes through shared memory.
func (c *chain) onTensorCores() bool { return c.shallow[0].a.dtype != ir.F32 }

// transposes reports whether one right operand is the transpose of another.
func (o *operand) transposes(other *operand) bool {
	if o.k != other.extent || o.extent != other.k {
		return false
	}
	item, x, k := index.Of(o.Unknown(), o.batch), index.Of(o.Unknown(), o.extent), index.Of(o.Unknown(), o.k)
	return o.At(o.value, o.flat(item, x, k)) == o.At(other.value, other.flat(item, k, x))
}

// follow tiles the chain as a schedule says. A tile of scores is one k-tile wide.
func (c *chain) follow(s program.KernelSchedule) { c.tiling = tiling{s.TileRows, c.kTile, s.Stages} }

// placeOperands gives each operand its rows of shared memory, and returns how many they are in all.
// An operand of a shallow product takes one stage for each k-tile of the depth d.
func (c *chain) placeOperands() (used int) {
	place := func(o *operand, tile, pitch, stages int) {
		o.tile, o.pitch, o.origin = tile, pitch, index.Const(used)
		used += stages * pitch
	}
	for _, p := range c.shallow {
		place(p.a, c.rows, c.rows, p.kTiles())
		place(p.b, c.kTile, c.kTile, c.stages*p.kTiles())
	}
	for _, p := range c.products {
		width := index.CeilDiv(p.n, c.kTile) * c.kTile
		if y := c.sameAs[p.b]; y != nil {
			p.b.tile, p.b.pitch, p.b.origin = width, width, y.origin
		} else {
			place(p.b, width, width, c.stages)
		}
		if !c.onTensorCores() {
			place(p.a, c.rows, 0, 0)
			used += c.rows
		}
	}
	return used
}

// findTile starts the longest sweeps first.
func (c *chain) findTile() {
	down := index.CeilDiv(c.m, c.rows)
	c.launch(down * c.batch)
	block := c.block
	if c.ignored == ir.LowerLeft {
		block = block.Times(-1).Plus(c.blocks - 1)
	}
	item, tile := c.split(block, c.batch, down)
	c.item, c.top = item, tile.Times(c.rows)
}

// layOut tiles each product, and chooses its cores.
func (c *chain) layOut() {
	sums := 0 // which the epilogue lays over the stages
	for _, p := range c.matMuls() {
		p.tiling, p.item, p.a.first = c.tiling, c.item, c.top
		p.columns = p.b.tile
		switch {
		case !c.onTensorCores():
			p.cores = scalarCores{matMul: p, across: chainAcross}
		case p.usesWarpGroups():
			p.cores = groupCores{p}
		default:
			p.columns = min(p.columns, index.CeilDiv(p.n, 2*fragmentColumns)*2*fragmentColumns)
			p.cores = warpCores{matMul: p, height: fragmentRows, width: p.columns}
		}
		if !p.product.Transient {
			sums += c.rows * (p.columns + sumPadding)
		}
	}
	c.shared = c.Buffer(loop.Local, loop.F32, max(c.placeOperands()*rowWords, sums))
	for _, p := range c.matMuls() {
		p.shared = c.shared
	}
}
