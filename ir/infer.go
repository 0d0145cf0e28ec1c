package ir

import "slices"

// infer checks v against its op's definition and returns its type.
func infer(v *Value) Type {
	info := ops[v.Op]
	if info.infer == nil {
		Fail("invalid op")
	}
	require(v, info.arity == variadic || len(v.Args) == info.arity, "needs %d operands", info.arity)
	for _, arg := range v.Args {
		require(v, arg.DType != Void || v.Op == OpWait || v.Op == OpResult, "%v defines no tensor", arg.Op)
	}
	// The declared shape is checked first, so that the rules can multiply its extents.
	checkShape(v, v.Shape)
	t := info.infer(v)
	checkShape(v, t.Shape)
	return t
}

func checkShape(v *Value, s Shape) {
	err := s.Check()
	require(v, err == nil, "%v", err)
}

func require(v *Value, ok bool, format string, args ...any) {
	if ok {
		return
	}
	types := make([]Type, len(v.Args))
	for i, arg := range v.Args {
		types[i] = arg.Type
	}
	Fail("%v of %v: "+format, append([]any{v.Op, types}, args...)...)
}

// family is a set of element types that an op accepts.
type family struct {
	name string
	has  func(DType) bool
}

var (
	anything = family{"tensors", func(d DType) bool { return d != Void }}
	numbers  = family{"numbers", func(d DType) bool { return d.IsInt() || d.IsFloat() }}
	floats   = family{"floats", DType.IsFloat}
	integers = family{"integers", DType.IsInt}
	bools    = family{"booleans", func(d DType) bool { return d == Bool }}
	// Sums are never kept in 8 or 16 bits.
	summable = family{"integers or floats of 32 bits or more", func(d DType) bool { return numbers.has(d) && d.Bits() >= 32 }}
)

// common returns the one element type of some of v's operands.
func common(v *Value, f family, operands ...*Value) DType {
	require(v, len(operands) > 0, "needs an operand")
	dtype := operands[0].DType
	require(v, f.has(dtype), "needs %s", f.name)
	for _, arg := range operands {
		require(v, arg.DType == dtype, "element types differ; cast one")
	}
	return dtype
}

func joinedShape(v *Value) Shape {
	shapes := make([]Shape, len(v.Args))
	for i, arg := range v.Args {
		shapes[i] = arg.Shape
	}
	shape, ok := BroadcastShapes(shapes...)
	require(v, ok, "shapes do not broadcast")
	return shape
}

func stretches(from, to Shape) bool {
	joined, ok := BroadcastShapes(from, to)
	return ok && joined.Equal(to)
}

func uniform(f family) func(*Value) Type {
	return func(v *Value) Type { return Type{common(v, f, v.Args...), joinedShape(v)} }
}

func comparison(f family) func(*Value) Type {
	return func(v *Value) Type { return Type{Bool, uniform(f)(v).Shape} }
}

func inferConst(v *Value) Type {
	require(v, v.Data != nil && v.Data.DType != Void && len(v.Data.Data) == v.Data.Bytes(), "data does not fill its type")
	return v.Data.Type
}

func inferIota(v *Value) Type {
	require(v, v.DType.IsInt(), "counts in integers")
	require(v, 0 <= v.Axis && v.Axis < v.Rank(), "%v has no axis %d", v.Type, v.Axis)
	return v.Type
}

func inferLoad(v *Value) Type {
	require(v, v.Global != nil, "names no global")
	return v.Global.Type
}

func inferArg(v *Value) Type {
	require(v, v.DType != Void, "needs a type")
	return v.Type
}

func inferStore(v *Value) Type {
	require(v, inferLoad(v).Equal(v.Args[0].Type), "%q is %v", v.Global.Name, v.Global.Type)
	return Type{}
}

func inferSelect(v *Value) Type {
	common(v, bools, v.Args[0])
	return Type{common(v, anything, v.Args[1:]...), joinedShape(v)}
}

