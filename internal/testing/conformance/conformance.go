// Package conformance is the tests that every [collective.Group] must pass.
//
// The ranks may be goroutines or processes. Processes all run the whole suite, at the same time and on
// one machine, and each checks its own ranks against results that it computes from the same seeds.
package conformance

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// Transport is a way to make groups, and what it promises.
type Transport struct {
	Ranks int
	// Open returns this process's members of a new group, which shares no fate with earlier ones. The suite closes them.
	Open func(t *testing.T) []collective.Group

	// Place copies bytes to memory that a rank's group can use, and Fetch reads such memory. Both are
	// nil if that is the host's own.
	Place, Fetch func(rank int, data []byte) []byte

	// Lacks, if not nil, names the collectives that the transport does not have, and that no program needs.
	Lacks func(collective.Kind, ir.DType) bool

	Programs int  // how many random ones to run; 10 if 0
	Huge     bool // also move buffers of over 2 GiB, which takes that much memory on two ranks
	AnyOrder bool // it may add in another order than that of the ranks
	LosesNaN bool // a NaN need not win a maximum
	Deaf     bool // a rank does not hear that another has aborted, left, or started a different collective
	Detaches bool // a collective survives the Close of a rank that has started it
}

// Run tests a transport.
func Run(t *testing.T, tr Transport) {
	tr.randomPrograms(t)
	for _, test := range []struct {
		name string
		when bool
		run  func(*rank)
	}{
		{"nested subgroups", tr.Ranks > 2, nestedSubgroups},
		{"send and receive", tr.Ranks > 1, sendAndReceive},
		{"groups begun in any order", tr.Ranks > 2 && !tr.Deaf, groupsInAnyOrder},
		{"equal sums on all ranks", tr.Ranks > 2, equalSums},
		{"NaN wins a maximum", tr.Ranks > 1 && !tr.LosesNaN, nanWins},
		{"barrier", tr.Ranks > 1, barrierHolds},
		{"progress without Wait", tr.Ranks > 1, progress},
		{"over 2 GiB", tr.Ranks > 1 && tr.Huge, huge},
		{"malformed call", true, malformedCall},
		{"too many rows", true, tooManyRows},
		{"bad subgroup", true, badSubgroup},
		{"second Wait", true, secondWait},
		{"after Close", true, afterClose},
		{"context ends", tr.Ranks > 1, contextEnds},
		{"Abort during Wait", tr.Ranks > 1, abortDuringWait},
		{"abort reaches every group", tr.Ranks > 1 && !tr.Deaf, abortSpreads},
		{"abort frees the buffers", tr.Ranks > 1 && !tr.Deaf, abortFreesBuffers},
		{"leaving", tr.Ranks > 1 && !tr.Deaf, leaving},
		{"other type", tr.Ranks > 1 && !tr.Deaf, otherType},
		{"other size", tr.Ranks > 1 && !tr.Deaf, otherSize},
		{"other count of rows", tr.Ranks > 1 && !tr.Deaf, otherCount},
	} {
		if test.when {
			t.Run(test.name, func(t *testing.T) { tr.onEachRank(t, test.run) })
		}
	}
}

// timeout turns a hang into a failure.
const timeout = 2 * time.Minute

func (tr *Transport) onEachRank(t *testing.T, run func(*rank)) {
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()
	var done sync.WaitGroup
	for _, g := range tr.Open(t) {
		done.Go(func() {
			r := &rank{Group: g, t: t, ctx: ctx, transport: tr}
			run(r)
			r.check(g.Close())
		})
	}
	if done.Wait(); ctx.Err() != nil {
		t.Error("the ranks hung")
	}
}

// rank is a member of the whole group, under test.
type rank struct {
	collective.Group
	t         *testing.T
	ctx       context.Context
	transport *Transport
}

func (r *rank) last() bool { return r.Rank() == r.Size()-1 }

func (r *rank) check(err error) {
	if r.t.Helper(); err != nil {
		r.t.Errorf("rank %d: %v", r.Rank(), err)
	}
}

func (r *rank) wantError(err, kind error, phrase string) {
	if r.t.Helper(); err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), phrase) {
		r.t.Errorf("rank %d: want an error (%v) that says %q, got %v", r.Rank(), kind, phrase, err)
	}
}

func (r *rank) wantBytes(what string, placed, want []byte) {
	if r.t.Helper(); !bytes.Equal(r.fetch(placed), want) {
		r.t.Errorf("rank %d has the wrong result of %s", r.Rank(), what)
	}
}

func (r *rank) place(data []byte) []byte {
	if r.transport.Place == nil {
		return data
	}
	return r.transport.Place(r.Rank(), data)
}

func (r *rank) fetch(placed []byte) []byte {
	if r.transport.Fetch == nil {
		return placed
	}
	return r.transport.Fetch(r.Rank(), placed)
}

// do runs a collective from start to end.
func (r *rank) do(g collective.Group, call *collective.Call) error {
	h, err := g.Start(call)
	if err != nil {
		return err
	}
	return g.Wait(r.ctx, h)
}

// subgroup gives its parent if it fails, so that the test goes on to errors and not to a panic.
func (r *rank) subgroup(parent collective.Group, ranks ...int) collective.Group {
	g, err := parent.Subgroup(ranks)
	if r.t.Helper(); err != nil {
		r.check(err)
		return parent
	}
	return g
}
