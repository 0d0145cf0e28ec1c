package loop

import (
	"fmt"
	"math"
	"slices"
)

// Builder builds one kernel. It builds each pure op once, and in the outermost block that has its
// operands, so callers can write the plainest code and llc needs no optimizer before it.
// Where scalars and vectors meet, scalars are splatted.
type Builder struct {
	Kernel   *Kernel
	LacksFMA bool // the target has no fused multiply-add
	IsGPU    bool // aligned accesses and 32-bit indices are much faster than others

	at     *Block
	pure   map[string]*Value
	packed map[*Value]*Value // the words that narrow lanes were loaded as
	nextID int
	slots  int
}

// NewBuilder starts a kernel.
func NewBuilder(name string) *Builder {
	body := &Block{}
	return &Builder{Kernel: &Kernel{Name: name, Body: body}, at: body, pure: map[string]*Value{}, packed: map[*Value]*Value{}}
}

// Buffer declares the next of the kernel's buffers, or a local one.
func (b *Builder) Buffer(space Space, kind Kind, length int) *Buffer {
	buffer := &Buffer{Space: space, Kind: kind, Slot: b.slots, Length: length}
	if space == Local {
		const cacheLine = 64
		buffer.Slot = b.Kernel.LocalBytes
		b.Kernel.LocalBytes += (length*kind.Bits()/8 + cacheLine - 1) / cacheLine * cacheLine
	} else {
		b.slots++
	}
	b.Kernel.Buffers = append(b.Kernel.Buffers, buffer)
	return buffer
}

// Param declares the next of the kernel's integer parameters.
func (b *Builder) Param() *Value { return b.param(b.Kernel.Body, Type{I64, 1}, false) }

// Unknown is an integer that stands for any, to try index arithmetic on. Nothing live may depend on it.
func (b *Builder) Unknown() *Value { return b.appendTo(b.at, Value{Op: Param, Type: Type{I64, 1}}) }

func (b *Builder) param(block *Block, t Type, divergent bool) *Value {
	b.nextID++
	block.Params = append(block.Params, &Value{ID: b.nextID, Op: Param, Type: t, divergent: divergent, block: block})
	return block.Params[len(block.Params)-1]
}

func (b *Builder) appendTo(block *Block, v Value) *Value {
	b.nextID++
	v.ID, v.block = b.nextID, block
	v.divergent = v.divergent || slices.ContainsFunc(v.Args, func(arg *Value) bool { return arg.divergent })
	block.Values = append(block.Values, &v)
	return &v
}

// outermost is the first block in which all of values exist. If reads is set, it is not outside an If.
func (b *Builder) outermost(reads bool, values []*Value) *Block {
	depth := 0
	for _, v := range values {
		depth = max(depth, v.block.depth)
	}
	block := b.at
	for block.depth > depth && !block.rare && (!reads || !block.guarded) {
		block = block.parent
	}
	return block
}

func (b *Builder) intern(v Value) *Value {
	key := fmt.Sprint(v.Op, v.Type, v.Imm, v.Mask, v.Name, v.divergent)
	if v.Buffer != nil {
		key += fmt.Sprint("@", v.Buffer.Space, v.Buffer.Slot)
	}
	for _, arg := range v.Args {
		key += fmt.Sprint(" ", arg.ID)
	}
	if known := b.pure[key]; known == nil || !known.InScope() {
		b.pure[key] = b.appendTo(b.outermost(v.Op == Load, v.Args), v)
	}
	return b.pure[key]
}

// Hoist builds code, which may load and loop, as far out as the values it depends on allow.
func (b *Builder) Hoist(dependsOn []*Value, build func()) {
	inner := b.at
	b.at = b.outermost(true, dependsOn)
	// What the inner blocks define is not yet there when the hoisted code runs.
	setClosed := func(closed bool) {
		for block := inner; block != b.at; block = block.parent {
			block.closed = closed
		}
	}
	setClosed(true)
	build()
	setClosed(false)
	b.at = inner
}

// Int is an integer constant.
func (b *Builder) Int(kind Kind, n int64) *Value {
	return b.intern(Value{Op: Const, Type: Type{kind, 1}, Imm: n})
}

// Index is a 64-bit constant.
func (b *Builder) Index(n int) *Value { return b.Int(I64, int64(n)) }

// Float is a float32 constant.
func (b *Builder) Float(x float64) *Value { return b.Int(F32, int64(math.Float32bits(float32(x)))) }

// Ramp is the vector of lane numbers.
func (b *Builder) Ramp(kind Kind, lanes int) *Value {
	return b.intern(Value{Op: Ramp, Type: Type{kind, lanes}})
}

// Splat repeats a scalar. It returns a vector as it is.
func (b *Builder) Splat(v *Value, lanes int) *Value {
	switch {
	case v.Lanes > 1 || lanes == 1:
		return v
	case v.Op == Const:
		return b.intern(Value{Op: Const, Type: Type{v.Kind, lanes}, Imm: v.Imm})
	}
	return b.Shuffle(v, v, make([]int, lanes))
}

