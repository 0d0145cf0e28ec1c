//go:build cuda

package cuda_test

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/runtime"
)

// firstRun turns the comparison of kernels on, with an empty cache, and gives a job whose notices go to said.
func firstRun(t *testing.T, ranks int, said *[]string) dscc.Job {
	needsStandIn(t)
	t.Setenv("DSCC_KERNEL_CHECK", "")
	t.Setenv("DSCC_CACHE", t.TempDir())
	return dscc.Job{Ranks: ranks, Warn: func(message string) { *said = append(*said, message) }}
}

func neverStarts(t *testing.T) func(context.Context, *runtime.Engine) error {
	return func(context.Context, *runtime.Engine) error {
		t.Error("a rank has started")
		return nil
	}
}

func TestAWrongKernelStopsEveryRank(t *testing.T) {
	p := perceptron(t, 2, firstRun(t, 2, new([]string)), "pipeline.stages=2")
	t.Setenv("CUDASIM_KERNEL", "wrong:matmul_0") // which only the first stage has
	phrases := []string{`kernel matmul_0 of parameter "0.weight" is wrong: element [0,`, "on the GPU and", "dscc doctor"}
	wantError(t, p.Run(t.Context(), dscc.RunOptions{}, neverStarts(t)), nil, phrases...)

	// The verdict stands although the kernel is now right, and it reaches ranks that only their group joins.
	t.Setenv("CUDASIM_KERNEL", "")
	var ranks sync.WaitGroup
	for _, group := range local.New(2, local.Options{}) {
		ranks.Go(func() {
			_, err := p.OpenEngine(t.Context(), group, dscc.RunOptions{})
			wantError(t, err, nil, append(phrases[:3:3], "an earlier run")...)
		})
	}
	ranks.Wait()
}

func TestKernelsAreComparedOnce(t *testing.T) {
	var said []string
	p := perceptron(t, 2, firstRun(t, 2, &said), "")
	weights := func() (w dscc.Weights) {
		said = nil
		err := p.Run(t.Context(), dscc.RunOptions{KeepInitialWeights: true}, func(ctx context.Context, e *runtime.Engine) error {
			if err := step(ctx, e); err != nil {
				return err
			}
			own, err := e.Weights(ctx)
			if e.Rank() == 0 {
				w = own
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
		return w
	}
	compares := func() bool {
		return slices.ContainsFunc(said, func(message string) bool { return strings.HasPrefix(message, "comparing") })
	}
	first := weights()
	if !compares() {
		t.Errorf("the first run says %q", said)
	}
	for name, w := range weights() {
		if !w.Equal(first[name]) {
			t.Errorf("the comparison leaves something in the arena that changes %s", name)
		}
	}
	if compares() {
		t.Errorf("the second run says %q", said)
	}
	t.Setenv("CUDASIM_KERNEL", "wrong:*") // no kernel is launched before the engine opens
	if err := p.Run(t.Context(), dscc.RunOptions{KeepInitialWeights: true}, func(context.Context, *runtime.Engine) error { return nil }); err != nil {
		t.Error(err)
	}
}
