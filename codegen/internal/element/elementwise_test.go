package element

import (
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

func TestEveryElementwiseOpHasOneLowering(t *testing.T) {
	for _, op := range ir.Ops() {
		if op.Class() == ir.Elementwise && (lowerings[op] == nil) == (functions[op] == nil) {
			t.Errorf("%v needs a row in either lowerings (elementwise.go) or functions (maths.go), and not in both", op)
		}
	}
}

func TestEveryNarrowFloatHasAConversion(t *testing.T) {
	for _, dtype := range ir.DTypes() {
		if c := narrowFloats[dtype]; dtype.IsFloat() && dtype.Bits() < 32 && (c.decode == nil || c.encode == nil || c.round == nil) {
			t.Errorf("%v needs a whole row in narrowFloats (narrow.go)", dtype)
		}
	}
}