func inferCast(v *Value) Type { return Type{inferArg(v).DType, v.Args[0].Shape} }

func inferRandom(v *Value) Type {
	require(v, common(v, integers, v.Args...) == I64, "key and position are i64")
	return Type{F32, joinedShape(v)}
}

func inferReshape(v *Value) Type {
	require(v, v.Size() == v.Args[0].Size(), "%v has another number of elements", v.Shape)
	return Type{v.Args[0].DType, v.Shape}
}

func inferTranspose(v *Value) Type {
	x := v.Args[0]
	require(v, slices.Equal(slices.Sorted(slices.Values(v.Axes)), AxisRange(0, x.Rank())), "%v is no permutation of its axes", v.Axes)
	shape := make(Shape, x.Rank())
	for i, axis := range v.Axes {
		shape[i] = x.Shape[axis]
	}
	return Type{x.DType, shape}
}

func inferBroadcast(v *Value) Type {
	require(v, stretches(v.Args[0].Shape, v.Shape), "does not stretch to %v", v.Shape)
	return Type{v.Args[0].DType, v.Shape}
}

func inferSlice(v *Value) Type { return inferWindow(v, v.Shape, v.Args[0].Shape) }
func inferPad(v *Value) Type   { return inferWindow(v, v.Args[0].Shape, v.Shape) }

// inferWindow checks that start + i*step lies in whole for every i in part.
func inferWindow(v *Value, part, whole Shape) Type {
	rank := len(whole)
	require(v, len(part) == rank && len(v.Start) == rank && len(v.Step) == rank, "needs a start, step and extent for each axis")
	for axis, n := range part {
		start, step, limit := v.Start[axis], v.Step[axis], whole[axis]
		reach := MaxElements / max(n-1, 1)
		require(v, step != 0 && -reach <= step && step <= reach, "step %d is out of range", step)
		last := start + (n-1)*step
		require(v, n == 0 || 0 <= min(start, last) && max(start, last) < limit,
			"%d elements from %d by %d leave axis %d of %v", n, start, step, axis, whole)
	}
	return Type{v.Args[0].DType, v.Shape}
}

func inferConcat(v *Value) Type {
	dtype, first, extent := common(v, anything, v.Args...), v.Args[0], 0
	require(v, 0 <= v.Axis && v.Axis < first.Rank(), "no axis %d", v.Axis)
	for _, arg := range v.Args {
		require(v, arg.Rank() == first.Rank() && arg.Shape.With(v.Axis, 0).Equal(first.Shape.With(v.Axis, 0)),
			"shapes differ off axis %d", v.Axis)
		extent += arg.Shape[v.Axis]
	}
	return Type{dtype, first.Shape.With(v.Axis, extent)}
}

func inferGather(v *Value) Type {
	table, indices := v.Args[0], v.Args[1]
	common(v, integers, indices)
	require(v, table.Rank() > 0 && (table.Shape[0] > 0 || indices.Size() == 0), "the table has no rows")
	return Type{table.DType, slices.Concat(indices.Shape, table.Shape[1:])}
}

func inferScatterAdd(v *Value) Type {
	common(v, summable, v.Args[0])
	want := inferGather(v)
	require(v, v.Args[2].Type.Equal(want), "updates must be %v", want)
	return v.Args[0].Type
}

func inferReduce(v *Value) Type {
	dtype, shape := common(v, summable, v.Args[0]), slices.Clone(v.Args[0].Shape)
	require(v, len(v.Axes) > 0, "needs an axis")
	for i, axis := range v.Axes {
		require(v, 0 <= axis && axis < len(shape) && (i == 0 || v.Axes[i-1] < axis), "axes %v must exist and rise", v.Axes)
		shape[axis] = 1
	}
	return Type{dtype, shape}
}

