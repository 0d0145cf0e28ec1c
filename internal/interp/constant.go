package interp

import (
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// Constant is a tensor that is known at compile time, in a form whose size does not follow the batch:
// a mask is the same for every sample, and an index only moves on by a fixed step.
//
//	element[i, j, …] = Tile[i mod its extent, j mod its extent, …] + i·Slopes[0] + j·Slopes[1] + …
type Constant struct {
	ir.Type
	Tile   *ir.Tensor // has as many axes, and each extent divides the whole one
	Slopes []int64    // one for each axis; all 0 unless the elements are integers
}

func constantOf(t ir.Type, tile *ir.Tensor) *Constant {
	return &Constant{t, tile, make([]int64, t.Rank())}
}

func ones(rank int) ir.Shape { return slices.Repeat([]int{1}, rank) }

// Slanted reports whether c has a slope.
func (c *Constant) Slanted() bool {
	return slices.ContainsFunc(c.Slopes, func(slope int64) bool { return slope != 0 })
}

// uniform reports whether c does not change along an axis.
func (c *Constant) uniform(axis int) bool { return c.Tile.Shape[axis] == 1 && c.Slopes[axis] == 0 }

// Bounds gives numbers that no element of c is below or above. They are the least and the greatest element,
// unless the tile varies along an axis that has a slope. If c is empty, low is above high.
func (c *Constant) Bounds() (low, high float64) {
	low, high = math.Inf(1), math.Inf(-1)
	for i := range min(c.Tile.Size(), c.Size()) {
		low, high = min(low, c.Tile.Float(i)), max(high, c.Tile.Float(i))
	}
	for axis, slope := range c.Slopes {
		reach := float64(slope) * float64(c.Shape[axis]-1)
		low, high = low+min(reach, 0), high+max(reach, 0)
	}
	return low, high
}

// Within reports whether every element of c is known to be in [first, end).
func (c *Constant) Within(first, end int) bool {
	low, high := c.Bounds()
	return float64(first) <= low && high < float64(end)
}

// Compact returns c's elements with extent 1 along the axes where it is uniform, or nil if they are past [MaxFolded].
func (c *Constant) Compact() *ir.Tensor { return c.spell(c.uniform) }

// Dense returns all of c's elements, or nil if they are past [MaxFolded].
func (c *Constant) Dense() *ir.Tensor { return c.spell(func(int) bool { return false }) }

// spell writes out c's elements, but for those past the first along some axes.
func (c *Constant) spell(skipped func(axis int) bool) *ir.Tensor {
	shape := slices.Clone(c.Shape)
	for axis := range shape {
		if skipped(axis) {
			shape[axis] = min(shape[axis], 1)
		}
	}
	if shape.Equal(c.Tile.Shape) && !c.Slanted() {
		return c.Tile
	} else if shape.Size() > MaxFolded {
		return nil
	}
	out, strides := ir.NewTensor(ir.Type{DType: c.DType, Shape: shape}), c.Tile.Shape.Strides()
	walk(shape, func(i int, at []int) {
		from, rise := 0, int64(0)
		for axis, position := range at {
			from, rise = from+position%c.Tile.Shape[axis]*strides[axis], rise+int64(position)*c.Slopes[axis]
		}
		if copy(out.Element(i), c.Tile.Element(from)); rise != 0 {
			out.SetInt(i, out.Int(i)+rise)
		}
	})
	return out
}

// broadcast stretches c to a shape.
func (c *Constant) broadcast(shape ir.Shape) *Constant {
	added := len(shape) - c.Rank()
	return &Constant{ir.Type{DType: c.DType, Shape: shape}, reshaped(c.Tile, slices.Concat(ones(added), c.Tile.Shape)), slices.Concat(make([]int64, added), c.Slopes)}
}

func reshaped(t *ir.Tensor, shape ir.Shape) *ir.Tensor {
	return &ir.Tensor{Type: ir.Type{DType: t.DType, Shape: shape}, Data: t.Data}
}
