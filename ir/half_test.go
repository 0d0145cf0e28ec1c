package ir_test

import (
	"encoding/binary"
	"math"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

// half is a 16-bit format, described as IEEE 754 would.
type half struct {
	dtype        ir.DType
	mantissaBits int
	bias         int
	infinity     uint16
}

var halves = []half{{ir.BF16, 7, 127, 0x7f80}, {ir.F16, 10, 15, 0x7c00}}

const signBit = 0x8000

// size is the value of a code with no sign. It reads infinity as the next power of two.
func (h half) size(code uint16) float64 {
	exponent, fraction := int(code>>h.mantissaBits), math.Ldexp(float64(code&(1<<h.mantissaBits-1)), -h.mantissaBits)
	if exponent == 0 {
		return math.Ldexp(fraction, 1-h.bias)
	}
	return math.Ldexp(1+fraction, exponent-h.bias)
}

func (h half) decode(code uint16) float64 {
	t := ir.Tensor{Type: ir.TypeOf(h.dtype), Data: binary.LittleEndian.AppendUint16(nil, code)}
	return t.Float(0)
}

func (h half) encode(x float64) uint16 {
	return binary.LittleEndian.Uint16(ir.TensorOf(ir.TypeOf(h.dtype), x).Data)
}

func TestEveryHalfCodeKeepsItsValue(t *testing.T) {
	for _, h := range halves {
		for n := range 1 << 16 {
			code, unsigned := uint16(n), uint16(n)&^signBit
			got, want := h.decode(code), h.size(unsigned)
			if unsigned > h.infinity {
				if !math.IsNaN(got) || h.encode(got)&^signBit <= h.infinity {
					t.Fatalf("%v %#04x is a NaN, but reads as %v and is written as %#04x", h.dtype, code, got, h.encode(got))
				}
				continue
			}
			if unsigned == h.infinity {
				want = math.Inf(1)
			}
			if code != unsigned {
				want = -want
			}
			if math.Float64bits(got) != math.Float64bits(want) || h.encode(want) != code {
				t.Fatalf("%v %#04x is %v, but reads as %v and is written as %#04x", h.dtype, code, want, got, h.encode(want))
			}
		}
	}
}

// Every gap is tried, from that above zero, through the subnormals, to that below infinity.
func TestHalvesRoundToNearestAndTiesToEven(t *testing.T) {
	for _, h := range halves {
		for below := range h.infinity {
			tie := float32((h.size(below) + h.size(below+1)) / 2)
			for x, want := range map[float32]uint16{
				math.Nextafter32(tie, 0):               below,
				tie:                                    below + below%2,
				math.Nextafter32(tie, math.MaxFloat32): below + 1,
			} {
				if got, negated := h.encode(float64(x)), h.encode(float64(-x)); got != want || negated != want|signBit {
					t.Fatalf("%v of ±%x is %#04x and %#04x, want %#04x", h.dtype, x, got, negated, want)
				}
			}
		}
	}
}

func TestHalvesOfFamiliarNumbers(t *testing.T) {
	for x, want := range map[float64][2]uint16{
		1:               {0x3f80, 0x3c00},
		-2:              {0xc000, 0xc000},
		math.Pi:         {0x4049, 0x4248},
		65504:           {0x4780, 0x7bff},
		0x1p-24:         {0x3380, 0x0001},
		0x1p-149:        {0x0000, 0x0000},
		math.MaxFloat32: {0x7f80, 0x7c00},
	} {
		for i, h := range halves {
			if got := h.encode(x); got != want[i] {
				t.Errorf("%v of %v is %#04x, want %#04x", h.dtype, x, got, want[i])
			}
		}
	}
}

// Cutting this NaN to its high half would leave infinity.
func TestANaNWithOnlyLowBitsStaysANaN(t *testing.T) {
	nan := &ir.Tensor{Type: ir.TypeOf(ir.F32), Data: []byte{1, 0, 0x80, 0x7f}}
	for _, h := range halves {
		if got := nan.Convert(h.dtype).Float(0); !math.IsNaN(got) {
			t.Errorf("%v: got %v", h.dtype, got)
		}
	}
}
