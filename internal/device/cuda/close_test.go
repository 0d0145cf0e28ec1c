//go:build cuda

package cuda_test

import (
	"context"
	"errors"
	goruntime "runtime"
	"sync"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/runtime"
)

// Under cudasim these also show that all is freed in the end, and nothing beside another rank's collective.
func TestClosingWaitsForNoRankOfTheProcess(t *testing.T) {
	for name, settings := range map[string]string{"one communicator": "", "several": "pipeline.stages=2"} {
		p := perceptron(t, 2, dscc.Job{Ranks: 2}, settings+" dscc.collective_timeout=20")
		t.Run("in turn, with "+name, func(t *testing.T) {
			t.Setenv("CUDASIM_FAIL", "ncclCommAbort") // nothing has gone wrong
			groups, engines := local.New(2, local.Options{}), make([]*runtime.Engine, 2)
			var ranks sync.WaitGroup
			for rank, group := range groups {
				ranks.Go(func() {
					engines[rank] = must(p.OpenEngine(t.Context(), group, dscc.RunOptions{}))
					if err := step(t.Context(), engines[rank]); err != nil {
						t.Error(err)
					}
				})
			}
			ranks.Wait()
			closed := errors.Join(engines[1].Close(), groups[1].Close())
			if err := errors.Join(closed, engines[0].Close(), groups[0].Close()); err != nil {
				t.Error(err)
			}
		})
		t.Run("before a failure is told, with "+name, func(t *testing.T) {
			errFull := errors.New("disk full")
			opened := make(chan struct{}) // or else rank 1's failure might end the opening of rank 0's engine
			err := runtime.RunRanks(t.Context(), local.New(2, local.Options{}), func(ctx context.Context, group collective.Group) error {
				e := must(p.OpenEngine(ctx, group, dscc.RunOptions{}))
				defer e.Close()
				if e.Rank() == 1 {
					<-opened
					return errFull
				}
				close(opened)
				return step(ctx, e)
			})
			wantError(t, err, errFull, "disk full")
		})
	}
}

// Goexit unwinds as a panic does.
func TestARankThatNeverReturnsStopsTheOthers(t *testing.T) {
	err := perceptron(t, 2, dscc.Job{Ranks: 2}, "dscc.collective_timeout=20").Run(t.Context(), dscc.RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
		if e.Rank() == 1 {
			goruntime.Goexit()
		}
		return step(ctx, e)
	})
	wantError(t, err, collective.ErrAborted, "rank 1", "panicked")
}
