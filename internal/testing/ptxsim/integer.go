package ptxsim

import (
	"maps"
	"math/bits"
	"slices"
)

// relation is a set of the ways in which two values can compare.
type relation uint64

const (
	less relation = 1 << iota
	equal
	greater
	unordered
)

// holds is 1 if r includes the outcome, and otherwise 0.
func (r relation) holds(outcome relation) uint64 { return uint64(min(r&outcome, 1)) }

var relations = map[string]relation{
	"eq": equal, "ne": less | greater, "lt": less, "le": less | equal, "gt": greater, "ge": greater | equal,
}

var relationNames = slices.Sorted(maps.Keys(relations))

func (t dtype) compare(a, b uint64) relation {
	a, b = t.extend(a), t.extend(b)
	switch {
	case a == b:
		return equal
	case t.signed() && int64(a) < int64(b), !t.signed() && a < b:
		return less
	}
	return greater
}

func integerCompare(s *statement, t dtype) {
	unsigned := map[string]string{"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
	var name string
	if !t.signed() {
		name = unsigned[s.option("lo", "ls", "hi", "hs")]
	}
	if name == "" {
		name = s.require(relationNames...)
	}
	r := relations[name]
	s.computes(func(a, b, _, _ uint64) uint64 { return r.holds(t.compare(a, b)) }, t, t)
}

func integerExtreme(wanted relation) typedDecoder {
	return func(s *statement, t dtype) {
		s.computes(func(a, b, _, _ uint64) uint64 {
			if t.compare(a, b) == wanted {
				return a
			}
			return b
		}, t, t)
	}
}

func integerAdd(s *statement, t dtype) {
	s.computes(func(a, b, _, _ uint64) uint64 { return a + b }, t, t)
}

func integerSub(s *statement, t dtype) {
	s.computes(func(a, b, _, _ uint64) uint64 { return a - b }, t, t)
}

func integerNeg(s *statement, t dtype) {
	s.computes(func(a, _, _, _ uint64) uint64 { return -a }, t)
}

func integerAbs(s *statement, t dtype) {
	s.computes(func(a, _, _, _ uint64) uint64 {
		if t.compare(a, 0) == less {
			return -a
		}
		return a
	}, t)
}

// An absent source reads as zero, so a multiplication is a multiply-add without its third.
func integerMul(s *statement, t dtype) { s.computes(multiplyAdd(s, t), t, t) }
func integerMad(s *statement, t dtype) { s.computes(multiplyAdd(s, t), t, t, t) }

func multiplyAdd(s *statement, t dtype) func(a, b, c, _ uint64) uint64 {
	switch part := s.require("lo", "hi", "wide"); {
	case part == "lo":
		return func(a, b, c, _ uint64) uint64 { return a*b + c }
	case part == "wide":
		return func(a, b, c, _ uint64) uint64 { return t.extend(a)*t.extend(b) + c }
	case t.bits < 64:
		return func(a, b, c, _ uint64) uint64 { return t.extend(a)*t.extend(b)>>t.bits + c }
	}
	return func(a, b, c, _ uint64) uint64 {
		high, _ := bits.Mul64(a, b)
		if t.signed() { // a negative factor was read as 2^64 too large
			high -= a>>63*b + b>>63*a
		}
		return high + c
	}
}

func (t dtype) divide(a, b uint64) (quotient, remainder uint64) {
	a, b = t.extend(a), t.extend(b)
	if b == 0 {
		failf("division by zero")
	}
	if t.signed() {
		return uint64(int64(a) / int64(b)), uint64(int64(a) % int64(b))
	}
	return a / b, a % b
}

func integerDiv(s *statement, t dtype) {
	s.computes(func(a, b, _, _ uint64) uint64 { q, _ := t.divide(a, b); return q }, t, t)
}

func integerRem(s *statement, t dtype) {
	s.computes(func(a, b, _, _ uint64) uint64 { _, r := t.divide(a, b); return r }, t, t)
}

func logic(sources int, f func(a, b, _, _ uint64) uint64) func(*statement) {
	return func(s *statement) { s.computes(f, slices.Repeat([]dtype{s.dtype()}, sources)...) }
}

// PTX clamps the amount of a shift to the width of the type, which comes to the same as Go's rule.
func shiftLeft(s *statement, t dtype) {
	s.computes(func(a, n, _, _ uint64) uint64 { return a << uint32(n) }, t, u32)
}

func shiftRight(s *statement, t dtype) {
	s.computes(func(a, n, _, _ uint64) uint64 { return t.shiftRight(a, uint32(n)) }, t, u32)
}

func (t dtype) shiftRight(a uint64, n uint32) uint64 {
	if t.signed() {
		return uint64(int64(t.extend(a)) >> n)
	}
	return t.extend(a) >> n
}

// bitCount reads an operand that counts up to 32 bits, in the way that the instruction's mode says.
func bitCount(s *statement) func(uint64) uint32 {
	if s.require("wrap", "clamp") == "wrap" {
		return func(n uint64) uint32 { return uint32(n) & 31 }
	}
	return func(n uint64) uint32 { return min(uint32(n), 32) }
}

func funnelShift(s *statement, t dtype) {
	left, count := s.require("l", "r") == "l", bitCount(s)
	s.computes(func(low, high, n, _ uint64) uint64 {
		both := high<<32 | u32.extend(low)
		if left {
			return both << count(n) >> 32
		}
		return both >> count(n)
	}, t, t, u32)
}

// field is the low bits of a, extended as t is.
func (t dtype) field(a uint64, length uint) uint64 {
	if length == 0 {
		return 0
	}
	return dtype{t.kind, min(length, 64)}.extend(a)
}

func extractField(s *statement, t dtype) {
	s.computes(func(a, start, length, _ uint64) uint64 {
		return t.field(t.shiftRight(a, uint32(start&0xFF)), uint(length&0xFF))
	}, t, u32, u32)
}

func extendField(s *statement, t dtype) {
	count := bitCount(s)
	s.computes(func(a, n, _, _ uint64) uint64 { return t.field(a, uint(count(n))) }, t, u32)
}

func insertField(s *statement, t dtype) {
	s.computes(func(field, into, start, length uint64) uint64 {
		mask := (uint64(1)<<(length&0xFF) - 1) << (start & 0xFF)
		return into&^mask | field<<(start&0xFF)&mask
	}, t, t, u32, u32)
}

// permuteBytes picks four of eight bytes, by a nibble each. A nibble's top bit asks for the byte's sign instead.
func permuteBytes(s *statement, t dtype) {
	s.computes(func(low, high, selectors, _ uint64) (result uint64) {
		both := high<<32 | u32.extend(low)
		for i := range 4 {
			nibble := selectors >> (4 * i)
			picked := int8(both >> (nibble & 7 * 8))
			if nibble&8 != 0 {
				picked >>= 7
			}
			result |= uint64(uint8(picked)) << (8 * i)
		}
		return result
	}, t, t, t)
}

func countOnes(s *statement, t dtype) {
	s.computes(func(a, _, _, _ uint64) uint64 { return uint64(bits.OnesCount64(t.extend(a))) }, t)
}

func countLeadingZeros(s *statement, t dtype) {
	s.computes(func(a, _, _, _ uint64) uint64 { return uint64(int(t.bits) - bits.Len64(t.extend(a))) }, t)
}

func reverseBits(s *statement, t dtype) {
	s.computes(func(a, _, _, _ uint64) uint64 { return bits.Reverse64(a) >> (64 - t.bits) }, t)
}
