package ir

import "slices"

// Builder appends type-checked ops to a function. A mistake calls [Fail], so build inside [Try].
//
// Elementwise ops broadcast their operands as NumPy does, and never convert element types.
// Wherever a method takes an axis, a negative one counts from the end.
type Builder struct {
	Module *Module
	Func   *Func
	Scope  string // the module path given to new ops
}

// NewFunc adds an empty function to m and returns a builder for it.
func (m *Module) NewFunc(name string) *Builder {
	f := &Func{Name: name}
	m.Funcs = append(m.Funcs, f)
	return &Builder{Module: m, Func: f}
}

// Emit checks an op, completes its type and scope, and appends it.
func (b *Builder) Emit(v Value) *Value {
	v.Type = infer(&v)
	if v.Scope == "" {
		v.Scope = b.Scope
	}
	return b.Func.add(&v)
}

// Op appends an op that has no attributes, and whose type follows from its operands.
func (b *Builder) Op(op Op, args ...*Value) *Value { return b.Emit(Value{Op: op, Args: args}) }

func (b *Builder) with(attrs Attrs, op Op, args ...*Value) *Value {
	return b.Emit(Value{Op: op, Args: args, Attrs: attrs})
}

// Const is the tensor t.
func (b *Builder) Const(t *Tensor) *Value { return b.with(Attrs{Data: t}, OpConst) }

// Scalar is x as a constant with no axes.
func (b *Builder) Scalar(dtype DType, x float64) *Value { return b.Const(TensorOf(TypeOf(dtype), x)) }

// Like is x as a scalar of v's element type.
func (b *Builder) Like(v *Value, x float64) *Value { return b.Scalar(v.DType, x) }

// Full is x in every element of a tensor of type t.
func (b *Builder) Full(t Type, x float64) *Value { return b.Broadcast(b.Scalar(t.DType, x), t.Shape) }

// Iota is each element's position along an axis.
func (b *Builder) Iota(t Type, axis int) *Value {
	return b.Emit(Value{Op: OpIota, Type: t, Attrs: Attrs{Axis: axis}})
}

// Load is the value that g had when the function began.
func (b *Builder) Load(g *Global) *Value { return b.with(Attrs{Global: g}, OpLoad) }

// Store gives g the value x when the function returns.
func (b *Builder) Store(g *Global, x *Value) *Value { return b.with(Attrs{Global: g}, OpStore, x) }

// Add is x + y.
func (b *Builder) Add(x, y *Value) *Value { return b.Op(OpAdd, x, y) }

// Sub is x - y.
func (b *Builder) Sub(x, y *Value) *Value { return b.Op(OpSub, x, y) }

// Mul is x * y.
func (b *Builder) Mul(x, y *Value) *Value { return b.Op(OpMul, x, y) }

// Div is x / y.
func (b *Builder) Div(x, y *Value) *Value { return b.Op(OpDiv, x, y) }

// Scale is x times a constant.
func (b *Builder) Scale(x *Value, factor float64) *Value { return b.Mul(x, b.Like(x, factor)) }

// Select is x where cond holds and y elsewhere.
func (b *Builder) Select(cond, x, y *Value) *Value { return b.Op(OpSelect, cond, x, y) }

// Where is x where cond holds and zero elsewhere.
func (b *Builder) Where(cond, x *Value) *Value { return b.Select(cond, x, b.Like(x, 0)) }

// Cast converts x to another element type.
func (b *Builder) Cast(x *Value, dtype DType) *Value {
	if x.DType == dtype {
		return x
	}
	return b.Emit(Value{Op: OpCast, Args: []*Value{x}, Type: Type{DType: dtype}})
}

func (b *Builder) view(op Op, x *Value, shape Shape, attrs Attrs) *Value {
	return b.Emit(Value{Op: op, Args: []*Value{x}, Type: Type{Shape: slices.Clone(shape)}, Attrs: attrs})
}

// Reshape gives x's elements, in order, another shape.
func (b *Builder) Reshape(x *Value, shape ...int) *Value {
	if x.Shape.Equal(shape) {
		return x
	}
	return b.view(OpReshape, x, shape, Attrs{})
}

// Broadcast stretches x to a shape.
func (b *Builder) Broadcast(x *Value, shape Shape) *Value {
	if x.Shape.Equal(shape) {
		return x
	}
	return b.view(OpBroadcast, x, shape, Attrs{})
}

// Transpose makes axis i of the result axis axes[i] of x.
func (b *Builder) Transpose(x *Value, axes ...int) *Value {
	if slices.Equal(axes, AxisRange(0, x.Rank())) {
		return x
	}
	return b.with(Attrs{Axes: slices.Clone(axes)}, OpTranspose, x)
}

// SwapAxes exchanges two axes of x.
func (b *Builder) SwapAxes(x *Value, i, j int) *Value {
	axes, i, j := AxisRange(0, x.Rank()), x.axis(i), x.axis(j)
	axes[i], axes[j] = j, i
	return b.Transpose(x, axes...)
}

