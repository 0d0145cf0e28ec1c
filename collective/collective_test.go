package collective_test

import (
	"math"
	"testing"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

func TestHeadroom(t *testing.T) {
	for size, want := range map[int]int{1: 1, 2: 2, 3: 4, 4: 4, 5: 8, 64: 64, 65: 128} {
		if got := ir.Headroom(size); got != want {
			t.Errorf("for %d ranks: got %d, want %d", size, got, want)
		}
	}
}

func TestSumFP8OfEveryPair(t *testing.T) {
	for _, dtype := range []ir.DType{ir.E4M3, ir.E5M2} {
		all := ir.TypeOf(dtype, 1<<16)
		terms, got, want := []*ir.Tensor{ir.NewTensor(all), ir.NewTensor(all)}, ir.NewTensor(all), ir.NewTensor(all)
		for i := range all.Size() {
			terms[0].Data[i], terms[1].Data[i] = byte(i), byte(i>>8)
			want.SetFloat(i, (terms[0].Float(i)+terms[1].Float(i))/2)
		}
		collective.SumFP8(dtype, got.Data, 2, func(rank int) []byte { return terms[rank].Data })
		for i, code := range want.Data {
			if got.Data[i] != code {
				t.Fatalf("%v: %v and %v give %v, want %v", dtype, terms[0].Float(i), terms[1].Float(i), got.Float(i), want.Float(i))
			}
		}
	}
}

func TestSumFP8(t *testing.T) {
	for name, c := range map[string]struct {
		dtype ir.DType
		terms []float64
		want  float64
	}{
		"does not saturate":        {ir.E4M3, []float64{448, 448, 448, 448}, 448},
		"divides three ranks by 4": {ir.E4M3, []float64{8, 8, 8}, 6},
		"rounds once":              {ir.E4M3, []float64{16, 1, 1, 0}, 4.5},
		"sees a bit beyond a tie":  {ir.E5M2, []float64{128, 16, 0x1p-16}, 40},
		"adds in rank order":       {ir.E5M2, []float64{32768, 0x1p-12, -32768, 0x1p-12}, 0x1p-14},
	} {
		terms, got := ir.TensorOf(ir.TypeOf(c.dtype, len(c.terms)), c.terms...), ir.NewTensor(ir.TypeOf(c.dtype))
		if collective.SumFP8(c.dtype, got.Data, len(c.terms), terms.Element); got.Float(0) != c.want {
			t.Errorf("%s: got %v, want %v", name, got.Float(0), c.want)
		}
	}
}

func TestMaxKeepsNaN(t *testing.T) {
	vector := func(x ...float64) *ir.Tensor { return ir.TensorOf(ir.TypeOf(ir.F32, len(x)), x...) }
	nan, inf := math.NaN(), math.Inf(1)
	got := vector(1, -1, nan, inf, 3)
	if collective.Max(ir.F32, got.Data, vector(2, -2, inf, nan, inf).Data); !got.Equal(vector(2, -1, nan, nan, inf)) {
		t.Errorf("got %v", got.Floats())
	}
}
