// Package loop is the IR between a fused kernel and LLVM: structured loops over scalars and short
// vectors, in SSA form. Both targets build it and one emitter prints it.
//
// What only one target has, such as a dot-product instruction, a warp shuffle or a tensor-core
// multiply, is a [Call] or an [Asm], so the IR needs no op for it.
package loop

// Kind is the type of one lane.
type Kind uint8

// The kinds. Narrow floats are I8 or I16 in memory and F32 in registers.
const (
	None Kind = iota
	I1
	I8
	I16
	I32
	I64
	F32
	F16     // only on the way between I16 and F32
	Pointer // only as an operand of a call
)

// Bits is the width of one lane.
func (k Kind) Bits() int { return [...]int{0, 1, 8, 16, 32, 64, 32, 16, 64}[k] }

// Type is a scalar if it has one lane, and otherwise a vector.
type Type struct {
	Kind  Kind
	Lanes int
}

// Op is an operation. Arithmetic is on floats or signed integers, by the operands' kind.
type Op uint8

// The ops.
const (
	Const Op = iota // Imm in every lane; for a float, its bits
	Ramp            // 0, 1, 2, …
	Param           // of a kernel or a loop body

	Add
	Sub
	Mul
	Div
	DivUnsigned
	Rem
	And
	Or
	Xor
	ShiftLeft
	ShiftRight // fills with zeros
	Eq
	Ne // true for NaN
	Lt
	Le
	Select
	Convert // keeps the value; a float is rounded to a narrower one, or cut toward zero to an integer that it must fit
	ZeroExtend
	Bitcast
	Shuffle // lane i is lane Mask[i] of the two operands laid end to end
	Permute // lane i is the lane of Args[0] that lane i of Args[1] names
	Call    // an LLVM intrinsic; a Name that ends in a dot is completed by the result type

	Load     // Buffer[Args[0] + Imm] and the elements after it; with a vector of indices, one from each
	Store    // Args[1] to Buffer[Args[0] + Imm] and the elements after it
	Prefetch // the cache line of Buffer[Args[0] + Imm], which need not exist
	Start    // the address of Buffer, as an integer
	PointTo  // the address of Buffer[Args[0] + Imm]

	For    // from Args[0] while below Args[1] by Imm, carrying Args[2:]
	If     // Body if Args[0], otherwise Else; it gives what Body yields, or else Args[1:]
	Asm    // the inline assembly Name, which has Lanes results
	Result // what the For in Args[0] carried last, or what the If or the Asm gave; number Imm
)

// Value is an op and what it defines.
type Value struct {
	ID int // rises in the order of creation
	Op Op
	Type
	Args       []*Value
	Imm        int64
	Align      int // of an access, in bytes
	Mask       []int
	Name       string
	Buffer     *Buffer
	Body, Else *Block

	// Constraints, if there are any, make a call's Name a line of inline assembly.
	Constraints string

	// Collective marks a call that the threads of a warp or block make together.
	Collective bool

	divergent bool // differs among the threads of a warp
	block     *Block
}

// HasEffect reports whether v must run even if nothing uses it. That of a loop or a branch is its body's.
func (v *Value) HasEffect() bool {
	return v.Op == Store || v.Op == Prefetch || v.Op == Call && v.Kind == None || v.Collective
}

// Varies reports whether v differs among those who share a loop: a vector's lanes or a warp's threads.
func (v *Value) Varies() bool { return v.Lanes > 1 || v.divergent }

// InScope reports whether the ops built next may use v.
func (v *Value) InScope() bool { return !v.block.closed }

// Block is a list of ops. A loop's body takes the counter and the carried values, and yields the next ones.
type Block struct {
	Params []*Value
	Values []*Value
	Yields []*Value

	parent  *Block
	depth   int
	guarded bool // a branch of an If: a load is in bounds only inside it
	rare    bool // a branch that is seldom taken, and so keeps its ops
	closed  bool
}

// Space is where a buffer lies.
type Space uint8

// The spaces.
const (
	Argument Space = iota // in the arena; nothing changes an element that is still to be read
	Output                // in the arena
	Local                 // a CPU thread's scratch, or a GPU block's shared memory
)

// Buffer is an array of lanes.
type Buffer struct {
	Space  Space
	Kind   Kind
	Slot   int // in the arena: its position among the kernel's buffers; if local: its byte offset
	Length int
}

// Kernel is one function.
type Kernel struct {
	Name       string
	Buffers    []*Buffer
	LocalBytes int
	Body       *Block

	// The rest are a GPU's.
	TensorMaps int  // how many it takes after its buffers
	Threads    int  // in a block
	Alone      bool // a block has all of a processor's registers
}
