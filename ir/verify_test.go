package ir_test

import (
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

// These are the mistakes of a pass, which no text can spell. The golden tests have the others.
func TestVerifierFindsBrokenLinks(t *testing.T) {
	for want, damage := range map[string]func(m *ir.Module, ops []*ir.Value){
		"@model, %0: slice uses a value that is not defined before it": func(_ *ir.Module, ops []*ir.Value) { ops[0], ops[1] = ops[1], ops[0] },
		"@model, %1: slice uses a value":                               func(m *ir.Module, ops []*ir.Value) { ops[1].Args[0] = m.Kernels[0].Values[0] },
		`@model, %0 in "h.0": load gives f32[2,2], not bf16[2,2]`:      func(_ *ir.Module, ops []*ir.Value) { ops[0].DType = ir.BF16 },
		"rate 2 is outside":                          func(_ *ir.Module, ops []*ir.Value) { ops[2].Rate = 2 },
		"param @h.0/weight is not in the module":     func(m *ir.Module, _ []*ir.Value) { m.Globals = slices.Delete(m.Globals, 1, 2) },
		"kernel lower is not in the module":          func(m *ir.Module, _ []*ir.Value) { m.Kernels = nil },
		"input @ids is declared twice":               func(m *ir.Module, _ []*ir.Value) { m.Globals[2] = m.Globals[0] },
		"input @ids: shape [-1] has a negative":      func(m *ir.Module, _ []*ir.Value) { m.Globals[0].Shape[0] = -1 },
		"is i64[2], but its first value is not":      func(m *ir.Module, _ []*ir.Value) { m.Globals[0].Init = m.Globals[1].Init },
		"@lower yields a value that it does not def": func(m *ir.Module, ops []*ir.Value) { m.Kernels[0].Results[0] = ops[0] },
	} {
		m := parse(t, printed)
		damage(m, m.Func(ir.Model).Values)
		wantError(t, m.Verify(), want)
	}
}

func TestACloneSharesNoOpsOrGlobals(t *testing.T) {
	m := parse(t, printed)
	dup := m.Clone()
	if err := dup.Verify(); err != nil || dup.String() != printed {
		t.Fatalf("%v\n%v", err, dup)
	}
	dup.Globals[1].Frozen, dup.Kernels[0].Values[1].Triangle = false, ir.Whole
	dup.Funcs[0].Values[2].Args[0] = dup.Funcs[0].Values[1]
	dup.Funcs[0].Prune()
	if m.String() != printed {
		t.Errorf("changing the clone changed the module:\n%v", m)
	}
}
