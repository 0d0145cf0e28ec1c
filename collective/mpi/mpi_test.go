package mpi

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/launch/launcher"
	"github.com/dscc-dev/dscc/internal/testing/conformance"
	"github.com/dscc-dev/dscc/ir"
)

var huge = flag.Bool("huge", false, "under a launcher, also move buffers of over 2 GiB")

// launched is this process's World if a launcher started the tests, and then only those of the library run.
var launched *World

func TestMain(m *testing.M) {
	if launch, _ := launcher.Detect(); !launch.Several() {
		os.Exit(m.Run())
	}
	ctx := context.Background()
	var err error
	if launched, err = Open(ctx); err == nil {
		if m.Run() != 0 {
			err = errors.New("its tests failed")
		}
		_, err = launched.Leave(ctx, err)
		err = errors.Join(err, launched.Close(ctx))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// TestLibrary is for .ci/checks/mpi, which runs it under each library's mpirun.
func TestLibrary(t *testing.T) {
	if launched == nil {
		t.Skip("no launcher started this process")
	}
	conformance.Run(t, conformance.Transport{
		Ranks: launched.size, Programs: 30, Huge: *huge, AnyOrder: launched.size > launched.orderedRanks,
		Open: func(*testing.T) []collective.Group { return []collective.Group{launched.Group(nil)} },
	})
	t.Run("a fault is still a panic", func(t *testing.T) {
		defer func() { _ = recover() }()
		var nothing *World
		t.Error(nothing.size)
	})
}

func newWorlds(t *testing.T, size, orderedRanks int) (*loopback, []*World) {
	net, worlds := newLoopback(size), make([]*World, size)
	for rank := range worlds {
		var err error
		if worlds[rank], err = open(t.Context(), rank, size, orderedRanks, func() (link, error) { return loopbackEnd{net, rank}, nil }); err != nil {
			t.Fatal(err)
		}
	}
	t.Cleanup(func() { // whatever has become of them
		for _, w := range worlds {
			w.mu.Lock()
			if w.closing = true; len(net.cut) > 0 { // no group could wind down
				clear(w.members)
			}
			w.mu.Unlock()
			ring(w.wake)
		}
		net.finished.Wait()
		for lane, open := range net.waiting {
			if len(open) > 0 && len(net.cut) == 0 {
				t.Errorf("rank %d ends with %d collectives in MPI", lane.rank, len(open))
			}
		}
	})
	return net, worlds
}

func groupsOf(worlds []*World) (groups []collective.Group) {
	for _, w := range worlds {
		groups = append(groups, w.Group(nil))
	}
	return groups
}

func TestConformance(t *testing.T) {
	for _, size := range []int{1, 2, 3, 5} {
		t.Run(fmt.Sprint(size, " ranks"), func(t *testing.T) {
			const ordered = 3 // so that the groups of five ranks add in both ways
			_, worlds := newWorlds(t, size, ordered)
			conformance.Run(t, conformance.Transport{Ranks: size, Programs: 6, AnyOrder: size > ordered, Open: func(*testing.T) []collective.Group { return groupsOf(worlds) }})
		})
	}
}

func do(ctx context.Context, g collective.Group, call *collective.Call) error {
	h, err := g.Start(call)
	if err != nil {
		return err
	}
	return g.Wait(ctx, h)
}

// With pieces of a few elements, every kind takes many rounds, which end in the middle of buffers.
func TestManyRoundsMatchOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, worlds := newWorlds(t, 3, defaultOrderedRanks)
		for _, kind := range conformance.Kinds {
			var results [2]string
			for i, piece := range []int{maxPiece, 808} {
				calls := conformance.RandomCalls(rand.New(rand.NewPCG(1, 2)), conformance.Rough, kind, ir.F32, 3, 3000, 1, 0, 777)
				var done sync.WaitGroup
				for rank, g := range groupsOf(worlds) {
					g.(*member).piece = piece
					done.Go(func() {
						if err := do(t.Context(), g, &calls[rank]); err != nil {
							t.Error(err)
						}
					})
				}
				done.Wait()
				results[i] = fmt.Sprintf("%x", calls)
			}
			if results[0] != results[1] {
				t.Errorf("%s depends on the size of the pieces", kind)
			}
		}
	})
}

