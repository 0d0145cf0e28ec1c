// Package protocol is what gpu-check and the processes that it starts have in common: the description of a check,
// the messages that a check sends, and the archive at the end of the binary.
package protocol

import (
	"bufio"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
)

// The files of the archive, beside the compiled programs.
const (
	WorkerFile = "checks"      // the program that runs each of dscc's checks
	PeerFile   = "peer.py"     // the one that runs each of PyTorch's
	ListFile   = "checks.json" // a list of [Suite], with the richest target first
)

// Suite is the checks for a card whose richest target is Target, with the most telling first.
type Suite struct {
	Target string
	Checks []Check
}

// Check is one process.
type Check struct {
	Name, About string
	Args        []string

	// A benchmark sends its Seconds. Its speed is Work over those, and is compared with the peer's of the same Benchmark.
	Benchmark, Unit string
	Work            float64

	// A peer is PyTorch's. It uses the GPU out of turn while it compiles, and its failure is none of dscc's.
	Peer bool
}

// Verb begins a message, which is one line on a check's file descriptor 3. A check passes if it then exits with 0.
type Verb string

// The verbs. A check asks for the GPU with Share or Reserve, and waits for a line on its standard input.
const (
	Share   Verb = "share"   // the GPU, with other checks that time nothing
	Reserve Verb = "reserve" // the GPU, for this check alone
	Release Verb = "release" // its turn is over
	Doing   Verb = "doing"   // something new, which shows that it does not hang
	Loading Verb = "loading" // likewise, but the driver may have to compile for that
	Figures Verb = "figures" // to follow its name
	Detail  Verb = "detail"  // a line to print under that
	Summary Verb = "summary" // a detail that the summary repeats
	Seconds Verb = "seconds" // of one run of a benchmark
	Targets Verb = "targets" // those that the card runs
	Skip    Verb = "skip"    // why it cannot run here
	Fail    Verb = "fail"    // why it is about to exit with a failure
)

var messages = sync.OnceValue(func() *os.File { return os.NewFile(3, "messages") })

// Send sends a message for each line of a text.
func (v Verb) Send(format string, args ...any) {
	for line := range strings.SplitSeq(strings.TrimSuffix(fmt.Sprintf(format, args...), "\n"), "\n") {
		_, _ = fmt.Fprintln(messages(), v, line) // if gpu-check has gone, so will this process
	}
}

// grants has a value for each turn that is given. A check that outlives gpu-check ends, with all that it started.
var grants = sync.OnceValue(func() <-chan struct{} {
	given := make(chan struct{})
	go func() {
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			given <- struct{}{}
		}
		_ = syscall.Kill(-os.Getpid(), syscall.SIGKILL)
		os.Exit(1)
	}()
	return given
})

// InTurn waits for the turn that v asks for, and calls use in it.
func (v Verb) InTurn(use func() error) error {
	v.Send("")
	<-grants()
	defer Release.Send("")
	return use()
}
