package cpu

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// factor is an operand as a [matMul] takes it: one chunk of x and one k-tile at a time.
type factor struct {
	*operand
	chunkOf func(part) index.Index
	chunk   int  // how much of x is packed at once
	inPlace bool // tiles read it where it lies, and it is not packed
}

func (o *factor) follow(chunk, panel, kTile int, inPlace bool) {
	if o.chunk, o.panel, o.depth, o.inPlace = chunk, panel, kTile, inPlace; !inPlace {
		o.allocate(chunk/panel, panel, kTile)
	}
}

// needsNoPacking reports whether tiles can read a left operand where it lies: it must be a mere view, each of whose rows is an
// unbroken run of words. AMX, and tiles of narrow vectors, read a row so often that it must be packed clear of the other rows' cache sets.
func (o *factor) needsNoPacking(product *ir.Value) bool {
	source := o.value
	for source.Op.Class() == ir.View && source.Op != ir.OpPad && len(source.Args) == 1 {
		source = source.Args[0]
	}
	zeroed := product.Triangle == ir.LowerLeft || product.Triangle == ir.UpperLeft || product.Limited == ir.Depth || product.Grouped == ir.Depth
	if !o.alongK || o.lanes < 16 || o.unit > 1 || zeroed || source.Op != ir.OpArg || source.DType.Size()*o.perWord != 4 || o.k%o.perWord != 0 {
		return false
	}
	anywhere := o.flat(index.Of(o.Unknown(), o.batch), index.Of(o.Unknown(), o.extentX), index.Lanes(o.Builder, o.k))
	repeats := o.At(o.value, anywhere).Lanes == 1 // one element, broadcast along the row, has a single address too
	return !repeats && o.Reads(o.value, anywhere)[0].Base.Lanes == 1
}

func (o *factor) pack(p part) {
	if o.inPlace {
		return
	}
	index.Chunk(o.Builder, o.chunkOf(p), o.extentX, o.chunk, func(firstX index.Index, sizeX int) {
		index.Chunk(o.Builder, p.kTile, o.k, o.depth*o.perWord, func(firstK index.Index, sizeK int) {
			if r := (region{operand: o.operand, item: p.matrix, firstX: firstX, firstK: firstK, sizeX: sizeX, sizeK: sizeK}); o.terms != nil {
				r.packTerms()
			} else {
				r.pack()
			}
		})
	})
}

// inTile locates the words of a part's k-tile for one panel.
func (o *factor) inTile(p part, panel index.Index) func(x int, word index.Index) loop.Address {
	if !o.inPlace {
		return o.inPanel(panel)
	}
	return func(x int, word index.Index) loop.Address {
		row, _ := o.chunkOf(p).Times(o.chunk).Add(panel.Times(o.panel)).Plus(x).Confine(o.Builder, o.extentX)
		address := o.Reads(o.value, o.flat(p.matrix, row, p.kTile.Times(o.depth*o.perWord)))[0]
		further := word.Times(o.perWord).In(o.Builder, address.Buffer)
		address.Base, address.Offset = o.Op(loop.Add, address.Base, further.Base), address.Offset+further.Offset
		return address
	}
}
