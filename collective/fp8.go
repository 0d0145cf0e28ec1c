package collective

import (
	"math"
	"sync"

	"github.com/dscc-dev/dscc/ir"
)

// SumFP8 is the sum of 8-bit floats that [ir.Headroom] defines. It sets dst from the first len(dst)
// elements of each rank's term, one of which may be dst itself.
func SumFP8(dtype ir.DType, dst []byte, ranks int, term func(rank int) []byte) {
	table, scale := fp8Tables[dtype](), 1/float32(ir.Headroom(ranks))
	var block [1024]float32
	for begin := 0; begin < len(dst); begin += len(block) {
		sums := block[:min(len(block), len(dst)-begin)]
		for i, code := range term(0)[begin:][:len(sums)] {
			sums[i] = table.values[code]
		}
		for rank := 1; rank < ranks; rank++ {
			for i, code := range term(rank)[begin:][:len(sums)] {
				sums[i] += table.values[code]
			}
		}
		out := dst[begin:][:len(sums)]
		for i, sum := range sums {
			out[i] = table.round(sum * scale)
		}
	}
}

// droppedBits leaves a float32 six bits of mantissa: the four that an 8-bit float may keep, one
// that says whether the rest reaches a half, and one that says whether anything else is set.
const droppedBits = 17

// fp8Table converts in both directions with no branch.
type fp8Table struct {
	values [256]float32
	codes  [1 << (32 - droppedBits)]byte
}

// fp8Tables makes the table of an 8-bit float when it is first needed.
var fp8Tables = func() map[ir.DType]func() *fp8Table {
	tables := map[ir.DType]func() *fp8Table{}
	for _, dtype := range ir.DTypes() {
		tables[dtype] = sync.OnceValue(func() *fp8Table { return newFP8Table(dtype) })
	}
	return tables
}()

func newFP8Table(dtype ir.DType) *fp8Table {
	table, x := new(fp8Table), ir.NewTensor(ir.TypeOf(dtype))
	for code := range table.values {
		x.Data[0] = byte(code)
		table.values[code] = float32(x.Float(0))
	}
	for high := range table.codes {
		x.SetFloat(0, float64(math.Float32frombits(uint32(high)<<droppedBits)))
		table.codes[high] = x.Data[0]
	}
	return table
}

func (t *fp8Table) round(x float32) byte {
	const dropped = 1<<droppedBits - 1
	bits := math.Float32bits(x)
	return t.codes[(bits|(bits&dropped+dropped))>>droppedBits]
}
