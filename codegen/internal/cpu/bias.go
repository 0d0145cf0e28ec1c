package cpu

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A bias that memory holds for each row and key usually lies along the keys, and a chain's vectors run along the rows.
// Reading it lane by lane would cost more than all the products, so each tile of it is transposed first, as an operand is.

// findBiases gives each such value a panel.
func (c *chain) findBiases() (biases []*operand) {
	transients, users, shape := c.Func.Transients(), c.Func.Users(), c.shallow[0].value.Shape
	for _, v := range c.Func.Values {
		strays := func(user *ir.Value) bool {
			return transients[user] == nil || user.Op.Class() != ir.Elementwise || !user.Shape.Equal(shape)
		}
		perKey := v.Rank() > 0 && v.Dim(-1) > 1
		if transients[v] != nil || !perKey || !v.DType.IsFloat() || len(users[v]) == 0 || slices.ContainsFunc(users[v], strays) || !c.gathers(v, shape) {
			continue
		}
		o := &operand{kernel: c.kernel, value: v, batch: c.batch, extentX: c.m, k: c.k, perWord: 1, unit: 1, alongK: true,
			fetch: func(at index.Index) *loop.Value { return c.Stretched(v, shape, at) }}
		o.allocate(1, c.stripRows, c.kTile)
		biases = append(biases, o)
	}
	return biases
}

// gathers reports whether a vector of v's rows is read from scattered places, which differ from key to key.
func (c *chain) gathers(v *ir.Value, shape ir.Shape) bool {
	scattered := func() (addresses []loop.Address) {
		position := index.Lanes(c.Builder, min(c.lanes, c.m)).Times(c.k).Add(index.Of(c.Unknown(), c.k)).Unflatten(c.Builder, shape)
		return slices.DeleteFunc(c.Reads(v, index.Flatten(position, v.Shape)), func(a loop.Address) bool { return a.Base.Lanes == 1 })
	}
	return !slices.Equal(scattered(), scattered())
}

func (s scores) packBiases(kTile index.Index) {
	for _, o := range s.biases {
		s.Provide(o.value, nil)
		s.inRows(s.strip, func(top index.Index, rows int) {
			index.Chunk(s.Builder, kTile, s.k, s.kTile, func(first index.Index, keys int) {
				region{operand: o, item: s.item, firstX: top, firstK: first, sizeX: rows, sizeK: keys}.pack()
			})
		})
	}
}
