package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

const maxChunks = 32 // so that the code does not grow with the batch

// chunkLogits runs a wide projection, its loss and their gradients on a few rows at a time, so that only those rows' logits exist.
// All of that happens in the forward pass, which keeps the gradients of the projection's operands in place of the logits.
// It is done wherever they take less room. Otherwise a GPU keeps the gradient of the logits, which the loss writes over them.
//
//	d = f(matmul(h, w)); matmul(d, wᵀ); matmul(dᵀ, h)  →  dᵢ = f(matmul(hᵢ, w)); concat(keep(matmul(dᵢ, wᵀ))); Σ keep(matmul(dᵢᵀ, hᵢ))
func chunkLogits(c *compilation) {
	for _, f := range c.Funcs {
		for _, v := range slices.DeleteFunc(slices.Clone(f.Values), func(v *ir.Value) bool { return !isWideProjection(v) }) {
			switch r, b := findRowRegion(f, v, c.Target.Logits()), (&ir.Builder{Module: c.Module, Func: f}); {
			case r == nil:
			case r.savesMemory():
				r.cut(b)
			case r.limits.InPlace:
				r.keepGradient(b)
			}
		}
	}
}

// isWideProjection reports whether v is one that [compactRows] made.
func isWideProjection(v *ir.Value) bool {
	return v.Limited == ir.Rows && v.Rank() == 2 && v.Dim(1) > v.Args[0].Dim(1)
}

// rowRegion is a matmul, and the ops after it that treat each of its rows on its own.
type rowRegion struct {
	limits  target.LogitsLimits
	product *ir.Value
	inside  map[*ir.Value]bool
	exits   []*ir.Value // what others need: narrow values inside it, and sums over the rows of wide ones
}

// findRowRegion returns nil if something needs a wide value whole, or if the region needs what forward cannot know in time.
func findRowRegion(f *ir.Func, product *ir.Value, limits target.LogitsLimits) *rowRegion {
	r := &rowRegion{limits: limits, product: product}
	isProduct := func(v *ir.Value) bool { return v == product }
	r.inside = f.Downstream(isProduct, r.keepsRowsApart)
	late := f.Downstream(func(v *ir.Value) bool { return v == product || v.Op == ir.OpLoad && storedByBackward(v.Global) }, nil)
	users, outside := f.Users(), func(v *ir.Value) bool { return !r.inside[v] }
	for _, v := range f.Values {
		wideOperand := slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return r.isWide(beneathTranspose(arg)) })
		sums := v.Limited == ir.Depth || v.Op == ir.OpReduceSum && slices.Equal(v.Axes, []int{0}) && r.inside[v.Args[0]]
		switch {
		case !r.inside[v] && (!wideOperand || v.Op == ir.OpTranspose && r.isWide(v.Args[0])):
		case !r.inside[v] && !sums, slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return late[arg] && !r.inside[beneathTranspose(arg)] }):
			return nil
		case r.inside[v] && slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return r.inside[arg] && !sharesRows(v, arg) }):
			return nil
		case !r.inside[v] || !r.isWide(v) && slices.ContainsFunc(users[v], outside):
			r.exits = append(r.exits, v)
		}
	}
	return r
}

// sharesRows reports whether each row of v, which keeps rows apart, needs only that row of an operand, and not all of it.
func sharesRows(v, operand *ir.Value) bool {
	if v.Op == ir.OpMatMul {
		return operand != v.Args[1] && operand == v.Args[0]
	}
	return (v.Op == ir.OpReshape || operand.Rank() == v.Rank()) && operand.Dim(0) == v.Dim(0)
}

func beneathTranspose(v *ir.Value) *ir.Value {
	if v.Op == ir.OpTranspose {
		return v.Args[0]
	}
	return v
}

func (r *rowRegion) rows() int { return r.product.Dim(0) }

func (r *rowRegion) isWide(v *ir.Value) bool { return r.inside[v] && v.Size() == r.product.Size() }

// keepsRowsApart reports whether each row of v comes from the same row of those operands that have rows.
func (r *rowRegion) keepsRowsApart(v *ir.Value) bool {
	hasRows := func(v *ir.Value) bool { return v.Rank() > 0 && v.Dim(0) == r.rows() }
	switch {
	case !hasRows(v) || v.Rank() > 2:
		return false
	case v.Op.Class() == ir.Reduction || v.Op == ir.OpReshape:
		return hasRows(v.Args[0])
	}
	return v.Op.Class() == ir.Elementwise || v.Op == ir.OpBroadcast || v.Limited == ir.Rows
}

// chunk is the number of rows at a time: a multiple of every tile's height.
func (r *rowRegion) chunk() int {
	most, bytes, unit := r.limits.MaxRows, r.limits.FrozenBytes, r.limits.RowUnit
	if slices.ContainsFunc(r.exits, func(v *ir.Value) bool { return v.Limited == ir.Depth }) {
		bytes = r.limits.Bytes
	}
	for most > r.limits.MinRows && most*r.rowBytes() > bytes {
		most /= 2
	}
	chunks := min((r.rows()+most-1)/most, maxChunks)
	return (r.rows() + chunks*unit - 1) / (chunks * unit) * unit
}

func (r *rowRegion) rowBytes() int { return r.product.Dim(1) * r.product.Args[0].DType.Size() }

