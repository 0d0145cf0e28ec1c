package acceptance

import (
	"fmt"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// regression is the least model with a hidden layer. Its parameters have 15, 5, 10 and 2 elements.
var regression = job{
	Job: dscc.Job{Loss: passes.MSE},
	define: func(b *nn.Builder, batch int) {
		hidden := b.Op(ir.OpTanh, b.Linear("first", b.Input("x", ir.F32, batch, 3), 5))
		b.Output("y", b.Linear("second", hidden, 2))
		b.Output("hidden", hidden)
	},
}.on(2, 2, 2)

// awkward has what sharding could get wrong: prime sizes, a parameter with no axes and so with fewer
// elements than there are ranks, a tied one, a frozen one that gradients pass through, and dropout.
var awkward = job{
	Job: dscc.Job{Loss: passes.CrossEntropy, Freeze: []string{"frozen.*"}},
	define: func(b *nn.Builder, batch int) {
		x := b.Embedding("embed", b.Input("tokens", ir.I64, batch), 11, 7)
		x = b.Dropout(b.Op(ir.OpTanh, b.Linear("up", x, 13)), 0.25)
		x = b.Mul(b.Linear("frozen", x, 7, nn.NoBias()), b.Param("gain", nn.Constant(1.5)))
		b.Output("logits", b.Linear("head", x, 11, nn.Tie("embed.weight"), nn.NoBias()))
	},
}.on(3, 2, 2).with("optimizer.params.lr=0.01 optimizer.params.weight_decay=0.1 gradient_clipping=0.5")

// probe lets a test choose the gradients: its loss is w·x, for a parameter w that starts as two ones.
var probe = job{define: func(b *nn.Builder, _ int) {
	b.Output("loss", b.Total(b.Mul(b.Param("w", nn.Constant(1), 2), b.Input("x", ir.F32, 1, 2))))
}}

// gradient is the batch that gives a probe this gradient.
func gradient(first, second float64) runtime.Tensors {
	return runtime.Tensors{"x": ir.TensorOf(ir.TypeOf(ir.F32, 1, 2), first, second)}
}

func (r rank) probeWeights() []float64  { return must(r.Parameter(r.ctx, "w")).Floats() }
func (r rank) probeGradient() []float64 { return must(r.Gradient(r.ctx, "w")).Floats() }

// tower is a stack of equal layers, whose weights are far larger than its activations.
var tower = job{
	define: func(b *nn.Builder, batch int) {
		x := b.Input("x", ir.F32, batch, towerWidth)
		for i := range towerLayers {
			x = b.Op(ir.OpTanh, b.Linear(fmt.Sprint("layers.", i), x, towerWidth, nn.NoBias()))
		}
		b.Output("loss", b.Total(b.Mul(x, x)))
	},
}

const (
	towerLayers = 32
	towerWidth  = 32
	towerLayer  = towerWidth * towerWidth
	towerSize   = towerLayers * towerLayer
)
