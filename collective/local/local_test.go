package local_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/testing/conformance"
	"github.com/dscc-dev/dscc/ir"
)

func newGroup(t *testing.T, ranks int, o local.Options) []collective.Group {
	members := local.New(ranks, o)
	t.Cleanup(func() {
		for _, m := range members {
			_ = m.Close()
		}
	})
	return members
}

func allReduce(buffers ...[]byte) *collective.Call {
	return &collective.Call{Kind: collective.AllReduce, DType: ir.F32, In: buffers}
}

func start(t *testing.T, g collective.Group, call *collective.Call) collective.Handle {
	t.Helper()
	h, err := g.Start(call)
	if err != nil {
		t.Error(err)
	}
	return h
}

func wait(t *testing.T, g collective.Group, h collective.Handle) {
	t.Helper()
	if err := g.Wait(t.Context(), h); err != nil {
		t.Error(err)
	}
}

func subgroup(t *testing.T, g collective.Group, ranks ...int) collective.Group {
	t.Helper()
	sub, err := g.Subgroup(ranks)
	if err != nil {
		t.Fatal(err)
	}
	return sub
}

func wantError(t *testing.T, err, kind error, phrase string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), phrase) {
		t.Errorf("want an error (%v) that says %q, got %v", kind, phrase, err)
	}
}

func wantFloats(t *testing.T, got *ir.Tensor, want ...float32) {
	t.Helper()
	if !got.Equal(floats(want...)) {
		t.Errorf("got %v, want %v", got.Floats(), want)
	}
}

func floats(values ...float32) *ir.Tensor {
	return ir.TensorOf(ir.TypeOf(ir.F32, len(values)), values...)
}

func TestSumsInRankOrderWhateverTheBuckets(t *testing.T) {
	const ranks, n = 4, 40_003
	random, want := rand.New(rand.NewPCG(1, 2)), make([]float32, n)
	terms := make([][]float32, ranks)
	for rank := range terms {
		for i := range n {
			x := float32(math.Ldexp(random.NormFloat64(), random.IntN(20))) // so that order shows
			terms[rank], want[i] = append(terms[rank], x), want[i]+x
		}
	}
	for _, bucket := range []int{97, 20_000, n} {
		for _, o := range []local.Options{{}, {Background: true, Spin: 10 * time.Microsecond}} {
			var done sync.WaitGroup
			for rank, g := range newGroup(t, ranks, o) {
				done.Go(func() {
					defer func() { _ = g.Close() }() // leaving early must not fail the ranks still waiting
					mine := floats(terms[rank]...)
					var handles []collective.Handle
					for part := range slices.Chunk(mine.Data, 4*bucket) {
						handles = append(handles, start(t, g, allReduce(part[:4], nil, part[4:])))
					}
					if rank%2 == 1 {
						slices.Reverse(handles)
					}
					for _, h := range handles {
						wait(t, g, h)
					}
					if !mine.Equal(floats(want...)) {
						t.Errorf("buckets of %d, %+v: rank %d does not have the sum in rank order", bucket, o, rank)
					}
				})
			}
			done.Wait()
		}
	}
}

func TestBackgroundReducesBeforeAnyoneWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, a, b := newGroup(t, 2, local.Options{Background: true}), floats(1, 2), floats(10, 20)
		start(t, g[0], allReduce(a.Data))
		start(t, g[1], allReduce(b.Data))
		synctest.Wait()
		if want := floats(11, 22); !a.Equal(want) || !b.Equal(want) {
			t.Errorf("got %v and %v", a.Floats(), b.Floats())
		}
	})
}

