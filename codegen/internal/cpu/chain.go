package cpu

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A chain is products A[m,k]·B[k,n], or reductions along k, or both, where each A and each term is an elementwise function
// of shallow products X[m,d]·Y[d,k]. Attention and its gradients are such. Every product is formed transposed, so that a vector's
// lanes are rows: a reduction then needs no shuffle, and the scores of one product lie just as the next one takes them.
//
//	for each block of rows
//	  for each strip of the block            stripRows rows: one task
//	    pack its rows of each X, and find its bounds
//	  for each k-tile that some strip needs
//	    pack that part of each Y and B
//	    for each strip that needs it
//	      multiply each X by its Y           the scores stay in the first-level cache
//	      add the terms to the totals, and compute each A
//	      add each A·B to its sums
//	  for each strip, run the epilogue
type chain struct {
	*kernel
	batch, m, n, k int
	dtype          ir.DType // of every product's operands
	perWord        int

	// These come from the schedule. A tile has tileRows keys, or columns of a product, for each row of a strip.
	tileRows, stripRows, blockStrips, kTile int

	cores             cores
	shallow, products []*link
	reductions        []*ir.Value
	running           int // see [chain.findRunningMax]
	biases            []*operand
	bounds            bounds
	totals            *loop.Buffer // of each reduction, for each row of a block
}

// link is one of a chain's products.
type link struct {
	value   *ir.Value
	rows    *operand     // X; nil for a product whose left operand is computed from the scores
	keys    *operand     // Y or B
	weights *loop.Buffer // A, for one strip and one k-tile
	sums    *loop.Buffer // the scores of one strip and one k-tile, or a block's sums of A·B
}

// strip is one task of a chain.
type strip struct{ item, inBlock, top index.Index }

func (k *kernel) newChain() *chain {
	domain := k.Func.Domain
	c := &chain{kernel: k, batch: domain[0], m: domain[1], n: domain[2]}
	for _, v := range k.Func.Values {
		switch {
		case v.Transient:
			c.shallow = append(c.shallow, &link{value: v, rows: k.newOperand(v, 0, false), keys: k.newOperand(v, 1, true)})
			c.k, c.dtype, c.perWord = v.Dim(-1), v.Args[0].DType, k.perWord(v.Args[0].DType)
		case v.Op == ir.OpMatMul:
			c.products = append(c.products, &link{value: v, keys: k.newOperand(v, 1, true)})
		case v.Op.Class() == ir.Reduction:
			c.reductions = append(c.reductions, v)
		}
	}
	for _, v := range k.Func.Values {
		if v.Op == ir.OpMatMul && v.Args[0].DType != c.dtype || v.Op.Class() == ir.Reduction && v.DType != ir.F32 {
			ir.Fail("the matmuls of a chain must all take one type, and its reductions f32")
		}
	}
	c.running = c.findRunningMax()
	return c
}

func (k *kernel) chainNest() (tasks int) {
	c, s := k.newChain(), k.schedule
	c.tileRows, c.stripRows, c.blockStrips, c.kTile = s.TileRows, s.TileColumns, s.BlockRows/s.TileColumns, s.KTile
	k.width = k.rowStep()
	c.allocate()
	k.withCores(k.Builder, c.dtype, func(cores cores) { c.cores = cores; tasks = c.blocks() })
	return tasks
}

func (c *chain) strips() int { return index.CeilDiv(c.m, c.stripRows) }
func (c *chain) kTiles() int { return index.CeilDiv(c.k, c.kTile) }

// sumRows is how many rows of stripRows sums a product has for each strip. The epilogue transposes whole squares of them.
func (c *chain) sumRows() int { return max(roundUp(c.n, c.tileRows), roundUp(c.n, c.lanes)) }

