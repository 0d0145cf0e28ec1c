package weights

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

// positions is a source whose elements are their own positions. It counts what is read of it.
type positions struct {
	ir.Type
	read int
}

func (p *positions) Stored() ir.Type { return p.Type }

func (p *positions) ReadAt(dst []byte, first int) error {
	for i := range len(dst) / 4 {
		le.PutUint32(dst[4*i:], uint32(first+i))
		p.read++
	}
	return nil
}

func TestAnyRangeOfJoinedRunsHasTheirElements(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 100 {
		var runs [2][]Run
		var want []float64
		for from := 1; len(want) < 100; {
			// Some runs are evenly spaced, and some too far apart to be read together.
			source, length, gap, padding := random.IntN(2), 1+random.IntN(4), random.IntN(3)+random.IntN(2)*maxGap, random.IntN(2)
			for range 1 + random.IntN(5) {
				runs[source] = append(runs[source], Run{from, len(want), length})
				for i := range length {
					want = append(want, float64(from+i))
				}
				from, want = from+length+gap, append(want, make([]float64, padding)...)
			}
		}
		whole, dtype := &positions{Type: ir.TypeOf(ir.I32, 1<<30)}, []ir.DType{ir.I32, ir.I64}[random.IntN(2)]
		joined := Join(ir.TypeOf(dtype, len(want)), []Excerpt{ExcerptOf(whole, runs[0]...), ExcerptOf(whole, runs[1]...)})
		first := random.IntN(len(want))
		got := ir.NewTensor(ir.TypeOf(dtype, random.IntN(len(want)-first+1)))
		if must(0, joined.ReadAt(got.Data, first)); !slices.Equal(got.Floats(), want[first:][:got.Size()]) {
			t.Fatalf("from %d, %v gives %v", first, runs, got.Floats())
		}
	}
}

func TestABlockOfColumnsIsOneSeriesAndFarRowsAreReadAlone(t *testing.T) {
	mesh, whole := &ir.Mesh{Axes: []ir.MeshAxis{{Name: ir.TensorAxis, Size: 1024}}}, &positions{Type: ir.TypeOf(ir.I32, 512, 2*maxGap)}
	block := ir.TypeOf(ir.I32, 512, 2*maxGap/1024)
	shard := Shard(whole, block, mesh.Slices(ir.Sharding{Whole: whole.Shape, Split: []string{"", ir.World}}, block.Shape, 3))
	if series := len(shard.(joined).excerpts[0].series); series != 1 || must(Copy(shard)).Int(0) != int64(3*block.Shape[1]) || whole.read != block.Size() {
		t.Errorf("the shard has %d series, and read %d elements for its %d", series, whole.read, block.Size())
	}
}
