package weights

import (
	"math/rand/v2"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

func TestQuantizingByChunksGivesTheBlocksOfTheWhole(t *testing.T) {
	whole, _ := Copy(Seeded(ir.TypeOf(ir.BF16, chunk+20_001), *rand.NewPCG(1, 2), (*rand.Rand).NormFloat64))
	if got, err := Copy(As(whole, ir.NF4)); err != nil || !got.Equal(whole.Convert(ir.NF4)) {
		t.Errorf("the blocks differ, or reading gave the error %v", err)
	}
}