// savesMemory weighs the other rows' logits, and their gradients if those lie apart, against the sums over rows.
func (r *rowRegion) savesMemory() bool {
	saved := (r.rows() - r.chunk()) * r.rowBytes()
	if !r.limits.InPlace {
		saved *= 2
	}
	for _, v := range r.exits {
		if !r.inside[v] {
			saved -= v.Bytes()
		}
	}
	return saved > 0 && (r.limits.InPlace || r.rows() > r.limits.MaxRows)
}

// keepGradient computes the gradient of the logits right after them, so that its kernel finds the softmax, and stores none of it.
func (r *rowRegion) keepGradient(b *ir.Builder) {
	f := b.Func
	i := slices.IndexFunc(f.Values, func(v *ir.Value) bool { return v.Op == ir.OpMatMul && r.isWide(beneathTranspose(v.Args[0])) })
	if i < 0 {
		return
	}
	gradient := beneathTranspose(f.Values[i].Args[0])
	b.Scope = gradient.Scope
	kept := b.Op(ir.OpKeep, gradient)
	f.Values = slices.Insert(f.Values[:len(f.Values)-1], slices.Index(f.Values, r.product), kept)
	sink(f, nil) // which brings forward the loss's cotangent
	f.Edit(b.Module, func(_ *ir.Builder, v *ir.Value) *ir.Value {
		if i := slices.Index(v.Args, gradient); i >= 0 && v != kept {
			v.Args[i] = kept
		}
		return nil
	})
}

// cut puts the chunks, one after another, where the product was.
func (r *rowRegion) cut(b *ir.Builder) {
	f, parts := b.Func, map[*ir.Value][]*ir.Value{}
	old := slices.Clone(f.Values)
	for first := 0; first < r.rows(); first += r.chunk() {
		c := rowChunk{r, b, first, min(r.chunk(), r.rows()-first), map[*ir.Value]*ir.Value{}}
		for _, v := range slices.Backward(r.exits) { // the gradient first, so that its kernel finds the softmax, and stores none of it
			part := c.of(v)
			if !r.inside[v] && first > 0 {
				part, parts[v] = b.Add(parts[v][0], part), nil
			}
			if r.inside[v] || !r.limits.InPlace || first+c.n < r.rows() { // the last part of a sum goes straight to its accumulator
				part = b.Op(ir.OpKeep, part)
			}
			parts[v] = append(parts[v], part)
		}
	}
	whole := map[*ir.Value]*ir.Value{}
	for _, v := range r.exits {
		if b.Scope, whole[v] = v.Scope, parts[v][0]; r.inside[v] {
			whole[v] = b.Op(ir.OpCopy, b.Concat(0, parts[v]...)) // or each look-up of a row would read all the chunks
		}
	}
	at := slices.Index(old, r.product)
	f.Values = slices.Concat(old[:at], f.Values[len(old):], old[at:])
	sink(f, nil) // which brings forward the loss's cotangent
	f.Edit(b.Module, func(_ *ir.Builder, v *ir.Value) *ir.Value { return whole[v] })
	f.Prune()
}

// rowChunk builds some rows of a region.
type rowChunk struct {
	*rowRegion
	*ir.Builder
	first, n int
	built    map[*ir.Value]*ir.Value
}

// of is the chunk's rows of v or, if v sums over rows, its part of that sum.
func (c rowChunk) of(v *ir.Value) *ir.Value {
	if c.built[v] != nil {
		return c.built[v]
	}
	dup := *v
	dup.Args, dup.Shape = slices.Clone(v.Args), v.Shape.With(0, c.n)
	switch v.Limited {
	case ir.Rows:
		dup.Args[0], dup.Args[2] = c.rowsOf(v.Args[0]), c.limit(v)
	case ir.Depth:
		dup.Args = []*ir.Value{c.columnsOf(v.Args[0]), c.rowsOf(v.Args[1]), c.limit(v)}
	default:
		for i, arg := range v.Args {
			if v.Op.Class() == ir.Reduction || sharesRows(v, arg) {
				dup.Args[i] = c.rowsOf(arg)
			}
		}
	}
	c.Scope, c.built[v] = v.Scope, c.Emit(dup)
	if narrows(v) && c.isWide(v) { // this is the form to store
		c.built[v] = c.Op(ir.OpKeep, c.built[v])
	}
	return c.built[v]
}

// rowsOf also builds anew what is as wide as the logits and comes from elsewhere, such as the labels' one-hot rows.
func (c rowChunk) rowsOf(v *ir.Value) *ir.Value {
	if c.inside[v] || v.Shape.Equal(c.product.Shape) && c.keepsRowsApart(v) {
		return c.of(v)
	}
	return c.Op(ir.OpKeep, c.Narrow(v, 0, c.first, c.n)) // stored apart, so that all chunks have the same large kernels
}

func (c rowChunk) columnsOf(v *ir.Value) *ir.Value {
	if v.Op == ir.OpTranspose {
		return c.SwapAxes(c.rowsOf(v.Args[0]), 0, 1)
	}
	return c.Op(ir.OpKeep, c.Narrow(v, 1, c.first, c.n))
}

func (c rowChunk) limit(product *ir.Value) *ir.Value {
	return c.Op(ir.OpKeep, c.Sub(product.Args[2], c.Scalar(ir.I32, float64(c.first))))
}
