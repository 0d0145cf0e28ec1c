package acceptance

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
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

// onTwoEntries runs body on two ranks, with SGD at a rate of 1. Its forward runs a pass at an entry point.
func onTwoEntries(t *testing.T, text string, job dscc.Job, body func(ctx context.Context, e *runtime.Engine, forward func(entry string, values ...float64) error) error) {
	t.Helper()
	m, err := ir.Parse(text)
	if err != nil {
		t.Fatal(err)
	}
	job.Ranks, job.Set = 2, append(job.Set, "gradient_accumulation_steps=2", "optimizer.type=SGD", "optimizer.params.lr=1")
	p, err := dscc.Compile(m, job)
	if err != nil {
		t.Fatal(err)
	}
	err = p.Run(t.Context(), dscc.RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
		return body(ctx, e, func(entry string, values ...float64) error {
			err := e.SetEntry(entry)
			if err == nil {
				_, err = e.Forward(ctx, runtime.Tensors{e.Inputs()[0].Name: ir.TensorOf(ir.TypeOf(ir.F32, 1, len(values)), values...)})
			}
			return err
		})
	})
	if err := errors.Join(err, p.Close()); err != nil {
		t.Fatalf("%v: %v", job.Set, err)
	}
}

// The passes' losses are 3ab and 7ab at the wide entry point, and a and 5a at the main one. So the mean of ∂a is 14, and of ∂b 5.
func TestEntryPointsTrainOneState(t *testing.T) {
	t.Parallel()
	for _, set := range []string{
		"zero_optimization.stage=0", "zero_optimization.stage=1", "zero_optimization.stage=2", "zero_optimization.stage=3",
		"dscc.sharding_strategy=FULL_SHARD", "dscc.sharding_strategy=SHARD_GRAD_OP", "dscc.reproducible=true",
	} {
		for _, order := range [][]string{{"wide", ""}, {"", "wide"}} {
			onTwoEntries(t, twoEntries, dscc.Job{Set: []string{set}}, func(ctx context.Context, e *runtime.Engine, forward func(string, ...float64) error) error {
				own := 1 + 4*float64(e.Rank())
				for _, entry := range order {
					if err := errors.Join(forward(entry, map[string][]float64{"": {own}, "wide": {1, 1, own}}[entry]...), e.Backward(ctx)); err != nil {
						return err
					}
				}
				if _, err := e.Step(ctx); err != nil {
					return err
				}
				w, err := e.Weights(ctx)
				if err == nil && (w["a"].Float(0) != -12 || w["b"].Float(0) != 0) {
					t.Errorf("%s, in the order %q: a is %v and b is %v", set, order, w["a"].Float(0), w["b"].Float(0))
				}
				return err
			})
		}
	}
}

func TestEachEntryPointHasItsOwnOutputs(t *testing.T) {
	t.Parallel()
	at := strings.Index(twoEntries, `func @model entry`)
	text := strings.Replace(twoEntries[:at], `@loss entry`, `@total entry`, 1) + strings.Replace(twoEntries[at:], "output @loss", "output @total", 1)
	onTwoEntries(t, text, dscc.Job{Loss: passes.OutputGradient}, func(ctx context.Context, e *runtime.Engine, forward func(string, ...float64) error) error {
		if err := forward("wide", 1, 1, 1); err != nil {
			return err
		}
		if total, err := e.Output("total"); err != nil || total.Float(0) != 30 {
			t.Errorf("its own output is %v: %v", total, err)
		}
		if _, err := e.Output("loss"); !errors.Is(err, dscc.ErrBadInput) {
			t.Errorf("the main entry point's output: %v", err)
		}
		if !errors.Is(e.SetEntry("narrow"), dscc.ErrBadInput) {
			t.Error("an unknown entry point was taken")
		}
		return e.BackwardFrom(ctx, ir.TensorOf(ir.TypeOf(ir.F32), 1))
	})
}

func TestOnlyAnEntryPointThatSaysSoIsALength(t *testing.T) {
	t.Parallel()
	shorter := strings.NewReplacer("@z", "@x", "f32[1,1]", "f32[1,4]", "%y = mul %x, %a", "%terms = mul %x, %a\n%y = reduce_sum %terms axes=[1]").Replace(twoEntries)
	for property, want := range map[string]int{"": 0, "length 3": 3} {
		text := strings.Replace(shorter, `entry "wide" {`, `entry "wide" `+property+" {", 1)
		onTwoEntries(t, text, dscc.Job{}, func(_ context.Context, e *runtime.Engine, _ func(string, ...float64) error) error {
			if got := e.SetLength(2); got != want {
				t.Errorf("with %q, the length is %d", property, got)
			}
			return nil
		})
	}
}
