package ptxsim

import (
	"encoding/json"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/program"
)

// tensor is a dense array of small whole numbers. Its shape lists the outermost axis first, as Triton's do.
type tensor struct {
	shape  []int
	values []int
	data   []byte
}

func randomTensor(rng *rand.Rand, dtype string, shape ...int) tensor {
	x, size, n := tensor{shape: shape}, minifloats[dtype].bytes(), 1
	for _, extent := range shape {
		n *= extent
	}
	x.data = make([]byte, n*size)
	for i := range n {
		magnitude, negative := rng.IntN(5), rng.IntN(2)
		x.values = append(x.values, magnitude*(1-2*negative))
		putBits(x.data[i*size:][:size], wholeNumbers[dtype][magnitude]|uint64(negative)<<(8*size-1))
	}
	return x
}

// at is 0 outside the tensor.
func (x tensor) at(index ...int) int {
	flat := 0
	for axis, i := range index {
		if i < 0 || i >= x.shape[axis] {
			return 0
		}
		flat = flat*x.shape[axis] + i
	}
	return x.values[flat]
}

func (x tensor) float(f *minifloat, i int) float32 { return f.value(getBits(x.data[2*i:][:2])) }

// runWitness launches a kernel as Triton's driver does: a tensor is its tensor map, then its shape and its strides.
func runWitness(t testing.TB, name string, blocks int, values ...any) {
	t.Helper()
	var launches map[string]program.Kernel
	text, err := os.ReadFile(witnesses + "launches.json")
	check(t, err)
	check(t, json.Unmarshal(text, &launches))
	k := launches[name]
	var args []any
	for i, value := range values {
		x, isTensor := value.(tensor)
		if !isTensor {
			args = append(args, value)
			continue
		}
		m, stride := k.TensorMaps[i], 1
		var shape, strides []any
		for _, extent := range slices.Backward(x.shape) {
			shape, strides = slices.Insert(shape, 0, any(uint32(extent))), slices.Insert(strides, 0, any(uint64(stride)))
			m.Extents, m.Strides, stride = append(m.Extents, extent), append(m.Strides, stride*m.ElementBytes), stride*extent
		}
		m.Strides = m.Strides[1:]
		args = slices.Concat(args, []any{TensorMap{m, x.data}}, shape, strides)
	}
	check(t, parseFile(t, witnesses+name+".ptx").Run(k.Name, Grid{blocks, k.Threads, k.Shared}, append(args, uint64(0), uint64(0))...))
}

func TestBatchedWitnesses(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for name, w := range map[string]struct{ m, n, k, tiles int }{ // no size is a multiple of its tile's
		"bf16_nt":      {72, 248, 264, 2},
		"f16_nn":       {40, 168, 264, 2},
		"bf16_tn":      {104, 72, 264, 2},
		"e5m2_e4m3_nt": {70, 24, 400, 2},
	} {
		t.Run(name, func(t *testing.T) {
			const batch = 2
			parts := strings.Split(name, "_")
			layout := parts[len(parts)-1]
			oriented := func(side, item, row, column int) []int {
				if layout[side] == 't' {
					return []int{item, column, row}
				}
				return []int{item, row, column}
			}
			a := randomTensor(rng, parts[0], oriented(0, batch, w.m, w.k)...)
			b := randomTensor(rng, parts[len(parts)-2], oriented(1, batch, w.k, w.n)...)
			c := randomTensor(rng, "f16", batch, w.m, w.n)
			runWitness(t, "tma_"+name+"_sm90a", batch*w.tiles, a, b, c)
			for i := 0; i < len(c.values); i += 1 + rng.IntN(8) {
				item, want := i/w.n/w.m, 0
				for p := range w.k {
					want += a.at(oriented(0, item, i/w.n%w.m, p)...) * b.at(oriented(1, item, p, i%w.n)...)
				}
				if got := c.float(binary16, i); got != float32(want) {
					t.Fatalf("c[%d] is %v, want %v", i, got, want)
				}
			}
		})
	}
}

func TestPersistentWitness(t *testing.T) {
	const m, n, k = 300, 56, 136 // five tiles for two blocks, of three k-tiles for two stages
	rng := rand.New(rand.NewPCG(3, 4))
	a, b, c := randomTensor(rng, "bf16", m, k), randomTensor(rng, "bf16", k, n), randomTensor(rng, "f16", m, n)
	runWitness(t, "persistent_sm90a", 2, a, b, c)
	for i := range c.values {
		want := 0
		for p := range k {
			want += a.at(i/n, p) * b.at(p, i%n)
		}
		if got := c.float(binary16, i); got != float32(want) {
			t.Fatalf("c[%d] is %v, want %v", i, got, want)
		}
	}
}

func TestAttentionWitness(t *testing.T) {
	const samples, queries, keys, heads, width = 2, 50, 110, 2, 64
	rng := rand.New(rand.NewPCG(5, 6))
	q, out := randomTensor(rng, "bf16", samples, queries, heads, width), randomTensor(rng, "f16", samples, queries, heads, width)
	k, v := randomTensor(rng, "bf16", samples, keys, heads, width), randomTensor(rng, "bf16", samples, keys, heads, width)
	runWitness(t, "attention_sm90a", samples*heads, q, k, v, out)
	for row := range samples * queries * heads {
		sample, query, head := row/heads/queries, row/heads%queries, row%heads
		var total float64
		var sums [width]float64
		for key := range keys {
			score := 0
			for i := range width {
				score += q.at(sample, query, head, i) * k.at(sample, key, head, i)
			}
			total += math.Ldexp(1, score)
			for i := range sums {
				sums[i] += math.Ldexp(float64(v.at(sample, key, head, i)), score)
			}
		}
		for i, sum := range sums { // the weights are powers of two, so only the result is rounded
			if got := out.float(binary16, row*width+i); !(math.Abs(float64(got)-sum/total) <= 0x1p-9) {
				t.Fatalf("row %d: element %d is %v, want %v", row, i, got, sum/total)
			}
		}
	}
}

func TestBoxesWitness(t *testing.T) {
	rng := rand.New(rand.NewPCG(7, 8))
	five, one, out := randomTensor(rng, "bf16", 3, 4, 3, 4, 24), randomTensor(rng, "bf16", 259), randomTensor(rng, "bf16", 256)
	for _, corner := range [][2]int{{0, 0}, {1, 2}, {2, 3}, {-1, 1}, {1, -1}, {9, 0}} {
		i, j := corner[0], corner[1]
		runWitness(t, "boxes_sm90a", 1, five, one, out.data, uint32(i), uint32(j))
		for n := range out.values {
			x, y := five.at(i+n>>7, j+n>>6&1, i+n>>5&1, j+n>>4&1, 8*i+n&15), one.at(8*j+n)
			if got, want := out.float(bfloat16, n), (x*y+x)*y-x; got != float32(want) {
				t.Fatalf("from %v, element %d is %v, want %v", corner, n, got, want)
			}
		}
	}
}

func BenchmarkWideWitness(b *testing.B) {
	rng := rand.New(rand.NewPCG(1, 2))
	x, y, z := randomTensor(rng, "bf16", 1, 64, 2048), randomTensor(rng, "bf16", 1, 256, 2048), randomTensor(rng, "f16", 1, 64, 256)
	for b.Loop() {
		runWitness(b, "tma_bf16_nt_sm90a", 1, x, y, z)
	}
}
