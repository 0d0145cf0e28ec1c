package passes

import (
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// describePersistence tells checkpoints what they cannot see in a tensor's layout: which ranks have
// values of their own, and what only a strategy needs.
func (c *compilation) describePersistence(t *program.Tensor) {
	switch kind, weight, _ := strings.Cut(t.Name, "/"); {
	case t.Diverges:
		t.SharedBy = c.Config.NodeRanks
	case t.Role == ir.Optimizer && c.replicasDiverge():
		t.SharedBy, t.Optional = c.Config.NodeRanks, kind == slowWeight || kind == slowMomentum
		if kind == slowWeight {
			t.Default = weight
		}
	case isHistory(t.Role, t.Type):
		t.SharedBy, t.Optional = 1, true
	case t.Role == ir.Buffer && c.writes(c.Global(t.Role, t.Name)):
		t.SharedBy = 1
	}
}

func (c *compilation) writes(g *ir.Global) bool {
	return slices.ContainsFunc(c.Funcs, func(f *ir.Func) bool {
		return slices.ContainsFunc(f.Values, func(v *ir.Value) bool { return v.Op == ir.OpStore && v.Global == g })
	})
}