func inferMatMul(v *Value) Type {
	switch {
	case v.Grouped != "":
		require(v, len(v.Args) == 3, "needs the ends of its groups after its 2 operands")
	case v.Limited == Unlimited:
		require(v, len(v.Args) == 2, "takes 2 operands")
	default:
		require(v, v.Limited == Rows || v.Limited == Depth, "unknown axis %q", v.Limited)
		require(v, len(v.Args) == 3 && v.Args[2].Type.Equal(TypeOf(I32)), "needs a limit of i32[] after its 2 operands")
		require(v, v.Triangle == Whole && !v.Transient && !v.FP8, "cannot be limited, and also be transient or fp8 or have a triangle")
	}
	dtype, a, b := v.Args[0].DType, v.Args[0].Shape, v.Args[1].Shape
	if !dtype.IsFP8() || !v.Args[1].DType.IsFP8() { // those two may be mixed
		common(v, floats, v.Args[:2]...)
	}
	if v.Grouped != "" {
		return Type{dtype.Accumulator(), groupedShape(v)}
	}
	r := len(a)
	require(v, r >= 2 && len(b) == r && a[:r-2].Equal(b[:r-2]) && a[r-1] == b[r-2], "needs [...,m,k] and [...,k,n]")
	require(v, slices.Contains([]Triangle{Whole, LowerResult, LowerLeft, UpperLeft}, v.Triangle), "unknown triangle %q", v.Triangle)
	require(v, !v.Transient || v.Triangle == Whole, "cannot be transient and have a triangle")
	return Type{dtype.Accumulator(), a.With(r-1, b[r-1])}
}

func inferRowwise(v *Value) Type {
	x := v.Args[0]
	require(v, x.Rank() > 0 && (x.DType == F32 || x.DType == F64), "needs rows of f32 or f64")
	return x.Type
}

func inferLogSumExp(v *Value) Type {
	t := inferRowwise(v)
	return Type{t.DType, t.Shape.With(t.Rank()-1, 1)}
}

func inferCrossEntropy(v *Value) Type {
	t, labels := inferRowwise(v), v.Args[1]
	common(v, integers, labels)
	require(v, labels.Shape.Equal(t.Shape[:t.Rank()-1]), "needs one label for each row")
	return Type{t.DType, labels.Shape}
}

func inferDropout(v *Value) Type {
	require(v, 0 <= v.Rate && v.Rate < 1, "rate %v is outside [0, 1)", v.Rate)
	return Type{common(v, floats, v.Args[0]), v.Args[0].Shape}
}

func inferUniform(v *Value) Type {
	require(v, v.DType == F32, "draws f32")
	return v.Type
}

func inferAttention(v *Value) Type {
	require(v, len(v.Args) == 3 || len(v.Args) == 4 || len(v.Args) == 5 && v.Bias() != nil && v.rowPositions() != nil, "needs queries, keys, values and perhaps a bias")
	inferDropout(v)
	dtype, q, k, val := common(v, floats, v.Args[:3]...).Accumulator(), v.Args[0].Shape, v.Args[1].Shape, v.Args[2].Shape
	r := len(q)
	require(v, r >= 2 && len(k) == r && len(val) == r && q.With(r-2, 0).Equal(k.With(r-2, 0)) && k[:r-1].Equal(val[:r-1]),
		"needs [...,t,d], [...,s,d] and [...,s,e]")
	if bias, scores := v.Bias(), v.scoresShape(); bias != nil {
		require(v, bias.DType == dtype && stretches(bias.Shape, scores), "the bias must stretch to %v", Type{dtype, scores})
	}
	if rows := v.rowPositions(); rows != nil {
		require(v, rows.Shape.Equal(q.With(r-1, 1)), "needs a position for each query")
	}
	return Type{dtype, q.With(r-1, val[r-1])}
}

func inferTransfer(v *Value) Type {
	common(v, anything, v.Args...)
	require(v, v.Group != "", "needs a group")
	return Type{}
}

