package ir

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func TestNF4TakesTheNearestLevelOfEachBlock(t *testing.T) {
	numbers, x := rand.New(rand.NewPCG(1, 2)), NewTensor(TypeOf(BF16, 101, 99))
	for i := NF4Block; i < x.Size(); i++ { // the first block stays zero
		x.SetFloat(i, math.Ldexp(numbers.NormFloat64(), i/NF4Block%40-20))
	}
	q := x.Convert(NF4)
	if want := 157 * 34; len(q.Data) != want {
		t.Errorf("it takes %d bytes, want %d", len(q.Data), want)
	}
	at := 0
	for block := range slices.Chunk(x.Floats(), NF4Block) {
		absmax := float32(max(slices.Max(block), -slices.Min(block)))
		for _, exact := range block {
			nearest := math.Inf(1)
			for _, level := range NF4Levels {
				if candidate := float64(level * absmax); math.Abs(candidate-exact) < math.Abs(nearest-exact) {
					nearest = candidate
				}
			}
			if got := q.Float(at); got != nearest {
				t.Fatalf("element %d is %v, and became %v; want %v", at, exact, got, nearest)
			}
			at++
		}
	}
}

func TestNF4HidesNothingThatIsNotFinite(t *testing.T) {
	for _, bad := range []float64{math.NaN(), math.Inf(1), math.Inf(-1)} {
		if got := TensorOf(TypeOf(F32, 3), 1, bad, 2).Convert(NF4).Float(1); math.Abs(got) <= math.MaxFloat64 {
			t.Errorf("%v became %v", bad, got)
		}
	}
}

func TestNF4IsOnlyCastFrom(t *testing.T) {
	for text, want := range map[string]string{
		"input @x : nf4[2]":                 "only a frozen parameter",
		"param @w : nf4[2] frozen = [1, 2]": "give it in f32",
		"param @w : nf4[2,2] frozen\nfunc @model {\n%w = load param @w\n%t = transpose %w axes=[1,0]\n}": "must be cast",
		"input @x : f32[2]\nfunc @model {\n%x = load input @x\n%q = cast %x : nf4[2]\n}":                 "must be cast",
	} {
		if _, err := Parse("dscc 2\n" + text + "\n"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}