// widen splats the scalars among values if any is a vector.
func (b *Builder) widen(values ...*Value) ([]*Value, int) {
	lanes := 1
	for _, v := range values {
		lanes = max(lanes, v.Lanes)
	}
	wide := make([]*Value, len(values))
	for i, v := range values {
		wide[i] = b.Splat(v, lanes)
	}
	return wide, lanes
}

// Op applies a binary op, from [Add] to [Le].
func (b *Builder) Op(op Op, x, y *Value) *Value {
	if y.Op == Const && y.Kind != F32 && y.Lanes == 1 && (y.Imm == 0 && op == Add || y.Imm == 1 && op == Mul) {
		return x
	}
	args, lanes := b.widen(x, y)
	kind := x.Kind
	if op >= Eq {
		kind = I1
	}
	return b.intern(Value{Op: op, Type: Type{kind, lanes}, Args: args})
}

// Imm applies a binary op to x and an integer constant of x's kind.
func (b *Builder) Imm(op Op, x *Value, n int64) *Value { return b.Op(op, x, b.Int(x.Kind, n)) }

// Select is x where cond holds and y elsewhere.
func (b *Builder) Select(cond, x, y *Value) *Value {
	args, lanes := b.widen(cond, x, y)
	args[0] = cond // one condition may choose between whole vectors
	return b.intern(Value{Op: Select, Type: Type{x.Kind, lanes}, Args: args})
}

// Min is the lesser of x and y, or x if either is NaN.
func (b *Builder) Min(x, y *Value) *Value { return b.Select(b.Op(Lt, y, x), y, x) }

// Max is the greater of x and y, or x if either is NaN.
func (b *Builder) Max(x, y *Value) *Value { return b.Select(b.Op(Lt, x, y), y, x) }

// Convert gives each lane another kind and keeps its value.
func (b *Builder) Convert(v *Value, kind Kind) *Value {
	if v.Op == Const && v.Kind == I64 && kind == I32 && v.Lanes == 1 {
		return b.Int(kind, int64(int32(v.Imm)))
	}
	if v.Op == Convert && v.Kind == I64 && kind == I32 && v.Args[0].Kind == I32 {
		return v.Args[0]
	}
	return b.retype(Convert, v, Type{kind, v.Lanes})
}

// ZeroExtend widens each lane with zeros.
func (b *Builder) ZeroExtend(v *Value, kind Kind) *Value {
	return b.retype(ZeroExtend, v, Type{kind, v.Lanes})
}

// Bitcast reads the bits of v as lanes of another kind.
func (b *Builder) Bitcast(v *Value, kind Kind) *Value {
	if v.Op == Bitcast {
		v = v.Args[0]
	}
	return b.retype(Bitcast, v, Type{kind, v.Lanes * v.Kind.Bits() / kind.Bits()})
}

func (b *Builder) retype(op Op, v *Value, t Type) *Value {
	if v.Type == t {
		return v
	}
	return b.intern(Value{Op: op, Type: t, Args: []*Value{v}})
}

// Shuffle picks lanes from x followed by y, which have one type.
func (b *Builder) Shuffle(x, y *Value, mask []int) *Value {
	return b.intern(Value{Op: Shuffle, Type: Type{x.Kind, len(mask)}, Args: []*Value{x, y}, Mask: mask})
}

// Permute picks lanes from table by indices that are known only as it runs. They must be in range.
func (b *Builder) Permute(table, indices *Value) *Value {
	return b.intern(Value{Op: Permute, Type: Type{table.Kind, indices.Lanes}, Args: []*Value{table, indices}})
}

// Window is n lanes, from first on, of x followed by y.
func (b *Builder) Window(x, y *Value, first, n int) *Value {
	if first == 0 && n == x.Lanes {
		return x
	}
	mask := make([]int, n)
	for i := range mask {
		mask[i] = min(first+i, 2*x.Lanes-1)
	}
	return b.Shuffle(x, y, mask)
}

// Lane is one lane of v.
func (b *Builder) Lane(v *Value, i int) *Value { return b.Window(v, v, i, 1) }

// Join lays values of one type end to end.
func (b *Builder) Join(values ...*Value) *Value {
	if len(values) == 1 {
		return values[0]
	}
	half := (len(values) + 1) / 2
	front, back := b.Join(values[:half]...), b.Join(values[half:]...)
	return b.Window(front, b.Window(back, back, 0, front.Lanes), 0, front.Lanes+back.Lanes)
}

// Extend appends lanes that hold the scalar fill to v, until it has n.
func (b *Builder) Extend(v, fill *Value, n int) *Value {
	return b.Window(v, b.Splat(fill, v.Lanes), 0, n)
}

// Call applies a pure intrinsic whose result has the type of its first operand.
func (b *Builder) Call(name string, args ...*Value) *Value {
	args, _ = b.widen(args...)
	return b.CallFor(args[0].Type, name, args...)
}

