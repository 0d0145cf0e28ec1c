package loop

// MaxAccess is the most bytes that a GPU's thread loads or stores at once. They must be aligned to their size.
const MaxAccess = 16

// Address is the location of an element: Buffer[Base + Offset].
type Address struct {
	Buffer *Buffer
	Base   *Value
	Offset int
	Unit   int // Base + Offset is always a multiple of it
}

// Alignment is the number of bytes, up to [MaxAccess], that an address is known to be a multiple of.
func (b *Builder) Alignment(a Address) int {
	size := a.Buffer.Kind.Bits() / 8
	if !b.IsGPU || a.Base.Lanes > 1 {
		return size
	}
	multiples := a.Unit*size | MaxAccess
	return multiples & -multiples
}

func (b *Builder) access(op Op, t Type, a Address, args ...*Value) Value {
	return Value{Op: op, Type: t, Args: append([]*Value{a.Base}, args...), Imm: int64(a.Offset), Buffer: a.Buffer, Align: b.Alignment(a)}
}

// Load reads lanes neighbouring elements or, if the base is a vector, one for each of its lanes.
func (b *Builder) Load(a Address, lanes int) *Value {
	t := Type{a.Buffer.Kind, lanes}
	switch {
	case !b.IsGPU || a.Base.Lanes > 1:
		return b.load(a, t)
	case b.inWords(a, t):
		return b.unpack(b.loadAligned(a, Type{I32, lanes * t.Kind.Bits() / 32}), t)
	}
	return b.loadAligned(a, t)
}

func (b *Builder) load(a Address, t Type) *Value {
	v := b.access(Load, t, a)
	if a.Buffer.Space == Argument {
		return b.intern(v)
	}
	return b.appendTo(b.at, v)
}

// loadAligned reads in pieces that are aligned to their size. Left to itself, LLVM reads a whole word for three
// bytes, past the end of their buffer, and version 19 reads 16 bytes at once however they are aligned.
func (b *Builder) loadAligned(a Address, t Type) *Value {
	multiples := t.Lanes | b.Alignment(a)*8/t.Kind.Bits()
	piece := Type{t.Kind, multiples & -multiples}
	pieces, step := make([]*Value, t.Lanes/piece.Lanes), piece.Lanes*t.Kind.Bits()/a.Buffer.Kind.Bits()
	for i := range pieces {
		pieces[i] = b.load(a, piece)
		a.Offset, a.Unit = a.Offset+step, step
	}
	return b.Join(pieces...)
}

// Store writes the lanes of v to neighbouring elements.
func (b *Builder) Store(a Address, v *Value) {
	if b.inWords(a, v.Type) {
		v = b.Pack(v)
	}
	b.appendTo(b.at, b.access(Store, Type{}, a, v))
}

// Prefetch asks for an element's cache line.
func (b *Builder) Prefetch(a Address) { b.appendTo(b.at, b.access(Prefetch, Type{}, a)) }

// Start is where a buffer begins, as a GPU's instructions take it: 32 bits in shared memory, and otherwise 64.
func (b *Builder) Start(buffer *Buffer) *Value {
	kind := I64
	if buffer.Space == Local {
		kind = I32
	}
	return b.intern(Value{Op: Start, Type: Type{kind, 1}, Buffer: buffer})
}

// PointTo is an address as a CPU's intrinsics take it.
func (b *Builder) PointTo(a Address) *Value { return b.intern(b.access(PointTo, Type{Pointer, 1}, a)) }

// inWords reports whether narrow lanes should travel as 32-bit words. LLVM would move at most four of them at once.
func (b *Builder) inWords(a Address, t Type) bool {
	return b.IsGPU && b.Alignment(a) >= 4 && t.Kind.Bits() < 32 && t.Lanes*t.Kind.Bits()%32 == 0
}

// placesInWord is how far up its word each lane lies.
func (b *Builder) placesInWord(t Type) *Value {
	return b.Imm(And, b.Imm(Mul, b.Ramp(I32, t.Lanes), int64(t.Kind.Bits())), 31)
}

func (b *Builder) unpack(words *Value, t Type) *Value {
	mask := make([]int, t.Lanes)
	for i := range mask {
		mask[i] = i * t.Kind.Bits() / 32
	}
	v := b.Convert(b.Op(ShiftRight, b.Shuffle(words, words, mask), b.placesInWord(t)), t.Kind)
	b.packed[v] = words
	return v
}

// Pack is a [Builder.Bitcast] of narrow integers to 32-bit words, spelt so that LLVM keeps it in a GPU's registers.
func (b *Builder) Pack(v *Value) (words *Value) {
	if words = b.packed[v]; words != nil {
		return words
	}
	perWord, placed := 32/v.Kind.Bits(), b.Op(ShiftLeft, b.ZeroExtend(v, I32), b.placesInWord(v.Type))
	for first := range perWord {
		mask := make([]int, v.Lanes/perWord)
		for i := range mask {
			mask[i] = i*perWord + first
		}
		if part := b.Shuffle(placed, placed, mask); words == nil {
			words = part
		} else {
			words = b.Op(Or, words, part)
		}
	}
	return words
}
