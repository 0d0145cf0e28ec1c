package ptx

import (
	"math"
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// formulas is what a chain computes for each score. It is a private copy of the kernel's ops, arranged to take few instructions.
type formulas struct {
	terms    map[*ir.Value]*ir.Value // of each sum, without its bounds and its last rounding
	greatest *ir.Value               // the running maximum that other sums need, or nil
	softmax  *softmax                // nil unless the sums are a softmax's, or its gradient's
	exps     []*ir.Value             // the others
	shrinks  map[*ir.Value]bool      // the sums that need the running maximum
	perKey   []*keyValue
	isHeavy  bool // a score takes a random number, or a load of its own, and so more registers

	transients ir.Transients
	loaded     map[*ir.Value]bool // what depends on a tensor in memory
	copies     map[oriented]*ir.Value
}

// softmax is weights exp(scale·logits - shift) of which every sum is a multiple, or the maximum of scale·logits.
// Then a logit of -inf hides a score from them all.
type softmax struct {
	weights, logits *ir.Value
	scale           float64
	offset          *ir.Value // -log₂e·shift, if one fused multiply-add gives the power of two
	shift           *ir.Value // otherwise
}

// keyValue has one element for each key, as the normalisers do in the gradient of the keys. A few threads compute
// it for a coming k-tile, and all read it from shared memory, so that none waits for global memory in the sweep.
type keyValue struct {
	oriented
	staged *ir.Value // what the formulas read in its place
	stages *loop.Buffer
}

// oriented is a value that broadcasts to the scores or, if flipped, to their transpose.
type oriented struct {
	*ir.Value
	flipped bool
}

// extents is how many rows and keys of the scores the value differs over.
func (o oriented) extents() (rows, keys int) {
	shape := slices.Concat(ir.Shape{1, 1}, o.Shape)
	if rows, keys = shape[len(shape)-2], shape[len(shape)-1]; o.flipped {
		return keys, rows
	}
	return rows, keys
}

func (c *chain) findFormulas() {
	c.terms, c.shrinks, c.copies = map[*ir.Value]*ir.Value{}, map[*ir.Value]bool{}, map[oriented]*ir.Value{}
	c.transients, c.loaded = c.Func.Transients(), c.Func.Downstream(func(v *ir.Value) bool { return v.Op == ir.OpArg && v.Size() > 1 }, nil)
	c.isHeavy = slices.ContainsFunc(c.Func.Values, func(v *ir.Value) bool { return v.Op == ir.OpRandom && v.Size() == c.batch*c.m*c.k })
	sums := c.sums()
	for _, v := range c.reductions {
		for _, sum := range sums {
			if c.Func.Shrinks(sum, v) {
				c.greatest, c.shrinks[sum] = v, true
			}
		}
	}
	c.findSoftmax()
	for _, sum := range sums {
		c.terms[sum] = c.copyOf(oriented{Value: bareTerms(sum)})
	}
}

// bareTerms is a sum's first operand without its bounds, which the sweep applies, and without a product's last cast.
func bareTerms(sum *ir.Value) *ir.Value {
	terms := sum.Args[0]
	if sum.Op == ir.OpMatMul && terms.Op == ir.OpCast {
		if !terms.Args[0].DType.IsFloat() {
			return terms
		}
		terms = terms.Args[0]
	}
	for range sum.Bounds() {
		terms = terms.Args[1]
	}
	return terms
}

func (c *chain) findSoftmax() {
	i := slices.IndexFunc(c.Func.Values, func(v *ir.Value) bool {
		return v.Op == ir.OpExp && v.DType == ir.F32 && v.Args[0].Op == ir.OpSub &&
			c.transients[v.Args[0].Args[0]] != nil && c.transients[v.Args[0].Args[1]] == nil
	})
	if i < 0 || !c.sumsShareBounds() {
		return
	}
	weights := c.Func.Values[i]
	logits, shift := weights.Args[0].Args[0], weights.Args[0].Args[1]
	for _, sum := range c.sums() {
		fits := sum.Op != ir.OpReduceMax && isMultipleOf(weights, bareTerms(sum))
		if !fits && (sum != c.greatest || bareTerms(sum) != logits) {
			return
		}
	}
	s := &softmax{weights: &ir.Value{Type: weights.Type}, scale: 1}
	c.softmax, c.copies[oriented{Value: weights}] = s, s.weights

	// The fused form rounds the shift apart from the logit. Beside a bias such as -1e30, that would be more than all their difference.
	unbiased, visible := c.splitMask(logits)
	product, scale := scaled(unbiased)
	if !c.onTensorCores() || !product.Transient {
		s.logits, s.shift = c.copyOf(oriented{Value: logits}), c.copyOf(oriented{Value: shift})
		return
	}
	if visible != nil {
		product = c.derive(ir.Value{Op: ir.OpSelect, Type: product.Type}, visible, product, scalarOf(math.Inf(-1)))
	}
	offset := c.derive(ir.Value{Op: ir.OpMul, Type: shift.Type}, shift, scalarOf(-math.Log2E))
	offset = c.derive(ir.Value{Op: ir.OpMin, Type: shift.Type}, offset, scalarOf(math.MaxFloat32)) // even for a row that has met no key
	s.logits, s.scale, s.offset = c.copyOf(oriented{Value: product}), scale, c.copyOf(oriented{Value: offset})
}

// derive makes an op that the kernel does not have.
func (c *chain) derive(v ir.Value, args ...*ir.Value) *ir.Value {
	v.Args = args
	for _, arg := range args {
		c.loaded[&v] = c.loaded[&v] || c.loaded[arg]
		if c.transients[arg] != nil {
			c.transients[&v] = c.transients[arg]
		}
	}
	return &v
}

func scalarOf(x float64) *ir.Value {
	return &ir.Value{Op: ir.OpConst, Type: ir.TypeOf(ir.F32), Attrs: ir.Attrs{Data: ir.TensorOf(ir.TypeOf(ir.F32), x)}}
}

// splitMask takes from some logits a bias that is either zero or -inf, and gives the condition that it is zero.
func (c *chain) splitMask(logits *ir.Value) (unbiased, visible *ir.Value) {
	if logits.Op == ir.OpAdd {
		if visible = c.conditionOf(logits.Args[1]); visible != nil {
			return logits.Args[0], visible
		}
	}
	return logits, nil
}

func (c *chain) conditionOf(bias *ir.Value) *ir.Value {
	switch bias.Op {
	case ir.OpSelect:
		if isAll(bias.Args[1], 0) && isAll(bias.Args[2], math.Inf(-1)) && bias.Args[0].Shape.Equal(bias.Shape) {
			return bias.Args[0]
		}
	case ir.OpBroadcast, ir.OpReshape, ir.OpTranspose:
		if visible := c.conditionOf(bias.Args[0]); visible != nil {
			return c.derive(ir.Value{Op: bias.Op, Type: ir.TypeOf(ir.Bool, bias.Shape...), Attrs: bias.Attrs}, visible)
		}
	}
	return nil
}

func isAll(v *ir.Value, x float64) bool {
	own, isConstant := v.Splat()
	return isConstant && own == x
}

// scaled splits a positive factor off a value.
func scaled(v *ir.Value) (unscaled *ir.Value, factor float64) {
	if v.Op == ir.OpMul {
		if factor, isConstant := v.Args[1].Splat(); isConstant && factor > 0 {
			return v.Args[0], factor
		}
	}
	return v, 1
}

// isMultipleOf reports whether v is zero wherever some weights are, if its other factors are finite.
func isMultipleOf(weights, v *ir.Value) bool {
	switch v.Op {
	case ir.OpMul, ir.OpCast:
		return slices.ContainsFunc(v.Args, func(factor *ir.Value) bool { return isMultipleOf(weights, factor) })
	case ir.OpSelect:
		return isAll(v.Args[2], 0) && isMultipleOf(weights, v.Args[1])
	}
	return v == weights
}

// copyOf copies the ops that differ from score to score, and stages what they load for each key.
func (c *chain) copyOf(v oriented) *ir.Value {
	rows, keys := v.extents()
	transient := c.transients[v.Value] != nil
	switch {
	case c.copies[v] != nil:
		return c.copies[v]
	case v.Transient, !transient && (keys == 1 || !c.loaded[v.Value]):
		return v.Value
	case !transient && rows < c.m:
		c.copies[v] = &ir.Value{Type: v.Type}
		c.perKey = append(c.perKey, &keyValue{oriented: v, staged: c.copies[v]})
		return c.copies[v]
	case v.Op.Class() != ir.Elementwise && v.Op != ir.OpBroadcast && !v.SwapsLastAxes():
		c.isHeavy = true
		return v.Value
	}
	own := *v.Value
	own.Args = nil
	for _, arg := range v.Args {
		own.Args = append(own.Args, c.copyOf(oriented{arg, v.flipped != (v.Op == ir.OpTranspose)}))
	}
	if v.Op == ir.OpExp && v.DType == ir.F32 && transient {
		c.exps = append(c.exps, &own)
	}
	c.copies[v] = &own
	return &own
}

// computeKey gives a value's element for a key, as it is staged. Past the end of k it repeats the edge.
func (c *chain) computeKey(v *keyValue, key index.Index) *loop.Value {
	key, _ = key.Confine(c.Builder, c.k)
	position := c.item.Times(c.m).Times(c.k).Add(key).Unflatten(c.Builder, c.shallow[0].product.Shape)
	if v.flipped {
		slices.Reverse(position[len(position)-2:])
	}
	element := c.At(v.Value, index.Flatten(position, v.Shape))
	if v.DType == ir.Bool {
		return c.ZeroExtend(element, loop.I32)
	}
	return element
}

func (v *keyValue) kind() loop.Kind {
	switch {
	case v.DType.IsFloat():
		return loop.F32
	case v.DType == ir.I64:
		return loop.I64
	}
	return loop.I32
}

// fetchKeys computes this thread's share of a k-tile's values for each key, and returns a function that stores it in a stage.
func (c *chain) fetchKeys(kTile, stage index.Index) (store func()) {
	var stores []func()
	for first := 0; first < c.columns; first += c.threads {
		for _, v := range c.perKey {
			_, key := c.split(c.thread, index.CeilDiv(c.threads, c.columns), c.columns)
			element := c.computeKey(v, kTile.Times(c.columns).Add(key).Plus(first))
			stores = append(stores, func() {
				c.below(c.thread.Plus(first), c.columns, func(key index.Index) { c.Store(c.keyAt(v, stage, key), element) })
			})
		}
	}
	return func() {
		for _, store := range stores {
			store()
		}
	}
}

func (c *chain) keyAt(v *keyValue, stage, key index.Index) loop.Address {
	return stage.Times(c.columns).Add(key).In(c.Builder, v.stages)
}

// readKeys is a value's elements for some neighbouring keys of a stage.
func (c *chain) readKeys(v *keyValue, stage, key index.Index, lanes int) *loop.Value {
	elements := c.Load(c.keyAt(v, stage, key), lanes)
	if v.DType == ir.Bool {
		return c.Imm(loop.Ne, elements, 0)
	}
	return elements
}