// CallFor applies a pure intrinsic whose result has some other type.
func (b *Builder) CallFor(result Type, name string, args ...*Value) *Value {
	return b.intern(Value{Op: Call, Type: result, Args: args, Name: name})
}

// Do calls an intrinsic for its effect on memory or on special registers. It stays where it is built.
func (b *Builder) Do(name string, args ...*Value) {
	b.appendTo(b.at, Value{Op: Call, Type: Type{None, 1}, Args: args, Name: name})
}

// Instruction applies one pure instruction, as inline assembly, to each lane of v.
func (b *Builder) Instruction(text, constraints string, result Kind, v *Value) *Value {
	lanes := make([]*Value, v.Lanes)
	for i := range lanes {
		lanes[i] = b.intern(Value{Op: Call, Type: Type{result, 1}, Args: []*Value{b.Lane(v, i)}, Name: text, Constraints: constraints})
	}
	return b.Join(lanes...)
}

// MulAdd is x·y + z, rounded once if the target can.
func (b *Builder) MulAdd(x, y, z *Value) *Value {
	if b.LacksFMA {
		return b.Op(Add, b.Op(Mul, x, y), z)
	}
	return b.Call("llvm.fma.", x, y, z)
}

// Register reads a special register, which may differ among the threads of a warp.
func (b *Builder) Register(name string, divergent bool) *Value {
	return b.Convert(b.intern(Value{Op: Call, Type: Type{I32, 1}, Name: name, divergent: divergent}), I64)
}

// Together calls an intrinsic that several threads must reach at once. It stays where it is built.
func (b *Builder) Together(name string, result Kind, args ...*Value) *Value {
	return b.appendTo(b.at, Value{Op: Call, Type: Type{result, 1}, Args: args, Name: name, Collective: true})
}

// Asm is inline assembly that threads run together, with n results of one kind. It stays where it is built.
func (b *Builder) Asm(text, constraints string, kind Kind, n int, args ...*Value) []*Value {
	asm := b.appendTo(b.at, Value{Op: Asm, Type: Type{kind, n}, Args: args, Name: text, Constraints: constraints, Collective: true})
	results := make([]*Value, n)
	for i := range results {
		results[i] = b.appendTo(b.at, Value{Op: Result, Type: Type{kind, 1}, Args: []*Value{asm}, Imm: int64(i), divergent: true})
	}
	return results
}

func (b *Builder) inside(guarded bool, build func(*Block)) *Block {
	block := &Block{parent: b.at, depth: b.at.depth + 1, guarded: guarded}
	b.at = block
	build(block)
	b.at, block.closed = block.parent, true
	return block
}

// Fold loops from begin while below end, and returns the values that the body carried last.
func (b *Builder) Fold(begin, end *Value, step int, first []*Value, body func(i *Value, carried []*Value) []*Value) []*Value {
	block := b.inside(false, func(block *Block) {
		i := b.param(block, begin.Type, begin.divergent)
		for _, v := range first {
			b.param(block, v.Type, true)
		}
		block.Yields = body(i, block.Params[1:])
		for n, v := range block.Yields {
			block.Yields[n] = b.Splat(v, first[n].Lanes)
		}
	})
	loop := b.appendTo(b.at, Value{Op: For, Args: append([]*Value{begin, end}, first...), Imm: int64(step), Body: block})
	last := make([]*Value, len(first))
	for n, v := range first {
		last[n] = b.appendTo(b.at, Value{Op: Result, Type: v.Type, Args: []*Value{loop}, Imm: int64(n), divergent: block.Yields[n].divergent})
	}
	return last
}

// For loops from begin while below end.
func (b *Builder) For(begin, end *Value, step int, body func(i *Value)) {
	b.Fold(begin, end, step, nil, func(i *Value, _ []*Value) []*Value { body(i); return nil })
}

// Update gives what change makes of some values if cond holds, and otherwise the values. No op of change is hoisted out of the branch.
func (b *Builder) Update(cond *Value, values []*Value, change func() []*Value) []*Value {
	body := b.inside(true, func(block *Block) { block.rare = true; block.Yields = change() })
	branch := b.appendTo(b.at, Value{Op: If, Args: append([]*Value{cond}, values...), Body: body})
	updated := make([]*Value, len(values))
	for n, v := range values {
		updated[n] = b.appendTo(b.at, Value{Op: Result, Type: v.Type, Args: []*Value{branch}, Imm: int64(n), divergent: body.Yields[n].divergent})
	}
	return updated
}

// If builds a branch. otherwise may be nil.
func (b *Builder) If(cond *Value, then, otherwise func()) {
	v := Value{Op: If, Args: []*Value{cond}, Body: b.inside(true, func(*Block) { then() })}
	if otherwise != nil {
		v.Else = b.inside(true, func(*Block) { otherwise() })
	}
	b.appendTo(b.at, v)
}
