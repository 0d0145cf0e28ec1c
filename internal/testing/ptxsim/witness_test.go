package ptxsim

import (
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/store/migrate"
)

const witnesses = "../../../testdata/ptx-witness/"

// wholeNumbers holds the codes of 0 to 4, written out so that they do not depend on the code under test.
var wholeNumbers = map[string][]uint64{
	"bf16": {0, 0x3F80, 0x4000, 0x4040, 0x4080},
	"f16":  {0, 0x3C00, 0x4000, 0x4200, 0x4400},
	"e4m3": {0, 0x38, 0x40, 0x44, 0x48},
	"e5m2": {0, 0x3C, 0x40, 0x42, 0x44},
}

func TestMatMulWitnesses(t *testing.T) {
	rng := rand.New(rand.NewPCG(7, 8))
	for name, w := range map[string]struct{ m, n, kTile, threads, shared int }{
		"bf16_1warp_sm80": {16, 16, 16, 32, 1024},
		"bf16_nn_sm80":    {32, 64, 32, 128, 6144},
		"bf16_nt_sm80":    {32, 64, 32, 128, 6144},
		"bf16_tn_sm80":    {32, 64, 32, 128, 6144},
		"f16_nn_sm80":     {32, 64, 32, 128, 6144},
		"e4m3_nt_sm89":    {32, 64, 64, 128, 6144},
		"bf16_nt_sm90a":   {64, 32, 64, 128, 36864},
		"bf16_nn_sm90a":   {64, 32, 64, 128, 36864},
		"e5m2_nt_sm89":    {32, 64, 64, 128, 12288},
		"f16_nt_sm90a":    {64, 32, 64, 128, 36864},
		"e4m3_nt_sm90a":   {64, 32, 128, 128, 36864},
	} {
		m, parts := parseFile(t, witnesses+"mm_"+name+".ptx"), strings.Split(name, "_")
		size, unfenced := minifloats[parts[0]].bytes(), m
		if slices.Contains([]string{"bf16_nt_sm90a", "bf16_nn_sm90a", "e4m3_nt_sm90a"}, name) {
			m = withProxyFences(t, witnesses+"mm_"+name+".ptx")
		}
		matrix := func(rows, columns int, transposed bool) (values []int, data []byte) {
			data = make([]byte, rows*columns*size)
			for i := range rows * columns {
				magnitude, negative, at := rng.IntN(5), rng.IntN(2), i
				if transposed {
					at = i%columns*rows + i/columns
				}
				values = append(values, magnitude*(1-2*negative))
				putBits(data[at*size:][:size], wholeNumbers[parts[0]][magnitude]|uint64(negative)<<(8*size-1))
			}
			return values, data
		}
		for _, k := range []int{w.kTile, 4 * w.kTile, 7 * w.kTile} {
			a, left := matrix(w.m, k, parts[1] == "tn")
			b, right := matrix(k, w.n, parts[1] == "nt")
			out := make([]byte, 4*w.m*w.n)
			grid, args := Grid{1, w.threads, w.shared}, []any{left, right, out, uint32(k), uint64(0), uint64(0)}
			if m != unfenced {
				expect(t, unfenced.Run("matmul", grid, args...), "no fence.proxy.async")
			}
			check(t, m.Run("matmul", grid, args...))
			for i, got := range decode[float32](t, out) {
				want := 0
				for p := range k {
					want += a[i/w.n*k+p] * b[p*w.n+i%w.n]
				}
				if got != float32(want) {
					t.Fatalf("%s, k=%d: c[%d] is %v, want %v", name, k, i, got, want)
				}
			}
		}
	}
}

// withProxyFences parses a kernel of Triton 3.6, with the fence between cp.async and wgmma that later versions have.
func withProxyFences(t *testing.T, path string) *Module {
	text, err := os.ReadFile(path)
	check(t, err)
	m, err := Parse(string(migrate.ProxyFences(text)))
	check(t, err)
	return m
}

func TestConversionWitness(t *testing.T) {
	const n, nan, largest = 1024, 0x7F, 0x7E
	value := func(code int) float32 {
		size := math.Ldexp(float64(code&7), -9)
		if exponent := code >> 3 & 15; code&nan == nan {
			size = math.NaN()
		} else if exponent > 0 {
			size = math.Ldexp(float64(8+code&7), exponent-10)
		}
		return float32(math.Copysign(size, float64(127-code)))
	}
	x, want := []float32{value(nan), 464, 1e9, float32(math.Inf(1)), float32(math.Inf(-1))}, []byte{nan, largest, largest, largest, 128 | largest}
	for code := range 256 {
		if code&nan < largest { // each value, the tie with the next, and either side of that tie
			tie := (value(code) + value(code+1)) / 2
			x = append(x, value(code), tie, math.Nextafter32(tie, 0), math.Nextafter32(tie, 2*tie))
			want = append(want, byte(code), byte(code+code&1), byte(code), byte(code+1))
		}
	}
	q, z, y := make([]byte, n), make([]byte, n), make([]byte, 4*n)
	for i := range z {
		z[i] = byte(i)
	}
	padded := encode(t, append(x, make([]float32, n-len(x))...))
	check(t, parseFile(t, witnesses+"cvt_e4m3_sm90a.ptx").Run("convert", Grid{n / 128, 32, 0}, padded, q, z, y, uint64(0), uint64(0)))
	for i := range x {
		if q[i] != want[i] {
			t.Errorf("%v narrows to %#x, want %#x", x[i], q[i], want[i])
		}
	}
	for i, got := range decode[float32](t, y) {
		if fromFloat(got) != fromFloat(value(i%256)) {
			t.Errorf("%#x widens to %v, want %v", i%256, got, value(i%256))
		}
	}
}

const softmaxWitness = witnesses + "softmax_f32_sm80.ptx"

func TestSoftmaxWitness(t *testing.T) {
	const rows = 3
	m, rng := parseFile(t, softmaxWitness), rand.New(rand.NewPCG(5, 6))
	for _, n := range []int{1, 31, 33, 128, 200, 256} {
		x := make([]float32, rows*n)
		for i := range x {
			x[i] = float32(100 + 3*rng.NormFloat64()) // exp overflows unless the maximum is taken off
		}
		out := make([]byte, 4*len(x))
		check(t, m.Run("softmax", Grid{rows, 128, 16}, encode(t, x), out, uint32(n), uint64(0), uint64(0)))
		for i, got := range decode[float32](t, out) {
			var sum float64
			for _, other := range x[i/n*n:][:n] {
				sum += math.Exp(float64(other) - float64(x[i]))
			}
			if want := 1 / sum; !(math.Abs(float64(got)-want) <= 1e-5*want) {
				t.Fatalf("n=%d: y[%d] is %v, want %v", n, i, got, want)
			}
		}
	}
}

func BenchmarkSoftmaxWitness(b *testing.B) {
	const rows, n, threads = 256, 256, 128
	m, x, y := parseFile(b, softmaxWitness), make([]byte, 4*rows*n), make([]byte, 4*rows*n)
	for b.Loop() {
		check(b, m.Run("softmax", Grid{rows, threads, 16}, x, y, uint32(n), uint64(0), uint64(0)))
	}
	executed := b.N * rows * threads * (len(m.kernels["softmax"].code) - 1) // it has no branches
	b.ReportMetric(float64(executed)/1e6/b.Elapsed().Seconds(), "Minstr/s")
}
