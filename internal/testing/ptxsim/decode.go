package ptxsim

import (
	"math"
	"slices"
	"strings"
)

// decoders is the instruction set. A decoder takes the modifiers and operands that it understands from a
// statement and says what the instruction does. Whatever it leaves is an error.
var decoders = map[string]func(*statement){
	"add": orHalves(byType(integerAdd, rounded(2, func(a, b, _ float32) float32 { return a + b })), 2, halfSum, "rn"),
	"sub": orHalves(byType(integerSub, rounded(2, func(a, b, _ float32) float32 { return a - b })), 2, halfDifference, "rn"),
	"mul": orHalves(byType(integerMul, rounded(2, func(a, b, _ float32) float32 { return a * b })), 2, halfProduct, "rn"),
	"mad": byType(integerMad, rounded(3, fma32)),
	"div": byType(integerDiv, rounded(2, func(a, b, _ float32) float32 { return a / b }, "approx", "full")),
	"rem": byType(integerRem, nil),
	"min": orHalves(byType(integerExtreme(less), floatExtreme(func(a, b float32) float32 { return min(a, b) })), 2, halfExtreme(math.Min)),
	"max": orHalves(byType(integerExtreme(greater), floatExtreme(func(a, b float32) float32 { return max(a, b) })), 2, halfExtreme(math.Max)),
	"abs": orHalves(byType(integerAbs, floatAbs), 1, unary(math.Abs)),
	"neg": orHalves(byType(integerNeg, floatNeg), 1, unary(func(a float64) float64 { return -a })),

	"fma":      orHalves(byType(nil, rounded(3, fma32)), 3, halfFMA, "rn"),
	"rcp":      byType(nil, rounded(1, func(a, _, _ float32) float32 { return 1 / a }, "approx")),
	"sqrt":     byType(nil, rounded(1, sqrt32, "approx")),
	"copysign": byType(nil, copySign),
	"ex2":      orHalves(byType(nil, approximate(math.Exp2)), 1, unary(math.Exp2), "approx"),
	"lg2":      byType(nil, approximate(math.Log2)),
	"rsqrt":    byType(nil, approximate(rsqrt)),
	"tanh":     orHalves(byType(nil, approximate(math.Tanh)), 1, unary(math.Tanh), "approx"),

	"and":   logic(2, func(a, b, _, _ uint64) uint64 { return a & b }),
	"or":    logic(2, func(a, b, _, _ uint64) uint64 { return a | b }),
	"xor":   logic(2, func(a, b, _, _ uint64) uint64 { return a ^ b }),
	"not":   logic(1, func(a, _, _, _ uint64) uint64 { return ^a }),
	"shl":   byType(shiftLeft, nil),
	"shr":   byType(shiftRight, nil),
	"shf":   byType(funnelShift, nil),
	"bfe":   byType(extractField, nil),
	"bfi":   byType(insertField, nil),
	"prmt":  byType(permuteBytes, nil),
	"szext": byType(extendField, nil),
	"popc":  byType(countOnes, nil),
	"clz":   byType(countLeadingZeros, nil),
	"brev":  byType(reverseBits, nil),

	"setp": byType(integerCompare, floatCompare),
	"selp": choose,
	"cvt":  convert,
	"mov":  move,

	"ld":   load,
	"st":   store,
	"cvta": convertAddress,
	"cp":   asyncCopy,

	"ldmatrix": loadMatrices,
	"mma":      matrixMultiply,
	"stmatrix": storeMatrices,
	"wgmma":    groupInstruction,

	"fence":      fence,
	"mbarrier":   memoryBarrier,
	"prefetch":   prefetch,
	"setmaxnreg": setMaxRegisters,

	"bra":     branch,
	"ret":     stop(exit),
	"exit":    stop(exit),
	"trap":    stop(func(*thread) { failf("the kernel trapped") }),
	"bar":     barrier,
	"barrier": barrier,
	"elect":   elect,
	"shfl":    shuffle,
}

// dtype is one of PTX's scalar types.
type dtype struct {
	kind byte // b, u, s, f, or p for a predicate
	bits uint
}

var (
	u32  = dtype{'u', 32}
	u64  = dtype{'u', 64}
	f32  = dtype{'f', 32}
	bf16 = dtype{'f', 16}
	pred = dtype{'p', 1}

	dtypes = map[string]dtype{
		"b8": {'b', 8}, "b16": {'b', 16}, "b32": {'b', 32}, "b64": {'b', 64},
		"u8": {'u', 8}, "u16": {'u', 16}, "u32": u32, "u64": u64,
		"s8": {'s', 8}, "s16": {'s', 16}, "s32": {'s', 32}, "s64": {'s', 64},
		"f32": f32, "f64": {'f', 64}, "bf16": bf16, "pred": pred,
	}
)

func (t dtype) signed() bool    { return t.kind == 's' }
func (t dtype) isInteger() bool { return t.kind == 'b' || t.kind == 'u' || t.kind == 's' }
func (t dtype) bytes() int      { return int(t.bits+7) / 8 }

// extend widens a value of type t to 64 bits.
func (t dtype) extend(x uint64) uint64 {
	unused := (64 - t.bits) & 63
	if t.signed() {
		return uint64(int64(x<<unused) >> unused)
	}
	return x << unused >> unused
}

// statement is an instruction being decoded.
type statement struct {
	instruction
	parser    *parser
	modifiers []string  // not yet taken
	operands  []operand // likewise
}

// typedDecoder is a decoder that is handed the instruction's type.
type typedDecoder func(*statement, dtype)

