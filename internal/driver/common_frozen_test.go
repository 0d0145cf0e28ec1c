package driver

import (
	"testing"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

func TestTheRanksOfAProcessShareFrozenWeightsWhateverElseTheyShard(t *testing.T) {
	m, err := nn.Build(1, func(b *nn.Builder) {
		b.Output("y", b.Linear("head", b.Linear("base", b.Input("x", ir.F32, 1, 16), 16, nn.NoBias(), nn.Frozen(ir.BF16)), 4))
	})
	if err != nil {
		t.Fatal(err)
	}
	for _, set := range []string{"zero_optimization.stage=2", "optimizer.type=Lamb"} {
		p, err := Compile(m, Job{Ranks: 2, Loss: passes.MSE, Set: []string{set}})
		if err != nil {
			t.Fatal(err)
		}
		if base := p.Layout().Tensor(ir.Param, "base.weight"); base.Offset != 0 || p.Layout().CommonBytes != base.Bytes() {
			t.Errorf("%s: %d bytes are common, and the frozen weight has %d at %d", set, p.Layout().CommonBytes, base.Bytes(), base.Offset)
		}
	}
}