func (c *chain) allocate() {
	for _, p := range c.shallow {
		p.rows.allocate(c.blockStrips, c.stripRows, p.rows.words())
		p.keys.allocate(c.kTile/c.tileRows, c.tileRows, p.keys.words())
		p.sums = c.Buffer(loop.Local, loop.F32, c.kTile*c.stripRows)
	}
	for _, p := range c.products {
		p.keys.unit = c.tileRows / c.perWord // a strip takes a whole tile of keys at a time
		p.keys.allocate(index.CeilDiv(c.n, c.tileRows), c.tileRows, c.kTile/c.perWord)
		p.weights = c.Buffer(loop.Local, wordKind(c.perWord), c.kTile/c.perWord*c.stripRows)
		p.sums = c.Buffer(loop.Local, loop.F32, c.blockStrips*c.sumRows()*c.stripRows)
	}
	c.totals = c.Buffer(loop.Local, loop.F32, c.blockStrips*len(c.reductions)*c.stripRows)
	c.biases, c.bounds = c.findBiases(), c.newBounds()
}

// blocks visits each block that this call has a strip of, and returns the number of tasks.
func (c *chain) blocks() int {
	perItem := index.CeilDiv(c.strips(), c.blockStrips)
	blockOf := func(task *loop.Value) *loop.Value {
		item, place := index.Of(task, c.batch*c.strips()).DivMod(c.Builder, c.strips())
		return item.Times(perItem).Add(place.Div(c.Builder, c.blockStrips)).Value(c.Builder, loop.I64)
	}
	c.For(blockOf(c.begin), c.Imm(loop.Add, blockOf(c.Imm(loop.Sub, c.end, 1)), 1), 1, func(number *loop.Value) {
		item, block := index.Of(number, c.batch*perItem).DivMod(c.Builder, perItem)
		base := item.Times(c.strips()).Add(block.Times(c.blockStrips)).Value(c.Builder, loop.I64)
		from := c.Max(c.Op(loop.Sub, c.begin, base), c.Index(0))
		to := c.Min(c.Op(loop.Sub, c.end, base), c.extent(block, c.strips(), c.blockStrips, 1))
		stripAt := func(i *loop.Value) strip {
			inBlock := index.Of(i, c.blockStrips)
			return strip{item, inBlock, c.stripOf(block.Times(c.blockStrips).Add(inBlock)).Times(c.stripRows)}
		}
		needed := c.Fold(from, to, 1, []*loop.Value{c.Index(c.k), c.Index(0)}, func(i *loop.Value, needed []*loop.Value) []*loop.Value {
			s := stripAt(i)
			c.start(s)
			own := c.bounds.find(s)
			return []*loop.Value{c.Min(needed[0], own.from), c.Max(needed[1], own.to)}
		})
		last := c.Imm(loop.DivUnsigned, c.Imm(loop.Add, needed[1], int64(c.kTile-1)), int64(c.kTile))
		c.For(c.Imm(loop.DivUnsigned, needed[0], int64(c.kTile)), last, 1, func(i *loop.Value) {
			kTile := index.Of(i, c.kTiles())
			c.packKeys(item, kTile)
			c.For(from, to, 1, func(i *loop.Value) { c.sweep(stripAt(i), kTile) })
		})
		c.For(from, to, 1, func(i *loop.Value) { c.epilogue(stripAt(i)) })
	})
	return c.batch * c.strips()
}

// stripOf takes strips from the top and from the bottom in turn. Under a causal mask, any run of tasks then has its fair share of the work.
func (c *chain) stripOf(task index.Index) index.Index {
	pair, odd := task.DivMod(c.Builder, 2)
	fromTop, fromBottom := pair.Value(c.Builder, loop.I64), pair.Times(-1).Plus(c.strips()-1).Value(c.Builder, loop.I64)
	return index.Of(c.Select(c.Imm(loop.Eq, odd.Value(c.Builder, loop.I64), 0), fromTop, fromBottom), c.strips())
}

// eachLanes visits the vectors across a strip.
func (c *chain) eachLanes(visit func(lane int)) {
	for lane := 0; lane < c.stripRows; lane += c.lanes {
		visit(lane)
	}
}

// rowsOf is the vector of a strip's rows from some lane on. Past the edge it repeats rows that exist.
func (c *chain) rowsOf(s strip, lane int) index.Index {
	rows, _ := s.top.Plus(lane).Add(index.Lanes(c.Builder, c.lanes)).Confine(c.Builder, c.m)
	return rows
}

