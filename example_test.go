package dscc_test

import (
	"context"
	"fmt"
	"log"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// Two ranks fit y = 2x + 1 with a training loop of their own. Each sees one point, which alone
// would not decide the line.
func ExampleProgram_Run() {
	point := ir.TypeOf(ir.F32, 1, 1)
	model, err := nn.Build(0, func(b *nn.Builder) {
		b.Output("y", b.Linear("line", b.Input("x", ir.F32, point.Shape...), 1))
	})
	if err != nil {
		log.Fatal(err)
	}
	program, err := dscc.Compile(model, dscc.Job{
		Ranks: 2, Loss: passes.MSE, Set: []string{"optimizer.type=SGD", "optimizer.params.lr=0.4"},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer program.Close()

	err = program.Run(context.Background(), dscc.RunOptions{}, func(ctx context.Context, engine *runtime.Engine) error {
		x := float32(engine.Rank())
		batch := runtime.Tensors{"x": ir.TensorOf(point, x), "labels": ir.TensorOf(point, 2*x+1)}
		for range 100 {
			if _, err := engine.Forward(ctx, batch); err != nil {
				return err
			}
			if err := engine.Backward(ctx); err != nil {
				return err
			}
			if _, err := engine.Step(ctx); err != nil {
				return err
			}
		}
		weights, err := engine.Weights(ctx)
		if err == nil && engine.Rank() == 0 {
			fmt.Printf("y = %.3fx + %.3f\n", weights["line.weight"].Float(0), weights["line.bias"].Float(0))
		}
		return err
	})
	if err != nil {
		fmt.Println(err)
	}
	// Output: y = 2.000x + 1.000
}