// byType picks a decoder by the instruction's type. Either may be nil.
func byType(integer, float typedDecoder) func(*statement) {
	return func(s *statement) {
		switch t := s.dtype(); {
		case t.isInteger() && integer != nil:
			integer(s, t)
		case t == f32 && float != nil:
			float(s, t)
		default:
			failf("the type is not supported")
		}
	}
}

// option takes the first modifier that is one of names, and returns "" if there is none.
func (s *statement) option(names ...string) string {
	for i, m := range s.modifiers {
		if slices.Contains(names, m) {
			s.modifiers = slices.Delete(s.modifiers, i, i+1)
			return m
		}
	}
	return ""
}

func (s *statement) flag(name string) bool { return s.option(name) != "" }

// require is option for a modifier that must be there.
func (s *statement) require(names ...string) string {
	m := s.option(names...)
	if m == "" {
		failf("it needs one of .%s", strings.Join(names, " ."))
	}
	return m
}

// dtype takes the first modifier that is a type.
func (s *statement) dtype() dtype {
	i := slices.IndexFunc(s.modifiers, func(m string) bool { return dtypes[m] != dtype{} })
	if i < 0 {
		failf("it has no type that is supported")
	}
	return dtypes[s.option(s.modifiers[i])]
}

// operand takes the next operand.
func (s *statement) operand() operand {
	if len(s.operands) == 0 {
		failf("it has too few operands")
	}
	o := s.operands[0]
	s.operands = s.operands[1:]
	return o
}

func (s *statement) finish() {
	if len(s.modifiers) > 0 {
		failf("the modifier .%s is not supported", s.modifiers[0])
	}
	if len(s.operands) > 0 {
		failf("it has too many operands")
	}
}

func (o operand) mustBeScalar() {
	if o.isMemory || o.elements != nil || o.second != nil {
		failf("an operand is not a plain register or number")
	}
}

func (s *statement) destination(o operand) slot {
	o.mustBeScalar()
	if o.name == "_" {
		return slotSink
	}
	return s.plainRegister(o)
}

var specialRegisters = map[string]slot{
	"%tid.x": slotTid, "%ntid.x": slotNtid, "%ctaid.x": slotCtaid, "%nctaid.x": slotNctaid, "%laneid": slotLaneid,
}

// source returns the slot of an operand that is read as a t.
func (s *statement) source(o operand, t dtype) slot {
	o.mustBeScalar()
	if o.name == "" {
		if t.kind == 'f' && !o.isFloat {
			failf("an integer stands for a float")
		}
		return s.parser.constant(o.value)
	}
	if special, ok := specialRegisters[o.name]; ok {
		return special
	}
	if address, ok := s.parser.addressOf(o.name); ok {
		return s.parser.constant(address + o.value)
	}
	return s.plainRegister(o)
}

func (s *statement) plainRegister(o operand) slot {
	if o.value != 0 {
		failf("a register has an offset, or a number stands for one")
	}
	s.registers = append(s.registers, s.parser.register(o.name).slot)
	return s.registers[len(s.registers)-1]
}

// immediate takes an operand that must be a number.
func (s *statement) immediate() int {
	o := s.operand()
	if o.mustBeScalar(); o.name != "" {
		failf("%s is not a number", o.name)
	}
	return int(o.value)
}

// vector takes an operand of n elements.
func (s *statement) vector(n int) []operand {
	o := s.operand()
	if max(len(o.elements), 1) != n {
		failf("it needs %d values", n)
	}
	if n == 1 {
		return []operand{o}
	}
	return o.elements
}

func (s *statement) destinations(n int) (slots []slot) {
	for _, o := range s.vector(n) {
		slots = append(slots, s.destination(o))
	}
	return slots
}

func (s *statement) sources(n int, t dtype) (slots []slot) {
	for _, o := range s.vector(n) {
		slots = append(slots, s.source(o, t))
	}
	return slots
}

// computes makes the instruction set its first operand to f of the others, which have the given types.
func (s *statement) computes(f func(a, b, c, d uint64) uint64, types ...dtype) {
	s.compute, s.dst = f, s.destination(s.operand())
	for i, t := range types {
		s.src[i] = s.source(s.operand(), t)
	}
}

func choose(s *statement) {
	t := s.dtype()
	s.computes(func(a, b, p, _ uint64) uint64 {
		if p&1 != 0 {
			return a
		}
		return b
	}, t, t, pred)
}

func identity(a, _, _, _ uint64) uint64 { return a }

// move copies a value, or packs or unpacks a vector whose first element is the low bits.
func move(s *statement) {
	t := s.dtype()
	switch {
	case len(s.operands) == 2 && s.operands[0].elements != nil:
		var parts []slot
		for _, o := range s.operand().elements {
			parts = append(parts, s.destination(o))
		}
		whole, bits := s.source(s.operand(), t), t.bits/uint(len(parts))
		s.act = func(t *thread) {
			x := t.registers[whole]
			for _, part := range parts {
				t.registers[part], x = x, x>>bits
			}
		}
	case len(s.operands) == 2 && s.operands[1].elements != nil:
		parts := s.operands[1].elements
		if len(parts) != 2 && len(parts) != 4 {
			failf("it packs %d values", len(parts))
		}
		part := dtype{'b', t.bits / uint(len(parts))}
		s.operands = append(s.operands[:1], parts...)
		s.computes(func(a, b, c, d uint64) uint64 {
			return part.extend(a) | part.extend(b)<<part.bits | part.extend(c)<<(2*part.bits) | d<<(3*part.bits)
		}, slices.Repeat([]dtype{part}, len(parts))...)
	default:
		s.computes(identity, t)
	}
}
