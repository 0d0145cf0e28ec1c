package local_test

import (
	"errors"
	"testing"
	"testing/synctest"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/ir"
)

var errFull = errors.New("disk full")

// wantWorking checks that the ranks are one group, in that order.
func wantWorking(t *testing.T, members ...collective.Group) {
	t.Helper()
	handles, wholes, want := make([]collective.Handle, len(members)), make([]*ir.Tensor, len(members)), []float32{}
	for rank, m := range members {
		if m.Rank() != rank || m.Size() != len(members) {
			t.Errorf("rank %d of %d calls itself %d of %d", rank, len(members), m.Rank(), m.Size())
		}
		wholes[rank], want = ir.NewTensor(ir.TypeOf(ir.F32, len(members))), append(want, float32(1+rank))
		handles[rank] = start(t, m, &collective.Call{
			Kind: collective.AllGather, DType: ir.F32, In: [][]byte{floats(want[rank]).Data}, Out: [][]byte{wholes[rank].Data},
		})
	}
	for rank, m := range members {
		wait(t, m, handles[rank])
		wantFloats(t, wholes[rank], want...)
	}
}

func barrier(t *testing.T, g collective.Group) error {
	return g.Wait(t.Context(), start(t, g, &collective.Call{}))
}

func TestSubgroupsNest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGroup(t, 4, local.Options{})
		a, b, c := subgroup(t, g[3], 3, 0, 1), subgroup(t, g[0], 3, 0, 1), subgroup(t, g[1], 3, 0, 1)
		inner := subgroup(t, c, 2, 0)
		wantWorking(t, a, b, c)
		wantWorking(t, inner, subgroup(t, a, 2, 0))
		_ = g[3].Close()
		wantError(t, barrier(t, inner), collective.ErrAborted, "by rank 3: it has left")
	})
}

func TestEqualListsMakeSeparateGroups(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGroup(t, 2, local.Options{})
		first, second := subgroup(t, g[0], 0, 1), subgroup(t, g[0], 0, 1)
		_ = first.Close()
		wantError(t, barrier(t, subgroup(t, g[1], 0, 1)), collective.ErrAborted, "by rank 0: it has left")
		wantWorking(t, second, subgroup(t, g[1], 0, 1))
		wantWorking(t, g...)
	})
}

func TestAbortReachesEveryGroup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, errs := newGroup(t, 4, local.Options{}), make(chan error)
		for _, m := range []collective.Group{g[0], subgroup(t, g[1], 0, 1)} {
			go func() { errs <- barrier(t, m) }()
		}
		synctest.Wait()
		subgroup(t, g[3], 2, 3).Abort(errFull)
		for range 2 {
			wantError(t, <-errs, errFull, "by rank 3")
		}
	})
}

func TestLeavingFailsOnlyWhatTheRankNeverStarted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, x := newGroup(t, 3, local.Options{}), []*ir.Tensor{floats(1), floats(10), floats(100)}
		early := subgroup(t, g[1], 1, 0)
		start(t, g[0], allReduce(x[0].Data))
		_ = g[0].Close()
		x[0].SetFloat(0, -5)

		h1, doomed, h2 := start(t, g[1], allReduce(x[1].Data)), start(t, g[1], allReduce()), start(t, g[2], allReduce(x[2].Data))
		pair := []collective.Group{subgroup(t, g[1], 1, 2), subgroup(t, g[2], 1, 2)}
		late := subgroup(t, g[2], 0, 2)
		for _, err := range []error{g[1].Wait(t.Context(), doomed), barrier(t, early), barrier(t, late)} {
			wantError(t, err, collective.ErrAborted, "by rank 0: it has left")
		}
		wantFloats(t, x[1], 111) // before its Wait, as the error has given the memory back
		wait(t, g[1], h1)
		wait(t, g[2], h2)
		wantFloats(t, x[0], -5)
		wantFloats(t, x[2], 111)
		wantWorking(t, pair...)
	})
}

func TestClosedMemberRefusesWorkAndHarmsNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGroup(t, 3, local.Options{Background: true})
		sub := subgroup(t, g[0], 0, 1)
		h := start(t, sub, allReduce())
		_, _ = g[0].Close(), g[0].Close()
		_, started := sub.Start(allReduce())
		_, split := g[0].Subgroup([]int{0})
		for _, err := range []error{started, split, sub.Wait(t.Context(), h)} {
			wantError(t, err, collective.ErrAborted, "by rank 0: it has left")
		}
		wantWorking(t, subgroup(t, g[1], 1, 2), subgroup(t, g[2], 1, 2))
	})
}

func TestCloseOutlastsTheChunkInProgress(t *testing.T) {
	for _, abort := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			proceed, closed := make(chan struct{}), make(chan error, 1)
			g := newGroup(t, 2, local.Options{Background: true, Add: func(ir.DType, []byte, []byte) { <-proceed }})
			start(t, g[0], allReduce(floats(1).Data))
			start(t, g[1], allReduce(floats(1).Data))
			synctest.Wait()
			go func() { closed <- g[1].Close() }()
			if synctest.Wait(); abort {
				go g[0].Abort(errFull)
			}
			if synctest.Wait(); len(closed) > 0 {
				t.Error("Close returned while the rank's memory was in use")
			}
			close(proceed)
			if err := <-closed; err != nil {
				t.Error(err)
			}
		})
	}
}
