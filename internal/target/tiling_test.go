package target

import (
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

// occupancy is the share of the waves' places that a product's best tiling fills.
func occupancy(t Target, p Product) float64 {
	s := t.Tilings(p)[0]
	tiles := p.Batch * covering(p.M, s.Rows) * covering(p.N, s.Columns)
	return float64(tiles) / float64(covering(tiles, t.Processors)*t.Processors)
}

func TestTilesAndPartsFillWholeWaves(t *testing.T) {
	for name := range gpus {
		gpu, _ := Parse(name)
		for _, shape := range [][3]int{{8192, 768, 768}, {8192, 768, 3072}, {768, 768, 8192}, {768, 768, 32768}, {768, 2304, 32768}, {3072, 768, 32768}, {4096, 4096, 4096}} {
			p := Product{Batch: 1, M: shape[0], N: shape[1], K: shape[2], DType: ir.BF16, EpilogueBytes: 2}
			parts, depth := gpu.SplitK(p)
			if parts*depth < p.K || (parts-1)*depth >= p.K || parts > 1 && (depth%64 != 0 || depth < minDepth) {
				t.Errorf("%s cuts %v into %d parts of %d", name, shape, parts, depth)
			}
			if p.Batch, p.K = parts, depth; occupancy(gpu, p) < 0.8 {
				t.Errorf("%s fills %.2f of its waves with %v, in %d parts and tiles of %+v", name, occupancy(gpu, p), shape, parts, gpu.Tilings(p)[0])
			}
		}
	}
}

func TestSplitKCountsThePartialSums(t *testing.T) {
	h100, _ := Parse("sm_90a")
	// Both have 144 tiles of 128 × 128. Only the deep one can pay for storing its sums several times.
	for k, split := range map[int]bool{1024: false, 32768: true} {
		if parts, _ := h100.SplitK(Product{Batch: 1, M: 768, N: 3072, K: k, DType: ir.BF16}); parts > 1 != split {
			t.Errorf("k = %d has %d parts", k, parts)
		}
	}
	if _, depth := h100.SplitK(Product{Batch: 1, M: 64, N: 64, K: 2100, DType: ir.E4M3}); depth%128 != 0 {
		t.Errorf("parts of %d are not whole k-tiles of 8-bit floats", depth)
	}
	if parts, _ := AVX2.SplitK(Product{Batch: 1, M: 8, N: 8, K: 1 << 20, DType: ir.F32}); parts != 1 {
		t.Errorf("a CPU has %d parts", parts)
	}
}

func TestPingPongHidesALongEpilogue(t *testing.T) {
	h100, _ := Parse("sm_90a")
	for k, pingPong := range map[int]bool{768: true, 16384: false} {
		best := h100.Tilings(Product{Batch: 1, M: 32768, N: 3072, K: k, DType: ir.BF16, EpilogueInstructions: 24, EpilogueBytes: 4})[0]
		if !best.Persistent || best.PingPong != pingPong {
			t.Errorf("k = %d gets %+v", k, best)
		}
	}
}
