package onnx

import (
	"encoding/binary"
	"iter"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/dscc-dev/dscc/ir"
)

// field is one field of a protobuf message. Its bytes point into the file.
type field struct {
	number protowire.Number
	wire   protowire.Type
	value  []byte // without its tag or length
}

func malformed(why any) {
	ir.Fail("the file is cut short, damaged or not an ONNX model (%v); copy or export it again", why)
}

// consumed checks the length that one of protowire's readers returned.
func consumed(n int) int {
	if n < 0 {
		malformed(protowire.ParseError(n))
	}
	return n
}

// fields yields the fields of a message in the order they were written.
func fields(message []byte) iter.Seq[field] {
	return func(yield func(field) bool) {
		for rest := message; len(rest) > 0; {
			number, wire, n := protowire.ConsumeTag(rest)
			rest = rest[consumed(n):]
			n = consumed(protowire.ConsumeFieldValue(number, wire, rest))
			f := field{number, wire, rest[:n:n]}
			if wire == protowire.BytesType {
				f.value, _ = protowire.ConsumeBytes(f.value)
			}
			if rest = rest[n:]; !yield(f) {
				return
			}
		}
	}
}

func (f field) expect(wire protowire.Type) {
	if f.wire != wire {
		malformed("a field has the wrong encoding")
	}
}

func (f field) bytes() []byte {
	f.expect(protowire.BytesType)
	return f.value
}

func (f field) text() string { return string(f.bytes()) }

func (f field) integer() int64 {
	f.expect(protowire.VarintType)
	x, _ := protowire.ConsumeVarint(f.value)
	return int64(x)
}

// repeated yields the bits of each number in a repeated field, packed or not.
func (f field) repeated(wire protowire.Type) iter.Seq[uint64] {
	if f.wire != protowire.BytesType {
		f.expect(wire)
	}
	return func(yield func(uint64) bool) {
		for rest := f.value; len(rest) > 0; {
			n := consumed(protowire.ConsumeFieldValue(f.number, wire, rest))
			var bits uint64
			switch wire {
			case protowire.Fixed32Type:
				bits = uint64(binary.LittleEndian.Uint32(rest))
			case protowire.Fixed64Type:
				bits = binary.LittleEndian.Uint64(rest)
			default:
				bits, _ = protowire.ConsumeVarint(rest)
			}
			if rest = rest[n:]; !yield(bits) {
				return
			}
		}
	}
}
