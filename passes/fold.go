package passes

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
)

// fold computes whatever does not depend on data or state: shape arithmetic, masks, position
// tables. Each result is kept in its smallest form, so a mask that is the same for every sample
// becomes one mask and a broadcast. A large one that is a few steps from vectors stays those steps.
//
//	add(x, select(le(iota, iota), 0, -inf))  →  add(x, const)
func fold(c *compilation) {
	for _, f := range c.Funcs {
		simplifyFunc(c.Module, f) // moves broadcasts outward, so that there is less to compute
		var folder interp.Folder
		folded := map[*ir.Value]*ir.Value{}
		spread, formulas := spreadOps(f), map[*ir.Value]bool{}
		f.Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			if spread[v.Position()] > 0 && v.Rank() > 1 && min(v.Dim(-2), v.Dim(-1)) > smallestFormula {
				formulas[v] = true
			} else if folder.Fold(v) != nil {
				return nil // its user folds it, if any needs it
			}
			if v.Op == ir.OpGather && picksAllInOrder(v, &folder) {
				return b.Reshape(v.Args[0], v.Shape...)
			}
			for i, arg := range v.Args {
				if formulas[arg] {
					continue
				}
				if known := folder.Fold(arg); known != nil {
					if folded[arg] == nil {
						folded[arg] = cmp.Or(emitConstant(b, known), arg)
					}
					v.Args[i] = folded[arg]
				}
			}
			return nil
		})
		simplifyFunc(c.Module, f)
	}
}

// picksAllInOrder reports whether a gather only reshapes its table, as those do with which exporters index a padding mask.
// The lookup of a weight stays, for it is all that its module has.
func picksAllInOrder(gather *ir.Value, folder *interp.Folder) bool {
	if gather.Size() != gather.Args[0].Size() || folder.IsConstant(gather.Args[0]) || weightBeneath(gather.Args[0]) != nil {
		return false
	}
	indices, err := folder.Value(gather.Args[1])
	for i := 0; err == nil && i < indices.Size(); i++ {
		if indices.Int(i) != int64(i) {
			return false
		}
	}
	return err == nil
}

// smallestFormula is the side of the largest mask that is written out although a formula would do.
const smallestFormula = 64

// longestTable is the most integers that are written out where a formula would do.
const longestTable = 1 << 12

// emitConstant returns nil if c is too large to write out.
func emitConstant(b *ir.Builder, c *interp.Constant) *ir.Value {
	level := *c
	if c.Size() > longestTable {
		level.Slopes = make([]int64, c.Rank())
	}
	table := level.Compact()
	if table == nil {
		return nil
	}
	v := b.Const(shrink(table))
	for axis, slope := range c.Slopes {
		if slope != level.Slopes[axis] {
			line := ir.Shape(slices.Repeat([]int{1}, c.Rank())).With(axis, c.Shape[axis])
			v = b.Add(v, b.Scale(b.Iota(ir.Type{DType: c.DType, Shape: line}, axis), float64(slope)))
		}
	}
	return b.Broadcast(v, c.Shape)
}

// shrink cuts to extent 1 each axis along which t does not change.
func shrink(t *ir.Tensor) *ir.Tensor {
	for axis := 0; axis < t.Rank() && t.Size() > 1; axis++ {
		inner := t.Shape[axis+1:].Size() * t.DType.Size()
		var kept []byte
		same := true
		for at, run := 0, inner*t.Shape[axis]; same && at < len(t.Data); at += run {
			// A run repeats its first slice exactly when it equals itself shifted by one.
			same = bytes.Equal(t.Data[at:at+run-inner], t.Data[at+inner:at+run])
			kept = append(kept, t.Data[at:at+inner]...)
		}
		if same {
			t = &ir.Tensor{Type: ir.Type{DType: t.DType, Shape: t.Shape.With(axis, 1)}, Data: kept}
		}
	}
	return t
}

// constantValue returns the value of v if it is known at compile time, and otherwise nil.
func constantValue(v *ir.Value) *ir.Tensor {
	t, _ := new(interp.Folder).Value(v)
	return t
}
