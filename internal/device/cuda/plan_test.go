//go:build cuda

package cuda

import (
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

func TestCountsAreFetchedOnceAsSoonAsTheyAreMade(t *testing.T) {
	span := func(i int) program.Span { return program.Span{Offset: 64 * i, Bytes: 8} }
	sent, received, rows, arrived := span(0), span(1), span(2), span(3)
	call := func(arg, result program.Span) program.Instr {
		return program.Instr{Op: ir.OpCall, Args: 1, Buffers: []program.Span{arg, result}}
	}
	trade := func(sent, received program.Span) program.Instr {
		return program.Instr{Op: ir.OpRaggedAllToAll, Buffers: []program.Span{rows, sent, received, arrived}}
	}
	wait := program.Instr{Op: ir.OpWait}
	got := planCounts([]program.Instr{
		0: call(rows, rows), trade(sent, received), wait, // an earlier routine's counts
		3: call(rows, sent), {Op: ir.OpAllToAll, Buffers: []program.Span{sent, received}}, call(rows, rows), wait,
		7: call(received, rows), trade(sent, received), wait,
		10: call(sent, rows), trade(received, sent), wait, // the trip back
		13: call(rows, program.Span{Offset: 4, Bytes: 1}), call(rows, rows), trade(sent, received), wait,
	})
	if diff := cmp.Diff(map[int][]program.Span{0: {sent, received}, 7: {sent, received}, 14: {sent}}, got.fetches); diff != "" {
		t.Error(diff)
	}
}

// A step is a kernel, the host's work, or the start or the wait of a flight. Those that no graph holds are capitals and square.
func TestFlightsThatOverlapTheHostsWorkAreInNoGraph(t *testing.T) {
	for routine, want := range map[string]string{
		"k(k(k))k":       "k(k(k))k",
		"(k)H(k)":        "(k)H(k)",
		"(k)(kHk)(k)":    "(k)[kHk](k)",
		"((k)k(k)H)k(k)": "[[k]k[k]H]k(k)",
		"(k[k)k)(k)":     "[k[k]k](k)",
	} {
		var steps []step
		inFlight, got := 0, []rune(routine)
		for _, c := range routine {
			inFlight += map[rune]int{'(': 1, '[': 1, ')': -1}[c]
			steps = append(steps, step{eager: c == 'H' || c == '[', inFlight: inFlight})
		}
		spreadEagerness(steps)
		for i, s := range steps {
			if s.eager {
				got[i] = map[rune]rune{'(': '[', '[': '[', ')': ']', 'H': 'H', 'k': 'K'}[got[i]]
			}
		}
		if string(got) != want {
			t.Errorf("%s becomes %s, want %s", routine, string(got), want)
		}
	}
}
