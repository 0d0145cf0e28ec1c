package local_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/testing/conformance"
	"github.com/dscc-dev/dscc/ir"
)

func TestConformance(t *testing.T) {
	for ranks := 1; ranks <= 6; ranks++ {
		t.Run(fmt.Sprint(ranks, " ranks"), func(t *testing.T) {
			conformance.Run(t, conformance.Transport{
				Ranks: ranks, Programs: 15, Detaches: true,
				Open: func(*testing.T) []collective.Group { return local.New(ranks, local.Options{Background: ranks%2 == 0}) },
			})
		})
	}
}

func TestAbortAtAnyMomentFreesEveryBuffer(t *testing.T) {
	for seed := range uint64(50) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			g := newGroup(t, 3, local.Options{Background: seed%2 == 0, Add: func(_ ir.DType, dst, _ []byte) {
				time.Sleep(10 * time.Microsecond)
				dst[0] = 1
			}})
			var done sync.WaitGroup
			buffers := make([][]byte, len(g))
			for rank, m := range g {
				buffers[rank] = make([]byte, 300_000)
				done.Go(func() {
					var err error
					for h := collective.Handle(0); err == nil; {
						if h, err = m.Start(allReduce(buffers[rank])); err == nil {
							err = m.Wait(t.Context(), h)
						}
					}
					wantError(t, err, collective.ErrAborted, errFull.Error())
					clear(buffers[rank])
				})
			}
			time.Sleep(time.Duration(random.IntN(200)) * time.Microsecond)
			g[random.IntN(len(g))].Abort(errFull)
			done.Wait()
			time.Sleep(time.Second)
			if slices.Max(slices.Concat(buffers...)) != 0 {
				t.Errorf("seed %d: a buffer was written after its rank had its error", seed)
			}
		})
	}
}
