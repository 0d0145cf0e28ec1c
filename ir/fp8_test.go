package ir_test

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

// fp8 is an 8-bit format, described by counting: its values start at 0 and rise by a step that
// doubles after each binade but the subnormal one.
type fp8 struct {
	dtype     ir.DType
	step      float64
	perBinade int
	finite    int    // codes, with no sign
	after     string // the values of the rest
}

var fp8s = []fp8{{ir.E4M3, 0x1p-9, 8, 127, "[NaN]"}, {ir.E5M2, 0x1p-16, 4, 124, "[+Inf NaN NaN NaN]"}}

func (f fp8) sizes() (sizes []float64) {
	for x, step := 0.0, f.step; len(sizes) < f.finite; x += step {
		if len(sizes) > f.perBinade && len(sizes)%f.perBinade == 0 {
			step *= 2
		}
		sizes = append(sizes, x)
	}
	return sizes
}

func (f fp8) decode(code int) float64 {
	return (&ir.Tensor{Type: ir.TypeOf(f.dtype), Data: []byte{byte(code)}}).Float(0)
}

func (f fp8) encode(x float32) int { return int(ir.TensorOf(ir.TypeOf(f.dtype), x).Data[0]) }

func TestEveryFP8CodeKeepsItsValue(t *testing.T) {
	for _, f := range fp8s {
		for code, want := range f.sizes() {
			for code, want := range map[int]float64{code: want, code | 0x80: -want} {
				if got := f.decode(code); math.Float64bits(got) != math.Float64bits(want) || f.encode(float32(want)) != code {
					t.Errorf("%v %#02x is %v, but reads as %v and is written as %#02x", f.dtype, code, want, got, f.encode(float32(want)))
				}
			}
		}
		var positive, negated []float64
		for code := f.finite; code < 0x80; code++ {
			positive, negated = append(positive, f.decode(code)), append(negated, -f.decode(code|0x80))
		}
		if fmt.Sprint(positive) != f.after || fmt.Sprint(negated) != f.after {
			t.Errorf("%v ends in %v and minus %v, want %s", f.dtype, positive, negated, f.after)
		}
	}
}

func TestFP8RoundsToNearestEvenAndSaturates(t *testing.T) {
	for _, f := range fp8s {
		sizes, largest := f.sizes(), f.finite-1
		want := map[float32]int{math.SmallestNonzeroFloat32: 0, math.MaxFloat32: largest, float32(math.Inf(1)): largest}
		for below := range largest {
			tie := float32(sizes[below]+sizes[below+1]) / 2
			want[math.Nextafter32(tie, 0)], want[tie], want[math.Nextafter32(tie, 2*tie)] = below, below+below%2, below+1
		}
		for sixteenths := range 16 {
			want[float32(sizes[largest])*(1+float32(sixteenths)/16)] = largest
		}
		for x, code := range want {
			if got, negated := f.encode(x), f.encode(-x); got != code || negated != code|0x80 {
				t.Errorf("%v of ±%x is %#02x and %#02x, want %#02x", f.dtype, x, got, negated, code)
			}
		}
		for _, nan := range []uint32{0x7f800001, 0x7fc00000, 0xffffffff} {
			if got := f.decode(f.encode(math.Float32frombits(nan))); !math.IsNaN(got) {
				t.Errorf("%v of the NaN %#x is %v", f.dtype, nan, got)
			}
		}
	}
}

func TestMaxIsTheLargestFiniteValue(t *testing.T) {
	for dtype, bits := range map[ir.DType]string{ir.E4M3: "\x7e", ir.E5M2: "\x7b", ir.BF16: "\x7f\x7f", ir.F16: "\xff\x7b",
		ir.F32: "\xff\xff\x7f\x7f", ir.F64: "\xff\xff\xff\xff\xff\xff\xef\x7f"} {
		if want := (&ir.Tensor{Type: ir.TypeOf(dtype), Data: []byte(bits)}).Float(0); dtype.Max() != want {
			t.Errorf("%v: got %v, want %v", dtype, dtype.Max(), want)
		}
	}
}

func TestEveryFP8CodeSurvivesText(t *testing.T) {
	m := &ir.Module{}
	for _, f := range fp8s {
		for code := range 256 {
			g := m.Declare(ir.Buffer, fmt.Sprint(f.dtype, ".", code), ir.TypeOf(f.dtype))
			g.Init = &ir.Tensor{Type: g.Type, Data: []byte{byte(code)}}
		}
	}
	parsed, err := ir.Parse(m.String())
	if err != nil {
		t.Fatal(err)
	}
	for i, g := range m.Globals {
		if got := parsed.Globals[i].Literal(); !got.Equal(g.Literal()) {
			t.Errorf("%v is read back as %#02x", g, got.Data)
		}
	}
}

func TestFP8LiteralsDoNotSaturate(t *testing.T) {
	for _, literal := range []string{"e4m3[] = 500", "e4m3[] = -inf", "e5m2[] = -65536"} {
		if _, err := ir.Parse("dscc 2\nbuffer @b : " + literal); err == nil || !strings.Contains(err.Error(), "out of the range of "+literal[:4]) {
			t.Errorf("%s: got %v", literal, err)
		}
	}
}

func TestOnlyFP8MayBeMixedInAMatMul(t *testing.T) {
	b, floats := new(ir.Module).NewFunc(ir.Model), []ir.DType{ir.E4M3, ir.E5M2, ir.BF16, ir.F16, ir.F32}
	for _, left := range floats {
		for _, right := range floats {
			var product *ir.Value
			err := ir.Try(func() { product = b.MatMul(b.Full(ir.TypeOf(left, 2, 3), 1), b.Full(ir.TypeOf(right, 3, 4), 1)) })
			if allowed := left == right || left.Size()+right.Size() == 2; allowed != (err == nil) || allowed && product.DType != ir.F32 {
				t.Errorf("%v times %v gives %v, %v", left, right, product, err)
			}
		}
	}
}
