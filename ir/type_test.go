package ir

import (
	"bytes"
	"math"
	"slices"
	"testing"
)

func TestEveryTypeHasItsTraits(t *testing.T) {
	for _, d := range DTypes() {
		var named DType
		switch info := dtypes[d]; {
		case info.name == "" || named.UnmarshalText([]byte(info.name)) != nil || named != d:
			t.Errorf("type number %d needs a name of its own", d)
		case info.kind == 0:
			t.Errorf("%v has no kind", d)
		case !slices.Contains([]int{1, 2, 4, 8, 16, 32, 64}, info.bits):
			t.Errorf("%v has %d bits, and so would straddle bytes", d, info.bits)
		case !d.IsFloat():
		case info.decode == nil || info.encode == nil || info.decode(info.encode(info.max)) != info.max || info.max == 0:
			t.Errorf("%v cannot encode and decode its largest value", d)
		case info.format.Specials != InfinityAndNaN && !info.format.Saturates:
			t.Errorf("%v has no infinity, and so must saturate", d)
		}
	}
}

// The numbers are those of torch.finfo.
func TestLimitsOfFloats(t *testing.T) {
	for d, want := range map[DType][2]float64{E4M3: {0x1p-6, 0x1p-3}, E5M2: {0x1p-14, 0x1p-2}, BF16: {0x1p-126, 0x1p-7},
		F16: {0x1p-14, 0x1p-10}, F32: {0x1p-126, 0x1p-23}, F64: {0x1p-1022, 0x1p-52}, I32: {}} {
		if got := [2]float64{d.MinNormal(), d.Epsilon()}; got != want {
			t.Errorf("%v: the least normal number and epsilon are %x, want %x", d, got, want)
		}
	}
}

func TestHoldsAgreesWithConverting(t *testing.T) {
	for _, from := range DTypes() {
		if !from.IsFloat() || from.Bits() > 16 {
			continue
		}
		codes := NewTensor(TypeOf(from, 1<<from.Bits()))
		for i := range codes.Size() {
			codes.setCode(i, uint64(i))
		}
		finite := slices.DeleteFunc(codes.Floats(), func(x float64) bool { return math.IsNaN(x) || math.IsInf(x, 0) })
		for _, to := range DTypes() {
			if exact := slices.Equal(TensorOf(TypeOf(to, len(finite)), finite...).Floats(), finite); to.Holds(from) != exact {
				t.Errorf("%v.Holds(%v) is %v", to, from, !exact)
			}
		}
	}
}

// E2M1 is the 4-bit float of the OCP's microscaling formats.
func TestARowOfTheTableCanDescribeFourBits(t *testing.T) {
	before, e2m1 := dtypes, DType(len(dtypes))
	t.Cleanup(func() { dtypes = before })
	dtypes = append(slices.Clone(dtypes), float("e2m1", FloatFormat{ExponentBits: 2, MantissaBits: 1, Specials: OnlyFinite, Saturates: true}))

	x := TensorOf(TypeOf(e2m1, 9), 0.25, 0.3, 1, 1.5, 1.75, 3, 5, math.Inf(1), -2.6)
	if want := []float64{0, 0.5, 1, 1.5, 2, 3, 4, 6, -3}; !slices.Equal(x.Floats(), want) {
		t.Errorf("got %v, want %v", x.Floats(), want)
	}
	if x.SetFloat(6, 0.5); !bytes.Equal(x.Data, []byte{0x10, 0x32, 0x54, 0x71, 0x0d}) {
		t.Errorf("the bytes are %x", x.Data)
	}
	if !x.setUnsaturated(0, 6) || x.setUnsaturated(0, 7) || x.setUnsaturated(0, math.NaN()) || x.setUnsaturated(0, math.Inf(1)) {
		t.Error("only the numbers up to 6 are in its range")
	}
}