func inferCopy(v *Value) Type {
	require(v, len(v.Args) > 0 && !slices.ContainsFunc(v.Args, func(arg *Value) bool { return arg.DType == Void }), "needs tensors to copy")
	return Type{}
}

func inferAllReduce(v *Value) Type {
	common(v, numbers, v.Args...)
	return inferTransfer(v)
}

func inferReduceScatter(v *Value) Type {
	inferAllReduce(v)
	inferResharding(v)
	require(v, !slices.ContainsFunc(v.Shapes, func(s Shape) bool { return len(s) != 1 }), "shards are flat, and %v are not", v.Shapes)
	return Type{}
}

func inferAllGather(v *Value) Type {
	inferResharding(v)
	require(v, !slices.ContainsFunc(v.Args, func(arg *Value) bool { return arg.Rank() != 1 }), "shards are flat")
	return Type{}
}

func inferAllToAll(v *Value) Type {
	require(v, !slices.ContainsFunc(v.Args, func(arg *Value) bool { return arg.Rank() == 0 }), "needs a first axis, with a block for each rank")
	return inferTransfer(v)
}

func inferRaggedAllToAll(v *Value) Type {
	x, sent, received := v.Args[0], v.Args[1], v.Args[2]
	common(v, anything, x)
	require(v, v.Group != "", "needs a group")
	require(v, sent.DType == I32 && sent.Rank() == 1 && sent.Type.Equal(received.Type), "needs two vectors of i32, with a count of rows for each rank")
	require(v, len(v.Shapes) == 1 && x.Rank() > 0 && len(v.Shapes[0]) > 0 && v.Shapes[0][1:].Equal(x.Shape[1:]) && x.Shape[1:].Size() > 0,
		"needs rows that are not empty, and one shape with such rows")
	checkShape(v, v.Shapes[0])
	return Type{}
}

// inferResharding cannot check that the shards cover the whole: only the verifier knows the mesh.
func inferResharding(v *Value) {
	inferTransfer(v)
	require(v, len(v.Shapes) == len(v.Args), "needs a shape for each operand")
	for _, s := range v.Shapes {
		checkShape(v, s)
	}
}

func inferWait(v *Value) Type {
	require(v, v.Args[0].Op.Class() == Collective, "%v is not a collective", v.Args[0].Op)
	return Type{}
}

func inferCall(v *Value) Type {
	require(v, v.Kernel != nil, "names no kernel")
	sameType := func(a, b *Value) bool { return a.Type.Equal(b.Type) }
	require(v, slices.EqualFunc(v.Args, v.Kernel.Args(), sameType), "does not match the arguments of %s", v.Kernel.Name)
	return Type{}
}

func inferResult(v *Value) Type {
	require(v, 0 <= v.Index && v.Index < len(v.Args[0].results()), "%v has no result %d", v.Args[0].Op, v.Index)
	return v.Args[0].resultType(v.Index)
}

// ResultTypes lists what [OpResult] can pick from a call or a wait.
func (v *Value) ResultTypes() []Type {
	types := make([]Type, len(v.results()))
	for i := range types {
		types[i] = v.resultType(i)
	}
	return types
}

// results lists the values that a call's or a wait's results are like.
func (v *Value) results() []*Value {
	switch v.Op {
	case OpCall:
		return v.Kernel.Results
	case OpWait:
		return v.Args[0].Carried()
	}
	return nil
}

func (v *Value) resultType(i int) Type {
	t := v.results()[i].Type
	if v.Op == OpWait && v.Args[0].Shapes != nil {
		t.Shape = v.Args[0].Shapes[i]
	}
	return t
}

// AxisRange lists the axes from first up to, but not including, end.
func AxisRange(first, end int) []int {
	var axes []int
	for axis := first; axis < end; axis++ {
		axes = append(axes, axis)
	}
	return axes
}
