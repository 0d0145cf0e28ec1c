package driver

import (
	"testing"

	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
)

// pairs is a model whose batch has a fixed size, or with 0 any. Its samples meet if it compares them.
type pairs struct {
	fixed    int
	compares bool
}

func (pairs) Name() string           { return "pairs" }
func (pairs) Metadata(string) string { return "" }

func (p pairs) Inputs() []frontend.Input {
	return []frontend.Input{{Name: "x", Dims: []frontend.Dim{{Name: "batch", Size: p.fixed}, {Size: 3}}}}
}

func (p pairs) Build(o frontend.Options) (*ir.Module, error) {
	return nn.Build(0, func(b *nn.Builder) {
		z := b.Linear("encoder", b.Input("x", ir.F32, o.MicroBatch, 3), 2)
		if p.compares {
			z = b.MatMul(z, b.SwapAxes(z, 0, 1))
		}
		b.Output("loss", b.MSELoss(z, b.Full(z.Type, 1)))
	})
}

func TestAModelIsBuiltForTheGlobalBatchOnlyIfItsSamplesMeet(t *testing.T) {
	for _, c := range []struct {
		model pairs
		dims  map[string]int
		spans bool
	}{
		{pairs{compares: true}, nil, true},
		{pairs{compares: true}, map[string]int{"batch": 4}, true},
		{pairs{fixed: 8, compares: true}, nil, true},
		{pairs{}, nil, false},
		{pairs{fixed: 4}, nil, false},
	} {
		p, err := CompileModel(c.model, Job{Ranks: 2, BatchSize: 8, Dims: c.dims, Set: []string{"dscc.global_loss=true"}})
		if err != nil {
			t.Fatalf("%+v: %v", c, err)
		}
		if s, input := p.Settings(), p.Inputs()[0]; s.GlobalLoss != c.spans || s.Coupling != "" || input.Shape[0] != 4 {
			t.Errorf("%+v takes %v, with the settings %+v", c, input.Type, s)
		}
	}
}
