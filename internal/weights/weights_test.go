package weights

import (
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/ir"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func castOneByOne(from *ir.Tensor, to ir.DType) *ir.Tensor {
	if from.DType == to {
		return from
	}
	out := ir.NewTensor(ir.Type{DType: to, Shape: from.Shape})
	for i := range from.Size() {
		if from.DType.IsFloat() {
			out.SetFloat(i, from.Float(i))
		} else {
			out.SetInt(i, from.Int(i))
		}
	}
	return out
}

func TestConvertingInChunksGivesTheBitsOfACast(t *testing.T) {
	// Every bf16, and beside each the float32 values on which rounding turns.
	lows := []uint32{0, 1, 0x7fff, 0x8000, 0x8001, 0xffff}
	narrow, wide := ir.NewTensor(ir.TypeOf(ir.BF16, 1<<16)), ir.NewTensor(ir.TypeOf(ir.F32, 1<<16, len(lows)))
	for high := range 1 << 16 {
		le.PutUint16(narrow.Element(high), uint16(high))
		for i, low := range lows {
			le.PutUint32(wide.Element(high*len(lows)+i), uint32(high)<<16|low)
		}
	}
	for _, from := range []*ir.Tensor{narrow, wide, ir.TensorOf(ir.TypeOf(ir.I64, 2), int64(1<<40+1), -1)} {
		for _, to := range []ir.DType{ir.F32, ir.BF16, ir.F16, ir.F64, ir.I32} {
			if !must(ir.ReadAll(As(from, to))).Equal(from.Convert(to)) {
				t.Errorf("%v as %v differs from a cast", from.Type, to)
			}
			if !from.Convert(to).Equal(castOneByOne(from, to)) {
				t.Errorf("%v as %v differs from a cast of each element", from.Type, to)
			}
		}
	}
}

func TestASeededSourceGivesAnyRangeInAnyOrder(t *testing.T) {
	want, start := ir.NewTensor(ir.TypeOf(ir.F32, 5*markEvery+3)), *rand.NewPCG(1, 2)
	state := start
	random := rand.New(&state)
	for i := range want.Size() {
		want.SetFloat(i, random.NormFloat64())
	}
	draws := 0
	source := Seeded(want.Type, start, func(r *rand.Rand) float64 { draws++; return r.NormFloat64() })
	for i, first := range []int{want.Size() - 9, 0, 3*markEvery - 4, 3 * markEvery, 2*markEvery - 9} {
		got := make([]byte, 4*9)
		draws = 0
		if must(0, source.ReadAt(got, first)); !slices.Equal(got, want.Data[4*first:][:len(got)]) {
			t.Errorf("the elements from %d differ from those drawn in order", first)
		}
		if i > 0 && draws > markEvery+9 {
			t.Errorf("reading from %d took %d draws, so it did not start from the nearest mark", first, draws)
		}
	}
}

// Checkpoints store hashes, so these must never change. They follow from SplitMix64's first outputs for the seed 0.
func TestHashesAreThoseOfTheFormat(t *testing.T) {
	first, second := Hash(0xe220a8397b1dcdaf), Hash(0x6e789e6aa1b965f4)
	if got := must(HashOf(ir.NewTensor(ir.TypeOf(ir.F32, 2)))); got != first+second {
		t.Errorf("two zeros have the hash %x", uint64(got))
	}
	seen := map[Hash]bool{}
	for _, elements := range [][]float64{{0, 0}, {0, math.Copysign(0, -1)}, {1, 2}, {2, 1}, {1, 2, 0}} {
		hash := must(HashOf(ir.TensorOf(ir.TypeOf(ir.F32, len(elements)), elements...)))
		if seen[hash] {
			t.Errorf("%v has the hash of an earlier tensor", elements)
		}
		seen[hash] = true
	}
}

func TestAFileThatChangesIsAnError(t *testing.T) {
	const size = 1 << 16
	for name, c := range map[string]struct {
		change   func(path string) error
		harmless bool
	}{
		"is cut short": {change: func(path string) error { return os.Truncate(path, 0) }},
		"is written to": {change: func(path string) error { // the clock may not have ticked since the file was made
			return errors.Join(os.WriteFile(path, make([]byte, size), 0o666), os.Chtimes(path, time.Time{}, time.Unix(1, 0)))
		}},
		"is replaced": {harmless: true, change: func(path string) error {
			return errors.Join(os.WriteFile(path+".new", nil, 0o666), os.Rename(path+".new", path))
		}},
		"is deleted": {harmless: true, change: os.Remove},
	} {
		path, want := filepath.Join(t.TempDir(), "file"), &ir.Tensor{Type: ir.TypeOf(ir.F32, size/4), Data: slices.Repeat([]byte{1}, size)}
		must(0, os.WriteFile(path, want.Data, 0o666))
		file := must(mapfile.Open(path))
		file.CloseWhenUnused()
		source := Mapped(&ir.Tensor{Type: want.Type, Data: file.Bytes}, Origin{}, file)
		must(0, c.change(path))
		runtime.GC() // the source alone keeps the file open
		if got, err := Copy(source); c.harmless && !got.Equal(want) || !c.harmless && !errors.Is(err, mapfile.ErrChanged) {
			t.Errorf("a file that %s: %v", name, err)
		}
	}
}
