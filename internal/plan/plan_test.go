package plan

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/testing/fixture"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// recorder notes the size of each collective that passes through it.
type recorder struct {
	collective.Group
	sizes []int
}

func (r *recorder) Start(call *collective.Call) (collective.Handle, error) {
	r.sizes = append(r.sizes, len(slices.Concat(call.In...)))
	return r.Group.Start(call)
}

func (r *recorder) take() (sizes []int) {
	sizes, r.sizes = r.sizes, nil
	return sizes
}

func TestOnlyTheLastMicroBatchReducesGradients(t *testing.T) {
	// The gradients of the three layers, weight and bias together, in the order backward finishes them.
	const last, middle, first = 4 * (100 + 1) * 10, 4 * (128 + 1) * 100, 4 * (64 + 1) * 128
	var previous driver.Weights
	for capBytes, want := range map[int][]int{
		1 << 20:       {last + middle + first},
		last + middle: {last + middle, first},
		1:             {4 * 10, 4 * 100, 4 * 128, 4 * 1000, 4 * 64 * 128, 4 * 128 * 100},
	} {
		megabytes := strconv.FormatFloat(float64(capBytes)/(1<<20), 'g', -1, 64)
		p := fixture.MLP(t, "gradient_accumulation_steps=4", "dscc.bucket_cap_mb="+megabytes)
		plan, err := Of(p)
		check(t, err)
		set, err := fixture.Data(t, "digits").Bind(p.Inputs())
		check(t, err)
		var weights driver.Weights
		check(t, runtime.RunRanks(t.Context(), local.New(2, local.Options{}), func(ctx context.Context, g collective.Group) error {
			group := &recorder{Group: g}
			engine, err := p.OpenEngine(ctx, group, driver.RunOptions{})
			if err != nil {
				return err
			}
			defer engine.Close()
			group.take() // loading broadcasts the weights
			loader, err := set.Loader(p.Settings(), g.Rank(), data.Order{})
			for i := 0; i < 8 && err == nil; i++ {
				_, forwardErr := engine.Forward(ctx, loader)
				inForward, backwardErr := group.take(), engine.Backward(ctx)
				inBackward := group.take()
				result, stepErr := engine.Step(ctx)
				err = errors.Join(forwardErr, backwardErr, stepErr)

				got, expected := [][]int{inForward, slices.Sorted(slices.Values(inBackward)), group.take()}, make([][]int, 3)
				var traffic runtime.Traffic
				if i%4 == 3 { // the update sums the loss, the count of labels, and the two counts of accuracy
					expected, traffic = [][]int{nil, slices.Sorted(slices.Values(want)), {16}}, plan.Collectives
				}
				if diff := cmp.Diff(expected, got) + cmp.Diff(traffic, result.Traffic); diff != "" {
					t.Errorf("cap %d, micro-batch %d: in Forward, Backward and Step:\n%s", capBytes, i, diff)
				}
			}
			if err == nil && g.Rank() == 1 {
				weights, err = engine.Weights(ctx)
			}
			return err
		}))
		planned := runtime.Count{Calls: len(want) + 1, Bytes: last + middle + first + 16}
		if plan.Collectives[collective.AllReduce] != planned || len(plan.Buckets) != len(want) {
			t.Errorf("cap %d: the plan has %v in the buckets %v; want %v", capBytes, plan.Collectives, plan.Buckets, planned)
		}
		if previous != nil && !cmp.Equal(previous, weights) {
			t.Errorf("cap %d: the buckets change the bits", capBytes)
		}
		previous = weights
	}
}