func TestOneRankFreesTheOthers(t *testing.T) {
	for phrase, stop := range map[string]func(collective.Group, context.CancelFunc){
		"by rank 2: disk full":            func(g collective.Group, _ context.CancelFunc) { g.Abort(errFull) },
		"by rank 2: it has left":          func(g collective.Group, _ context.CancelFunc) { _ = g.Close() },
		"which ranks [2] had not started": func(_ collective.Group, cancel context.CancelFunc) { cancel() },
	} {
		synctest.Test(t, func(t *testing.T) {
			g := newGroup(t, 3, local.Options{Background: true})
			impatient, cancel := context.WithCancel(t.Context())
			defer cancel()
			errs := make(chan error)
			for rank, ctx := range []context.Context{impatient, t.Context()} {
				go func() { errs <- g[rank].Wait(ctx, start(t, g[rank], allReduce(floats(1).Data))) }()
			}
			synctest.Wait()
			stop(g[2], cancel)
			for range 2 {
				wantError(t, <-errs, collective.ErrAborted, phrase)
			}
		})
	}
}

func TestAbortOutlastsTheChunkInProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var chunks atomic.Int32
		var aborted atomic.Bool
		proceed := make(chan struct{})
		g := newGroup(t, 2, local.Options{Background: true, Add: func(ir.DType, []byte, []byte) {
			chunks.Add(1)
			<-proceed
		}})
		start(t, g[0], allReduce(make([]byte, 1<<20)))
		start(t, g[1], allReduce(make([]byte, 1<<20)))
		synctest.Wait()
		go func() {
			g[1].Abort(errors.New("stop"))
			aborted.Store(true)
		}()
		synctest.Wait()
		if aborted.Load() {
			t.Error("Abort returned while the rank's memory was in use")
		}
		close(proceed)
		synctest.Wait()
		if !aborted.Load() || chunks.Load() != 1 {
			t.Errorf("aborted: %v, after %d chunks; want true, after 1", aborted.Load(), chunks.Load())
		}
	})
}

func TestWaitingTwiceIsAnError(t *testing.T) {
	g := newGroup(t, 1, local.Options{})[0]
	h := start(t, g, allReduce(floats(1).Data))
	if first, second := g.Wait(t.Context(), h), g.Wait(t.Context(), h); first != nil || second == nil {
		t.Errorf("got %v, then %v", first, second)
	}
}

func TestBarrierWaitsForEveryRank(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGroup(t, 3, local.Options{})
		var passed atomic.Int32
		for rank, want := range []int32{0, 0, 3} {
			go func() {
				wait(t, g[rank], start(t, g[rank], &collective.Call{}))
				passed.Add(1)
			}()
			synctest.Wait()
			if got := passed.Load(); got != want {
				t.Errorf("%d ranks passed when %d had arrived", got, rank+1)
			}
		}
	})
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	g, random := newGroup(t, 3, local.Options{Background: true}), rand.New(rand.NewPCG(5, 6))
	pair := []collective.Group{subgroup(t, g[2], 2, 0), subgroup(t, g[0], 2, 0)}
	for dtype, members := range map[ir.DType][]collective.Group{ir.F32: g, ir.BF16: pair, ir.E4M3: g} {
		for _, kind := range conformance.Kinds {
			calls, handles := conformance.RandomCalls(random, conformance.Rough, kind, dtype, len(members), 20_000, 1), make([]collective.Handle, len(members))
			allocs := testing.AllocsPerRun(10, func() {
				for rank, m := range members {
					handles[rank] = start(t, m, &calls[rank])
				}
				for rank, m := range members {
					wait(t, m, handles[rank])
				}
			})
			if allocs != 0 {
				t.Errorf("%s of %v among %d allocates %v times", kind, dtype, len(members), allocs)
			}
		}
	}
}

func Example() {
	ranks := local.New(2, local.Options{})
	values := []*ir.Tensor{floats(1, 2), floats(10, 20)}
	var done sync.WaitGroup
	for rank, g := range ranks {
		done.Go(func() {
			h, err := g.Start(allReduce(values[rank].Data))
			if err = errors.Join(err, g.Wait(context.Background(), h), g.Close()); err != nil {
				fmt.Println(err)
			}
		})
	}
	done.Wait()
	fmt.Println(values[0].Floats(), values[1].Floats())
	// Output: [11 22] [11 22]
}
