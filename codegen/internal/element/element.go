// Package element lowers the ops of a kernel to loop IR, one element or one vector at a time.
// It is the part of code generation that targets share: a target only chooses the loops.
package element

import (
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// Monoid is what a reduction combines with.
type Monoid struct {
	Identity *loop.Value
	Combine  func(x, y *loop.Value) *loop.Value
}

// Team is those who share the work on one row: the lanes of a vector or the threads of a warp.
type Team interface {
	// Reduce combines term(i) for i in [0, n), in an order that depends on n and the target alone,
	// and gives the whole team the result.
	Reduce(n int, m Monoid, term func(i index.Index) *loop.Value) *loop.Value
}

// Lowerer builds the code for the values of one kernel.
type Lowerer struct {
	*loop.Builder
	Func *ir.Func
	Team Team

	// DownColumns, if set, sees each load of a reduction's terms whose next ones lie stride elements further on.
	DownColumns func(address loop.Address, lanes, stride int)

	target   target.Target
	buffers  map[*ir.Value]*loop.Buffer
	results  []*loop.Buffer
	known    map[site]*loop.Value
	bitsOf   map[widened]*loop.Value     // spares narrowing again what was only widened
	hashOf   map[*loop.Value]*loop.Value // of each random number, before the last step
	provided map[*ir.Value]func(at index.Index) *loop.Value
	observe  func(address loop.Address) // sees every load of an argument
	margins  func(inside []*loop.Value) // sees the conditions of every pad
}

// site is one element of a value.
type site struct {
	value *ir.Value
	index string
}

// New starts the code of a kernel and declares its buffers: arguments, then results.
func New(kernel *ir.Func, t target.Target) *Lowerer {
	l := &Lowerer{Builder: loop.NewBuilder(kernel.Name), Func: kernel, target: t,
		buffers: map[*ir.Value]*loop.Buffer{}, known: map[site]*loop.Value{}, bitsOf: map[widened]*loop.Value{},
		hashOf: map[*loop.Value]*loop.Value{}, provided: map[*ir.Value]func(index.Index) *loop.Value{}}
	for _, arg := range kernel.Args() {
		l.buffers[arg] = l.Buffer(loop.Argument, memoryKind(arg.DType), arg.Bytes()/arg.DType.Size())
	}
	for _, r := range kernel.Results {
		l.results = append(l.results, l.Buffer(loop.Output, memoryKind(r.DType), r.Size()))
	}
	return l
}

// At computes the element of v at a flat index, or a vector of them. Where all lanes would be
// equal it returns a scalar.
func (l *Lowerer) At(v *ir.Value, at index.Index) *loop.Value {
	key := site{v, at.String()}
	if known := l.known[key]; known == nil || !known.InScope() {
		l.known[key] = l.compute(v, at)
	}
	return l.known[key]
}

// Provide makes fetch the source of v's elements, or with nil, makes them be computed again.
// It is the only source of a matmul's product.
func (l *Lowerer) Provide(v *ir.Value, fetch func(at index.Index) *loop.Value) { l.provided[v] = fetch }

// Assuming builds code in which every element of v is a known scalar, and nothing else is provided.
func (l *Lowerer) Assuming(v *ir.Value, element *loop.Value, build func()) {
	provided, known := l.provided, l.known
	l.known = maps.Clone(known)
	maps.DeleteFunc(l.known, func(at site, _ *loop.Value) bool { return at.value == v })
	l.provided = map[*ir.Value]func(index.Index) *loop.Value{v: func(index.Index) *loop.Value { return element }}
	build()
	l.provided, l.known = provided, known
}

func (l *Lowerer) compute(v *ir.Value, at index.Index) *loop.Value {
	if fetch := l.provided[v]; fetch != nil && v.Triangle == ir.LowerResult {
		return l.triangle(fetch(at), v, at, 1)
	} else if fetch != nil && v.Limited == ir.Rows {
		return l.limit(fetch(at), v, at.Unflatten(l.Builder, v.Shape)[v.Rank()-2])
	} else if fetch != nil {
		return fetch(at)
	}
	switch v.Op {
	case ir.OpArg:
		if v.DType.IsQuantized() {
			return l.loadNF4(l.buffers[v], at)
		}
		address := at.In(l.Builder, l.buffers[v])
		if l.observe != nil {
			l.observe(address)
		}
		return l.fromMemory(l.Load(address, at.Lanes()), v.DType)
	case ir.OpConst:
		if v.DType.IsFloat() {
			return l.Float(v.Data.Float(0))
		}
		return l.Int(registerKind(v.DType), v.Data.Int(0))
	case ir.OpIota:
		return at.Unflatten(l.Builder, v.Shape)[v.Axis].Value(l.Builder, registerKind(v.DType))
	}
	switch v.Op.Class() {
	case ir.View:
		return l.view(v, at)
	case ir.Reduction:
		return l.reduce(v, at)
	}
	args := make([]*loop.Value, len(v.Args))
	for i, arg := range v.Args {
		args[i] = l.Stretched(arg, v.Shape, at)
	}
	return l.elementwise(v, args)
}

// Stretched computes an element of v as if v were broadcast to a shape.
func (l *Lowerer) Stretched(v *ir.Value, shape ir.Shape, at index.Index) *loop.Value {
	if v.Size() != shape.Size() {
		at = index.Flatten(at.Unflatten(l.Builder, shape), v.Shape)
	}
	return l.At(v, at)
}

// Terms describes an element of a reduction: it is the n terms, combined.
func (l *Lowerer) Terms(v *ir.Value, at index.Index) (n int, m Monoid, term func(i index.Index) *loop.Value) {
	x := v.Args[0]
	var extents ir.Shape
	for _, axis := range v.Axes {
		extents = append(extents, x.Shape[axis])
	}
	return extents.Size(), l.Monoid(v), func(i index.Index) *loop.Value {
		position := at.Unflatten(l.Builder, v.Shape)
		for n, along := range i.Unflatten(l.Builder, extents) {
			position[v.Axes[n]] = along
		}
		return l.At(x, index.Flatten(position, x.Shape))
	}
}

// reduce builds a loop of its own, outside every loop that its index does not depend on. So a row's
// sum is computed once for the row, before the loop over the row that uses it.
func (l *Lowerer) reduce(v *ir.Value, at index.Index) (total *loop.Value) {
	n, m, term := l.Terms(v, at)
	l.Hoist(at.Values(), func() {
		if v.RowLength() > 0 && !at.Varies() {
			total = l.Team.Reduce(n, m, term)
			return
		}
		if x := v.Args[0]; l.DownColumns != nil && at.Varies() && l.observe == nil {
			l.observe = func(address loop.Address) {
				if address.Buffer.Length == x.Size() && address.Base.Lanes == 1 {
					l.DownColumns(address, at.Lanes(), x.Shape[slices.Max(v.Axes)+1:].Size())
				}
			}
			defer func() { l.observe = nil }()
		}
		// Each of the team has a sum of its own to do. A column is summed in order even when it is
		// the only one in its vector, for which one that is depends on what else the kernel holds.
		total = index.Fold(l.Builder, n, []*loop.Value{l.Splat(m.Identity, at.Lanes())},
			func(i index.Index, sum []*loop.Value) []*loop.Value { return []*loop.Value{m.Combine(sum[0], term(i))} })[0]
	})
	return total
}

// Results computes the results that have size elements, at one index. It returns a function that
// stores them, so that every load comes before any store: a result may lie over an argument.
func (l *Lowerer) Results(size int, at index.Index) (store func()) {
	values := make([]*loop.Value, len(l.results))
	for i, r := range l.Func.Results {
		if r.Size() == size {
			values[i] = l.Splat(l.toMemory(l.At(r, at), r.DType), at.Lanes())
		}
	}
	return func() {
		for i, v := range values {
			if v != nil {
				l.Store(at.In(l.Builder, l.results[i]), v)
			}
		}
	}
}

// Point computes and stores the results at one point of the kernel's domain.
func (l *Lowerer) Point(at index.Index) { l.Results(l.Func.Domain.Size(), at)() }

// OperandOf computes an element of one of a matmul's operands, as the product sees it.
func (l *Lowerer) OperandOf(product *ir.Value, side int, at index.Index) *loop.Value {
	element := l.At(product.Args[side], at)
	if sign := map[ir.Triangle]int{ir.LowerLeft: 1, ir.UpperLeft: -1}[product.Triangle]; side == 0 && sign != 0 {
		return l.triangle(element, product.Args[0], at, sign)
	}
	if operand := product.Args[side]; product.Limited == ir.Depth {
		return l.limit(element, product, at.Unflatten(l.Builder, operand.Shape)[operand.Rank()-1-side])
	}
	return element
}

// Unrounded is a matmul whose left operand lacks its last cast from float32, if it has one, for a target that rounds two elements at once.
func Unrounded(product *ir.Value) *ir.Value {
	unrounded := *product
	if a := product.Args[0]; a.Op == ir.OpCast && a.Args[0].DType == ir.F32 {
		unrounded.Args = a.Args
	}
	return &unrounded
}

// Limit is the third operand of a limited matmul, as an index.
func (l *Lowerer) Limit(product *ir.Value) *loop.Value {
	return l.Convert(l.At(product.Args[2], index.Const(0)), loop.I64)
}

// limit zeroes an element whose position on a matmul's limited axis is past the limit.
func (l *Lowerer) limit(element *loop.Value, product *ir.Value, position index.Index) *loop.Value {
	return l.Select(l.Op(loop.Lt, position.Value(l.Builder, loop.I32), l.Convert(l.Limit(product), loop.I32)), element, l.Float(0))
}

// Bits is v, a value of some type, as memory holds it.
func (l *Lowerer) Bits(v *loop.Value, dtype ir.DType) *loop.Value { return l.toMemory(v, dtype) }

// triangle zeroes an element of a batch of matrices unless sign·column ≤ sign·row.
func (l *Lowerer) triangle(element *loop.Value, of *ir.Value, at index.Index, sign int) *loop.Value {
	position := at.Unflatten(l.Builder, of.Shape)[of.Rank()-2:]
	excess := position[1].Add(position[0].Times(-1)).Times(sign).Value(l.Builder, loop.I32)
	return l.Select(l.Imm(loop.Le, excess, 0), element, l.Float(0))
}

// Anchor returns the kernel's matmul, scatter or first reduction, or nil.
func (l *Lowerer) Anchor() *ir.Value {
	i := slices.IndexFunc(l.Func.Values, func(v *ir.Value) bool {
		return v.Op.Class() == ir.Contraction || v.Op.Class() == ir.Reduction && l.Func.Nest != ir.NestMatMul
	})
	if i < 0 {
		return nil
	}
	return l.Func.Values[i]
}

// ScatterWidth is the length of a row of a scatter kernel's table.
func (l *Lowerer) ScatterWidth() int { return l.Anchor().Shape[1:].Size() }

// ScatterRow is the row of the table that update i goes to.
func (l *Lowerer) ScatterRow(i index.Index) index.Index { return l.row(l.Anchor(), i) }

// Scatter adds some columns of every row of updates to the table, in order. Whoever owns those
// elements of the table needs no atomics.
func (l *Lowerer) Scatter(columns func(row index.Index, visit func(column index.Index))) {
	scatter, width := l.Anchor(), l.ScatterWidth()
	index.Each(l.Builder, scatter.Args[1].Size(), func(i index.Index) {
		row := l.row(scatter, i)
		columns(row, func(column index.Index) {
			address := row.Times(width).Add(column).In(l.Builder, l.results[0])
			update := l.At(scatter.Args[2], i.Times(width).Add(column))
			l.Store(address, l.Op(loop.Add, l.Load(address, column.Lanes()), update))
		})
	})
}

// Reads lists the addresses that computing v at an index loads from. The code it builds on the way
// is dead, and is never printed.
func (l *Lowerer) Reads(v *ir.Value, at index.Index) (addresses []loop.Address) {
	probe := *l
	probe.known = map[site]*loop.Value{}
	probe.provided = map[*ir.Value]func(index.Index) *loop.Value{l.Anchor(): func(index.Index) *loop.Value { return l.Float(0) }}
	probe.observe = func(address loop.Address) { addresses = append(addresses, address) }
	probe.At(v, at)
	return addresses
}

// Inside lists the conditions under which an element of a view is in no pad's margin.
func (l *Lowerer) Inside(view *ir.Value, at index.Index) (conditions []*loop.Value) {
	probe := *l
	probe.known = map[site]*loop.Value{}
	probe.margins = func(inside []*loop.Value) { conditions = append(conditions, inside...) }
	probe.At(view, at)
	return conditions
}

// Contiguous reports whether the elements of v at along(0) and along(1) come from neighbours in
// memory, for most of the tensors that v reads.
func (l *Lowerer) Contiguous(v *ir.Value, along func(step index.Index) index.Index) bool {
	votes := 0
	for _, address := range l.Reads(v, along(index.Lanes(l.Builder, 2))) {
		if address.Buffer.Length > 1 {
			votes += 3 - 2*address.Base.Lanes
		}
	}
	return votes > 0
}

// Writes lists the addresses that Point stores to.
func (l *Lowerer) Writes(at index.Index) (addresses []loop.Address) {
	for i, r := range l.Func.Results {
		if r.Size() == l.Func.Domain.Size() {
			addresses = append(addresses, at.In(l.Builder, l.results[i]))
		}
	}
	return addresses
}

// Touches lists the addresses that Point loads from and stores to.
func (l *Lowerer) Touches(at index.Index) (addresses []loop.Address) {
	for i, r := range l.Func.Results {
		if l.Func.Nest == ir.NestMatMul && r.Size() != l.Func.Domain.Size() {
			continue
		}
		for _, address := range append(l.Reads(r, at), at.In(l.Builder, l.results[i])) {
			if !slices.Contains(addresses, address) {
				addresses = append(addresses, address)
			}
		}
	}
	return addresses
}