func (c *chain) sumAt(p *link, s strip, column index.Index, lane index.Index) loop.Address {
	return s.inBlock.Times(c.sumRows()).Add(column).Times(c.stripRows).Add(lane).In(c.Builder, p.sums)
}

func (c *chain) totalAt(reduction int, s strip, lane index.Index) loop.Address {
	return s.inBlock.Times(len(c.reductions)).Plus(reduction).Times(c.stripRows).Add(lane).In(c.Builder, c.totals)
}

// inRows builds code for the rows that a strip has, of which the last strip may have fewer.
func (c *chain) inRows(s strip, build func(top index.Index, rows int)) {
	index.Chunk(c.Builder, s.top.Div(c.Builder, c.stripRows), c.m, c.stripRows, build)
}

func (c *chain) start(s strip) {
	for _, p := range c.shallow {
		c.inRows(s, func(top index.Index, rows int) {
			region{operand: p.rows, item: s.item, firstX: top, firstPanel: s.inBlock, sizeX: rows, sizeK: p.rows.k}.pack()
		})
	}
	for _, p := range c.products {
		index.Each(c.Builder, c.sumRows(), func(column index.Index) {
			c.Store(c.sumAt(p, s, column, index.Const(0)), c.Splat(c.Float(0), c.stripRows))
		})
	}
	for i, v := range c.reductions {
		c.Store(c.totalAt(i, s, index.Const(0)), c.Splat(c.Monoid(v).Identity, c.stripRows))
	}
}

func (c *chain) packKeys(item, kTile index.Index) {
	index.Chunk(c.Builder, kTile, c.k, c.kTile, func(first index.Index, keys int) {
		for _, p := range c.shallow {
			region{operand: p.keys, item: item, firstX: first, sizeX: keys, sizeK: p.keys.k}.pack()
		}
		for _, p := range c.products {
			region{operand: p.keys, item: item, firstK: first, sizeX: c.n, sizeK: keys}.pack()
		}
	})
}

// epilogue turns a strip's sums back into rows, and finishes each.
func (c *chain) epilogue(s strip) {
	stride := roundUp(c.n, c.lanes)
	upright := map[*link]*loop.Buffer{}
	for _, p := range c.products {
		upright[p] = c.Buffer(loop.Local, loop.F32, c.stripRows*stride)
		index.Each(c.Builder, c.stripRows/c.lanes*stride/c.lanes, func(i index.Index) {
			down, across := i.DivMod(c.Builder, stride/c.lanes)
			square := make([]*loop.Value, c.lanes)
			for column := range square {
				square[column] = c.Load(c.sumAt(p, s, across.Times(c.lanes).Plus(column), down.Times(c.lanes)), c.lanes)
			}
			transposeSquare(c.Builder, square)
			for row, vector := range square {
				c.Store(down.Times(c.lanes).Plus(row).Times(stride).Add(across.Times(c.lanes)).In(c.Builder, upright[p]), vector)
			}
		})
	}
	c.For(c.Index(0), c.extent(s.top.Div(c.Builder, c.stripRows), c.m, c.stripRows, 1), 1, func(i *loop.Value) {
		down := index.Of(i, c.stripRows)
		row := s.item.Times(c.m).Add(index.Of(s.top.Add(down).Value(c.Builder, loop.I64), c.m))
		for _, p := range c.products {
			c.Provide(p.value, func(at index.Index) *loop.Value {
				return c.Load(down.Times(stride).Add(at.Add(row.Times(-c.n))).In(c.Builder, upright[p]), at.Lanes())
			})
		}
		for i, v := range c.reductions {
			c.Provide(v, func(index.Index) *loop.Value { return c.Load(c.totalAt(i, s, down), 1) })
		}
		store := c.Results(c.batch*c.m, row)
		if c.n > 1 {
			c.eachVector(row.Times(c.n), c.n, true, c.Point)
		}
		store()
	})
}
