package cpu

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// eachLibrary runs a test on every vector width that this machine has.
func eachLibrary(t *testing.T, test func(*testing.T, *Library)) {
	for _, cpu := range []target.Target{target.SSE4, target.AVX2, target.AVX512, target.AVX512BF16, target.NEON} {
		if cpu.RunsOn(target.Host()) == nil {
			t.Run(cpu.Features[len(cpu.Features)-1], func(t *testing.T) { test(t, testLibrary(t, cpu)) })
		}
	}
}

func TestALibraryThatIsNeverClosedKeepsItsPath(t *testing.T) {
	seen := map[string]bool{}
	for range 20 {
		path, _, err := stage([]byte("code"))
		if err != nil || seen[path] {
			t.Fatalf("%s is given twice, or %v", path, err)
		}
		seen[path] = true
		t.Cleanup(func() { _ = os.Remove(path) })
		runtime.GC()
		runtime.Gosched()
	}
}

// checkAdd adds src to a copy of memory at an offset, and compares all of it with what plain Go gives.
func checkAdd(t *testing.T, l *Library, dtype ir.DType, memory []byte, offset int, src []byte) {
	t.Helper()
	size, end := dtype.Size(), offset+len(src)
	tensor := func(data []byte) *ir.Tensor { return &ir.Tensor{Type: ir.Type{DType: dtype}, Data: data} }
	got, want := slices.Clone(memory), slices.Clone(memory)
	l.Add(dtype, got[offset:end], src)
	collective.Add(dtype, want[offset:end], src)
	for at := 0; at < len(memory); at += size {
		g, w := got[at:at+size], want[at:at+size]
		if !slices.Equal(g, w) && (!math.IsNaN(tensor(g).Float(0)) || !math.IsNaN(tensor(w).Float(0))) {
			t.Fatalf("%v, adding to bytes [%d, %d): at %d, %x became %x, want %x", dtype, offset, end, at, memory[at:at+size], g, w)
		}
	}
}

func TestAddAtAnyLengthAndAlignment(t *testing.T) {
	eachLibrary(t, func(t *testing.T, l *Library) {
		random := rand.New(rand.NewPCG(1, 2))
		for _, dtype := range []ir.DType{ir.F32, ir.BF16, ir.F16, ir.I64} {
			noise := func(n int) []byte {
				x := ir.NewTensor(ir.TypeOf(dtype, n))
				for i := range n {
					x.SetFloat(i, 100*random.NormFloat64())
				}
				return x.Data
			}
			for n := range 100 {
				to, from := random.IntN(32), random.IntN(32)
				checkAdd(t, l, dtype, noise(to+n+32), to*dtype.Size(), noise(from + n)[from*dtype.Size():])
			}
		}
	})
}

// Every 16-bit value meets partners that make ties, cancel, overflow and underflow, and random ones.
func TestAddRoundsEveryHalf(t *testing.T) {
	eachLibrary(t, func(t *testing.T, l *Library) {
		random := rand.New(rand.NewPCG(3, 4))
		halves := func(of func(uint16) uint16) (data []byte) {
			for x := range 1 << 16 {
				data = binary.LittleEndian.AppendUint16(data, of(uint16(x)))
			}
			return data
		}
		all := halves(func(x uint16) uint16 { return x })
		for dtype, mantissa := range map[ir.DType]uint16{ir.BF16: 7, ir.F16: 10} {
			for _, partner := range []func(uint16) uint16{
				func(x uint16) uint16 { return x },
				func(x uint16) uint16 { return x + 1 },
				func(x uint16) uint16 { return x ^ 0x8000 },
				func(x uint16) uint16 { return x ^ 0x8001 },
				func(x uint16) uint16 { return (x>>mantissa - mantissa - 1) << mantissa }, // half of x's last place
				func(x uint16) uint16 { return x ^ uint16(random.Uint32())&(0x8000|(16<<mantissa-1)) },
				func(uint16) uint16 { return uint16(random.Uint32()) },
			} {
				checkAdd(t, l, dtype, all, 0, halves(partner))
			}
		}
	})
}
