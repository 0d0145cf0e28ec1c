package passes

import (
	"fmt"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// checkIndices makes sure that no token id or label out of range goes unnoticed. Kernels clamp
// indices, which is safe but would train on the wrong row in silence. So each lookup is checked
// at the earliest moment there is: a constant index here, an input by the data loader, and
// anything else by ops that report to the runtime.
func checkIndices(c *compilation) {
	b := c.extend(ir.Model)
	var failed *ir.Value
	var folder interp.Folder
	for _, v := range b.Func.Values {
		var limit int
		switch v.Op {
		case ir.OpGather, ir.OpScatterAdd:
			limit = v.Args[0].Dim(0)
		case ir.OpCrossEntropy:
			limit = v.Args[0].Dim(-1)
		default:
			continue
		}
		indices, labels := v.Args[1], v.Op == ir.OpCrossEntropy
		what := fmt.Sprintf("an index of %v is outside [0, %d)", v.Op, limit)
		if v.Scope != "" {
			what = fmt.Sprintf("in %q, %s", v.Scope, what)
		}
		if input := sourceInput(indices); input != nil {
			limitInput(input, limit, labels)
		} else if !checkConstantIndices(folder.Fold(indices), limit, labels, what) {
			b.Scope = v.Scope
			checks := &c.Facts.IndexChecks
			*checks = append(*checks, what)
			code := b.Where(anyOutside(b, indices, limit, labels), b.Scalar(ir.I32, float64(len(*checks))))
			if failed != nil { // the first failure may be the cause of the others
				code = b.Select(b.Op(ir.OpEq, failed, b.Like(failed, 0)), code, failed)
			}
			failed = code
		}
	}
	if failed != nil {
		b.Store(c.control(program.BadIndex, ir.I32), failed)
	}
}

// sourceInput returns the input whose every element v holds, or nil.
func sourceInput(v *ir.Value) *ir.Global {
	for v.Op == ir.OpReshape || v.Op == ir.OpTranspose || v.Op == ir.OpBroadcast || v.Op == ir.OpCast && v.Args[0].DType.IsInt() {
		v = v.Args[0]
	}
	if v.Op == ir.OpLoad && v.Global.Role == ir.Input {
		return v.Global
	}
	return nil
}

// limitInput narrows what the data loader accepts for an input.
func limitInput(in *ir.Global, limit int, labels bool) {
	if in.Limit > 0 {
		limit, labels = min(limit, in.Limit), labels && in.Labels
	}
	in.Limit, in.Labels = limit, labels
}

// checkConstantIndices reports whether some indices, which may be nil, could be checked now.
func checkConstantIndices(indices *interp.Constant, limit int, labels bool, what string) bool {
	if indices == nil || indices.Within(0, limit) {
		return indices != nil
	}
	t := indices.Compact()
	if t == nil {
		return false
	}
	for i := range t.Size() {
		if n := t.Int(i); (n < 0 || n >= int64(limit)) && (!labels || n != ir.IgnoreLabel) {
			refuse("%s: it is %d whatever the data; if it is a position, use shorter sequences", what, n)
		}
	}
	return true
}

func anyOutside(b *ir.Builder, indices *ir.Value, limit int, labels bool) *ir.Value {
	outside := b.Op(ir.OpOr, b.Op(ir.OpLt, indices, b.Like(indices, 0)), b.Op(ir.OpLe, b.Like(indices, float64(limit)), indices))
	if labels {
		outside = b.Op(ir.OpAnd, outside, b.Counted(indices))
	}
	return b.Cast(b.Total(b.Cast(outside, ir.I32)), ir.Bool)
}