// Slice has the given shape, and x[start + i*step] at i. A step may be negative.
func (b *Builder) Slice(x *Value, start, step []int, shape Shape) *Value {
	return b.view(OpSlice, x, shape, Attrs{Start: start, Step: step})
}

// Pad is the adjoint of Slice: it has the given shape, x[i] at start + i*step, and zero elsewhere.
func (b *Builder) Pad(x *Value, start, step []int, shape Shape) *Value {
	return b.view(OpPad, x, shape, Attrs{Start: start, Step: step})
}

// Narrow keeps n positions of one axis, from first on.
func (b *Builder) Narrow(x *Value, axis, first, n int) *Value {
	axis = x.axis(axis)
	if first == 0 && n == x.Shape[axis] {
		return x
	}
	start := make([]int, x.Rank())
	start[axis] = first
	return b.Slice(x, start, slices.Repeat([]int{1}, x.Rank()), x.Shape.With(axis, n))
}

// Concat joins tensors along an axis.
func (b *Builder) Concat(axis int, parts ...*Value) *Value {
	if len(parts) > 0 {
		axis = parts[0].axis(axis)
	}
	return b.with(Attrs{Axis: axis}, OpConcat, parts...)
}

// Gather is table[i] for each index i. Its shape is that of indices followed by that of a row.
func (b *Builder) Gather(table, indices *Value) *Value { return b.Op(OpGather, table, indices) }

// Reduce applies [OpReduceSum] or [OpReduceMax] over some axes, which stay with extent 1.
func (b *Builder) Reduce(op Op, x *Value, axes ...int) *Value {
	if len(axes) == 0 {
		return x
	}
	axes = slices.Clone(axes)
	for i, axis := range axes {
		axes[i] = x.axis(axis)
	}
	slices.Sort(axes)
	return b.with(Attrs{Axes: axes}, op, x)
}

// Sum adds x up over some axes, which stay with extent 1.
func (b *Builder) Sum(x *Value, axes ...int) *Value { return b.Reduce(OpReduceSum, x, axes...) }

// Mean averages x over some axes, which stay with extent 1.
func (b *Builder) Mean(x *Value, axes ...int) *Value {
	n := 1
	for _, axis := range axes {
		n *= x.Dim(axis)
	}
	return b.Div(b.Sum(x, axes...), b.Like(x, float64(n)))
}

// Total is the sum of all of x, as a scalar.
func (b *Builder) Total(x *Value) *Value { return b.Reshape(b.Sum(x, AxisRange(0, x.Rank())...)) }

// MatMul multiplies as NumPy's matmul does: vectors count as matrices, and batch axes broadcast.
// The product of 8-bit or 16-bit floats is float32.
func (b *Builder) MatMul(x, y *Value) *Value {
	switch {
	case x.Rank() == 0 || y.Rank() == 0:
		Fail("matmul of %v and %v: a scalar is no matrix", x.Type, y.Type)
	case y.Rank() == 1:
		return b.Reshape(b.MatMul(x, b.Reshape(y, y.Size(), 1)), x.Shape[:x.Rank()-1]...)
	case y.Rank() == 2: // one tall product, which also sums y's gradient over the batch
		tall := b.Reshape(x, x.Shape[:x.Rank()-1].Size(), x.Dim(-1))
		return b.Reshape(b.Op(OpMatMul, tall, y), x.Shape.With(x.Rank()-1, y.Dim(1))...)
	case x.Rank() == 1:
		return b.Reshape(b.MatMul(b.Reshape(x, 1, x.Size()), y), append(slices.Clone(y.Shape[:y.Rank()-2]), y.Dim(-1))...)
	}
	batch, ok := BroadcastShapes(x.Shape[:x.Rank()-2], y.Shape[:y.Rank()-2])
	if !ok {
		Fail("matmul of %v and %v: batch axes do not broadcast", x.Type, y.Type)
	}
	stretch := func(v *Value) *Value { return b.Broadcast(v, slices.Concat(batch, v.Shape[v.Rank()-2:])) }
	return b.Op(OpMatMul, stretch(x), stretch(y))
}

// Triangular multiplies two batches of matrices, treating one triangle as zero.
func (b *Builder) Triangular(t Triangle, x, y *Value) *Value {
	return b.with(Attrs{Triangle: t}, OpMatMul, x, y)
}

// LimitedMatMul multiplies two batches of matrices as far as a limit, an i32 scalar, along one axis.
func (b *Builder) LimitedMatMul(axis MatMulAxis, x, y, limit *Value) *Value {
	return b.with(Attrs{Limited: axis}, OpMatMul, x, y, limit)
}

// Result picks one result of a call or a wait.
func (b *Builder) Result(of *Value, index int) *Value {
	return b.with(Attrs{Index: index}, OpResult, of)
}
