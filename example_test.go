package dscc_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"os"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/ir/onnx"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

var number = ir.TypeOf(ir.F32, 1, 1)

// compileLine compiles y = ax + b for one point at a time, with SGD and any other config keys.
func compileLine(ranks int, loss passes.Loss, set ...string) *dscc.Program {
	model, err := nn.Build(0, func(b *nn.Builder) {
		b.Output("y", b.Linear("line", b.Input("x", ir.F32, number.Shape...), 1))
	})
	if err != nil {
		log.Fatal(err)
	}
	program, err := dscc.Compile(model, dscc.Job{
		Ranks: ranks, Loss: loss, Set: append(set, "optimizer.type=SGD", "optimizer.params.lr=0.25"),
	})
	if err != nil {
		log.Fatal(err)
	}
	return program
}

// point is a micro-batch on the line y = 2x + 1.
func point(x int) runtime.Tensors {
	return runtime.Tensors{"x": ir.TensorOf(number, x), "labels": ir.TensorOf(number, 2*x+1)}
}

// printLine is for every rank to call, since sharded weights must be gathered.
func printLine(ctx context.Context, engine *runtime.Engine) error {
	weights, err := engine.Weights(ctx)
	if err == nil && engine.Rank() == 0 {
		fmt.Printf("after %d steps, y = %.3fx + %.3f\n", engine.Progress().Steps, weights["line.weight"].Float(0), weights["line.bias"].Float(0))
	}
	return err
}

// DeepSpeed's calling pattern: Step follows every micro-batch, and updates after every second one here.
// Two ranks fit a line under ZeRO-2, and each sees two of its points.
func ExampleProgram_Run() {
	program := compileLine(2, passes.MSE, "gradient_accumulation_steps=2", "zero_optimization.stage=2")
	defer program.Close()

	err := program.Run(context.Background(), dscc.RunOptions{}, func(ctx context.Context, engine *runtime.Engine) error {
		for micro := range 200 {
			if _, err := engine.Forward(ctx, point(engine.Rank()-micro%2)); err != nil {
				return err
			}
			if err := engine.Backward(ctx); err != nil {
				return err
			}
			if _, err := engine.Step(ctx); err != nil {
				return err
			}
		}
		return printLine(ctx, engine)
	})
	if err != nil {
		fmt.Println(err)
	}
	// Output: after 100 steps, y = 2.000x + 1.000
}

// Paddle's calling pattern: backward passes that do not communicate, one fused reduction, and one Step.
func ExampleProgram_Run_noSync() {
	program := compileLine(2, passes.MSE, "gradient_accumulation_steps=2")
	defer program.Close()

	err := program.Run(context.Background(), dscc.RunOptions{}, func(ctx context.Context, engine *runtime.Engine) error {
		accumulate := func() error {
			for micro := range 2 {
				if _, err := engine.Forward(ctx, point(engine.Rank()-micro)); err != nil {
					return err
				}
				if err := engine.Backward(ctx); err != nil {
					return err
				}
			}
			return nil
		}
		for range 100 {
			if err := engine.NoSync(accumulate); err != nil {
				return err
			}
			if err := engine.AllReduceGradients(ctx); err != nil {
				return err
			}
			if _, err := engine.Step(ctx); err != nil {
				return err
			}
		}
		return printLine(ctx, engine)
	})
	if err != nil {
		fmt.Println(err)
	}
	// Output: after 100 steps, y = 2.000x + 1.000
}