// onEach runs f for every rank's member at once.
func onEach(t *testing.T, groups []collective.Group, f func(collective.Group) error) {
	var done sync.WaitGroup
	for _, g := range groups {
		done.Go(func() {
			if err := f(g); err != nil {
				t.Errorf("rank %d: %v", g.Rank(), err)
			}
		})
	}
	done.Wait()
	synctest.Wait()
}

func TestARanksCallsOfMPIDoNotGrowWithTheRanks(t *testing.T) {
	for _, c := range []struct {
		ranks int
		dtype ir.DType
		want  map[operation]int // the first all-reduce is the ballot
	}{
		{3, ir.F32, map[operation]int{allReduce: 1, allToAll: 1, allGather: 1}},
		{3, ir.I64, map[operation]int{allReduce: 2}},
		{12, ir.F32, map[operation]int{allReduce: 2}},
		{12, ir.BF16, map[operation]int{allReduce: 1, allToAll: 1, allGather: 1}},
	} {
		synctest.Test(t, func(t *testing.T) {
			net, worlds := newWorlds(t, c.ranks, defaultOrderedRanks)
			groups, calls := groupsOf(worlds), conformance.RandomCalls(rand.New(rand.NewPCG(1, 2)), conformance.Rough, collective.AllReduce, c.dtype, c.ranks, 1000)
			sum := func(g collective.Group) error { return do(t.Context(), g, &calls[g.Rank()]) }
			onEach(t, groups, sum) // the first makes the communicator
			net.takeCalls()
			onEach(t, groups, sum)
			if got := net.takeCalls(); !maps.EqualFunc(got, c.want, func(all, each int) bool { return all == each*c.ranks }) {
				t.Errorf("%d ranks sum %v with %v calls in all, want %v each", c.ranks, c.dtype, got, c.want)
			}
			onEach(t, groups, collective.Group.Close)
			time.Sleep(2 * idleDoze)
			if freed := net.takeCalls()[free]; freed != c.ranks {
				t.Errorf("%d of %d ranks freed the communicator", freed, c.ranks)
			}
		})
	}
}

func TestAStalledCollectiveNamesOnlyTheLateRank(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, worlds := newWorlds(t, 4, defaultOrderedRanks)
		onEach(t, groupsOf(worlds), func(g collective.Group) error {
			if err := do(t.Context(), g, &collective.Call{}); err != nil || g.Rank() == 2 {
				return err
			}
			ctx, cancel := context.WithTimeout(t.Context(), 3*stall)
			defer cancel()
			if err := do(ctx, g, &collective.Call{}); err == nil || !strings.HasSuffix(err.Error(), "which ranks [2] had not started") {
				return fmt.Errorf("got %w", err)
			}
			return nil
		})
	})
}

func TestOrderedRanksIsANumber(t *testing.T) {
	for text, want := range map[string]int{"": defaultOrderedRanks, "0": 0, "64": 64, "all": -1, "-1": -1} {
		t.Setenv(OrderedRanksVariable, text)
		if got, err := orderedRanks(); errors.Is(err, badinput.Err) != (want < 0) || err == nil && got != want {
			t.Errorf("%q gives %d and %v", text, got, err)
		}
	}
}

