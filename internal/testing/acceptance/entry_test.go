package acceptance

import (
	"context"
	"errors"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// The second entry point has an input of its own, a larger one, and alone uses @b.
const twoEntries = `dscc 2
input @x : f32[1,1]
output @loss : f32[]
input @z entry "wide" : f32[1,3]
output @loss entry "wide" : f32[]
param @a : f32[] = 2
param @b : f32[] = 5

func @model {
  %x = load input @x
  %a = load param @a
  %y = mul %x, %a
  %loss = reshape %y : f32[]
  store output @loss %loss
}

func @model entry "wide" {
  %z = load input @z
  %a = load param @a
  %b = load param @b
  %ab = mul %a, %b
  %y = mul %z, %ab
  %sum = reduce_sum %y axes=[1]
  %loss = reshape %sum : f32[]
  store output @loss %loss
}
`

func TestEntryPointsTrainOneState(t *testing.T) {
	t.Parallel()
	for _, stage := range []string{"0", "1", "2", "3"} {
		m, err := ir.Parse(twoEntries)
		if err != nil {
			t.Fatal(err)
		}
		p, err := dscc.Compile(m, dscc.Job{Ranks: 2, Set: []string{
			"gradient_accumulation_steps=2", "optimizer.type=SGD", "optimizer.params.lr=1", "zero_optimization.stage=" + stage,
		}})
		if err != nil {
			t.Fatal(err)
		}
		err = p.Run(t.Context(), dscc.RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
			r := float64(e.Rank())
			pass := func(entry, input string, values ...float64) error {
				err := e.SetEntry(entry)
				if err == nil {
					_, err = e.Forward(ctx, runtime.Tensors{input: ir.TensorOf(ir.TypeOf(ir.F32, 1, len(values)), values...)})
				}
				return errors.Join(err, e.Backward(ctx))
			}
			// The last pass must reduce what the first gave @b. The mean over four passes of ∂a is (5·3 + 5·7 + 1 + 5)/4, and of ∂b (2·3 + 2·7)/4.
			if err := errors.Join(pass("wide", "z", 1, 1, 1+4*r), pass("", "x", 1+4*r)); err != nil {
				return err
			} else if _, err := e.Step(ctx); err != nil {
				return err
			}
			w, err := e.Weights(ctx)
			if err == nil && (w["a"].Float(0) != -12 || w["b"].Float(0) != 0) {
				t.Errorf("stage %s, rank %d: a is %v and b is %v", stage, e.Rank(), w["a"].Float(0), w["b"].Float(0))
			}
			if !errors.Is(e.SetEntry("narrow"), dscc.ErrBadInput) {
				t.Error("an unknown entry point was taken")
			}
			return err
		})
		if err := errors.Join(err, p.Close()); err != nil {
			t.Fatal(err)
		}
	}
}
