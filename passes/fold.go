package passes

import (
	"bytes"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
)

// fold computes whatever does not depend on data or state: shape arithmetic, masks, position
// tables. Each result is kept in its smallest form, so a mask that is the same for every sample
// becomes one mask and a broadcast.
//
//	add(x, select(le(iota, iota), 0, -inf))  →  add(x, const)
func fold(c *compilation) {
	for _, f := range c.Funcs {
		simplifyFunc(c.Module, f) // moves broadcasts outward, so that there is less to compute
		var folder interp.Folder
		folded := map[*ir.Value]*ir.Value{}
		f.Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			if folder.IsConstant(v) {
				return nil // its user folds it, if any needs it
			}
			for i, arg := range v.Args {
				if t, err := folder.Value(arg); err == nil {
					if folded[arg] == nil {
						folded[arg] = b.Broadcast(b.Const(shrink(t)), arg.Shape)
					}
					v.Args[i] = folded[arg]
				}
			}
			return nil
		})
		simplifyFunc(c.Module, f)
	}
}

// shrink cuts to extent 1 each axis along which t does not change.
func shrink(t *ir.Tensor) *ir.Tensor {
	for axis := 0; axis < t.Rank() && t.Size() > 1; axis++ {
		slab := t.Shape[axis+1:].Size() * t.DType.Size()
		var kept []byte
		same := true
		for at, run := 0, slab*t.Shape[axis]; same && at < len(t.Data); at += run {
			// A run repeats its first slab exactly when it equals itself shifted by one.
			same = bytes.Equal(t.Data[at:at+run-slab], t.Data[at+slab:at+run])
			kept = append(kept, t.Data[at:at+slab]...)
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