func TestOutcomeOfTheJob(t *testing.T) {
	barrier := func(ctx context.Context, g collective.Group) error { return do(ctx, g, &collective.Call{}) }
	for name, c := range map[string]struct {
		cut      int // a rank, or -1
		run      func(context.Context, collective.Group) error
		reporter int
		want     string
		kind     error
	}{
		"success": {-1, barrier, 0, "", nil},
		"one rank's bad input": {-1, func(ctx context.Context, g collective.Group) error {
			if g.Rank() == 2 {
				return badinput.Errorf("no such file")
			}
			return barrier(ctx, g)
		}, 0, "rank 2: no such file", badinput.Err},
		"rank 0 takes long to save": {-1, func(_ context.Context, g collective.Group) error {
			if g.Rank() == 0 {
				time.Sleep(grace + time.Second)
			}
			return fmt.Errorf("interrupted %d", g.Rank())
		}, 0, "interrupted 0", nil},
		"rank 0 is cut off":                    {0, barrier, 1, "which ranks [0] had not started; ranks [0] do not answer", collective.ErrAborted},
		"sends to rank 0 are refused":          {0, barrier, 1, "rank 0 cannot be reached: refused; ranks [0] do not answer", collective.ErrAborted},
		"the last sends to rank 2 are refused": {2, func(context.Context, collective.Group) error { return nil }, 0, "refused; ranks [2] do not answer", nil},
		"rank 2 is cut off at the end":         {2, func(context.Context, collective.Group) error { return nil }, 0, "ranks [2] do not answer", nil},
	} {
		synctest.Test(t, func(t *testing.T) {
			net, worlds := newWorlds(t, 3, defaultOrderedRanks)
			if c.cut >= 0 {
				net.cutOff(c.cut, strings.HasSuffix(name, "refused"))
			}
			var done sync.WaitGroup
			for rank, w := range worlds {
				done.Go(func() {
					running, cancel := context.WithTimeout(t.Context(), 3*stall)
					defer cancel()
					leaving, cancel := context.WithTimeout(t.Context(), grace+2*time.Second)
					defer cancel()
					reports, err := w.Leave(leaving, c.run(running, w.Group(nil)))
					if err := w.Close(leaving); err != nil {
						t.Errorf("%s: %v", name, err)
					}
					switch {
					case rank == c.cut && err != nil:
					case reports != (rank == c.reporter), (err == nil) != (c.want == ""),
						err != nil && !strings.HasSuffix(err.Error(), c.want), c.kind != nil && !errors.Is(err, c.kind):
						t.Errorf("%s: rank %d has %v, and reports it: %v", name, rank, err, reports)
					}
				})
			}
			done.Wait()
		})
	}
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, worlds := newWorlds(t, 3, defaultOrderedRanks)
		groups, handles := groupsOf(worlds), make([]collective.Handle, 3)
		for _, kind := range conformance.Kinds {
			calls := conformance.RandomCalls(rand.New(rand.NewPCG(1, 2)), conformance.Rough, kind, ir.E4M3, 3, 9000, 1)
			round := func() {
				for rank, g := range groups {
					handles[rank], _ = g.Start(&calls[rank])
				}
				for rank, g := range groups {
					if err := g.Wait(t.Context(), handles[rank]); err != nil {
						t.Error(err)
					}
				}
			}
			for range 100 { // pools grow to the most that was ever in flight, which depends on timing
				round()
			}
			if allocs := testing.AllocsPerRun(30, round); allocs != 0 {
				t.Errorf("%s allocates %v times", kind, allocs)
			}
		}
	})
}

func TestLongReasonIsCut(t *testing.T) {
	n := note{says: aborted, reason: reasonOf(badinput.Errorf("%s", strings.Repeat("é", maxNote)))}
	b := make([]byte, maxNote)
	n.encode(b[:n.size()])
	if got := decode(b).reason; !strings.HasSuffix(got.text, "é...") || !errors.Is(got, badinput.Err) || errors.Is(got, collective.ErrAborted) {
		t.Errorf("got %v", got)
	}
}

func TestSpans(t *testing.T) {
	if got := fmt.Sprint(spans([]int{0, 1, 2, 3, 4, 5, 7, 8, 2})); got != "[0-5 7 8 2]" {
		t.Error(got)
	}
}

// BenchmarkLibrary times collectives under a launcher. Give it a count, as in -test.benchtime 200x, so that every rank makes as many.
func BenchmarkLibrary(b *testing.B) {
	if launched == nil {
		b.Skip("no launcher started this process")
	}
	g := launched.Group(func(ir.DType, []byte, []byte) {}) // a job's adder is generated code, and far quicker than the plain one
	for _, kind := range []collective.Kind{collective.AllReduce, collective.ReduceScatter, collective.AllGather} {
		for _, elements := range []int{256, 1 << 20} {
			call := &conformance.RandomCalls(rand.New(rand.NewPCG(1, 2)), func(*rand.Rand) float64 { return 0 }, kind, ir.F32, g.Size(), elements)[g.Rank()]
			b.Run(fmt.Sprint(kind, "/", elements), func(b *testing.B) {
				for b.Loop() {
					if err := do(b.Context(), g, call); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