// The loss, log cosh(y - label), is computed in Go, and the engine gets only its gradient.
func ExampleProgram_Run_backwardFrom() {
	program := compileLine(2, passes.OutputGradient)
	defer program.Close()

	err := program.Run(context.Background(), dscc.RunOptions{}, func(ctx context.Context, engine *runtime.Engine) error {
		batch := point(2*engine.Rank() - 1)
		for range 100 {
			if _, err := engine.Forward(ctx, batch); err != nil {
				return err
			}
			y, err := engine.Output("y")
			if err != nil {
				return err
			}
			slope := math.Tanh(y.Float(0) - batch["labels"].Float(0))
			if err := engine.BackwardFrom(ctx, ir.TensorOf(y.Type, slope)); err != nil {
				return err
			}
			if _, err := engine.Step(ctx); err != nil {
				return err
			}
		}
		return printLine(ctx, engine)
	})
	if err != nil {
		fmt.Println(err)
	}
	// Output: after 100 steps, y = 2.000x + 1.000
}

// Two ranks under ZeRO-2 save a checkpoint, and one rank goes on from it.
func ExampleProgram_Run_checkpoint() {
	dir, err := os.MkdirTemp("", "dscc")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)

	trainTo := func(ctx context.Context, engine *runtime.Engine, steps int) error {
		for micro := engine.Rank(); engine.Progress().Steps < steps; micro++ {
			if _, err := engine.Forward(ctx, point(2*(micro%2)-1)); err != nil {
				return err
			}
			if err := engine.Backward(ctx); err != nil {
				return err
			}
			if _, err := engine.Step(ctx); err != nil {
				return err
			}
		}
		return printLine(ctx, engine)
	}
	begin := func(ctx context.Context, engine *runtime.Engine) error {
		if err := trainTo(ctx, engine, 3); err != nil {
			return err
		}
		_, err := engine.SaveCheckpoint(ctx, dir, runtime.CheckpointOptions{})
		return err
	}
	resume := func(ctx context.Context, engine *runtime.Engine) error {
		if _, err := engine.Resume(ctx, dir); err != nil {
			return err
		}
		return trainTo(ctx, engine, 4)
	}

	sharded := compileLine(2, passes.MSE, "train_batch_size=2", "zero_optimization.stage=2")
	defer sharded.Close()
	single := compileLine(1, passes.MSE, "train_batch_size=2")
	defer single.Close()
	ctx := context.Background()
	if err := errors.Join(sharded.Run(ctx, dscc.RunOptions{}, begin), single.Run(ctx, dscc.RunOptions{}, resume)); err != nil {
		fmt.Println(err)
	}
	// Output:
	// after 3 steps, y = 1.709x + 0.879
	// after 4 steps, y = 1.854x + 0.940
}

// An imported classifier of digits gets a loss that Job.Loss does not offer: cross-entropy, plus a penalty on large logits.
func ExampleCompile_customLoss() {
	const batch = 32
	imported, err := onnx.Load("testdata/models/mlp.onnx", onnx.Options{MicroBatch: batch})
	if err != nil {
		log.Fatal(err)
	}
	model, err := nn.Extend(imported, 0, func(b *nn.Builder, base nn.Base) {
		logits := base.Output("linear_2")
		penalty := b.Reshape(b.Mean(b.Mul(logits, logits), 0, 1))
		b.Output("loss", b.Add(b.CrossEntropyLoss(logits, b.Input("labels", ir.I64, batch)), b.Scale(penalty, 0.01)))
	})
	if err != nil {
		log.Fatal(err)
	}
	program, err := dscc.Compile(model, dscc.Job{Ranks: 2})
	if err != nil {
		log.Fatal(err)
	}
	defer program.Close()
	digits, err := data.Open("testdata/data/digits.safetensors")
	if err != nil {
		log.Fatal(err)
	}
	defer digits.Close()

	_, err = program.Train(context.Background(), digits, dscc.TrainOptions{Steps: 61, NoShuffle: true, OnStep: func(s dscc.Step) error {
		if s.Step%30 == 1 {
			fmt.Printf("step %d: loss %.2f\n", s.Step, s.Loss)
		}
		return nil
	}})
	if err != nil {
		fmt.Println(err)
	}
	// Output:
	// step 1: loss 2.31
	// step 31: loss 1.88
	// step 61: loss 0.95
}
