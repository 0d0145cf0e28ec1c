package acceptance

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	goruntime "runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/runtime"
)

// runOnFakeClock runs a job with a heartbeat of a minute, on a clock that moves only when every rank is blocked.
func runOnFakeClock(t *testing.T, body func(r rank)) error {
	return regression.on(2, 1, 2).with("dscc.heartbeat_timeout=60").runOnFakeClock(t, body)
}

func (j job) runOnFakeClock(t *testing.T, body func(r rank)) (err error) {
	p := j.compile(t)
	run(t, p, func(rank) {}) // LLVM runs on the real one
	synctest.Test(t, func(t *testing.T) {
		// With more threads than cores no rank spins, which on this clock would never end.
		err = p.Run(t.Context(), dscc.RunOptions{Threads: goruntime.NumCPU()}, func(ctx context.Context, e *runtime.Engine) error {
			return drive(ctx, e, p.Inputs(), body)
		})
	})
	return err
}

func TestHeartbeatEndsAStuckJob(t *testing.T) {
	t.Parallel()
	for where, next := range map[string]func(r rank){
		`at instruction \d+ of backward \(waiting for all_reduce, for "second.bias"\)`: func(r rank) { deepSpeedPattern(r) },
		`waiting for all_reduce, outside the program \(in Barrier.*\)`:                 func(r rank) { check(r.Barrier(r.ctx)) },
	} {
		err := runOnFakeClock(t, func(r rank) {
			r.train(2, deepSpeedPattern)
			if r.Rank() == 1 {
				<-r.ctx.Done()
				return
			}
			next(r)
		})
		wantError(t, err, runtime.ErrStuck, "dscc.heartbeat_timeout")
		wantMatch(t, err.Error(), "rank 0 is in step 3, "+where+"; rank 1 is in step 3, outside the engine")
	}
}

func TestHeartbeatIsArmedByTheFirstForwardAndResetByEach(t *testing.T) {
	t.Parallel()
	err := runOnFakeClock(t, func(r rank) {
		time.Sleep(time.Hour)
		for range 3 {
			deepSpeedPattern(r)
			time.Sleep(50 * time.Second)
			r.evaluate()
			time.Sleep(50 * time.Second)
		}
	})
	if err != nil {
		t.Error(err)
	}
}

// The log goes to a pipe that nothing reads. Once that is full, rank 0 is in a write that no context can end.
func TestHeartbeatEndsTheTrainCommand(t *testing.T) {
	t.Parallel()
	binary := filepath.Join(t.TempDir(), "dscc")
	if said, err := exec.CommandContext(t.Context(), "go", "build", "-o", binary, "../../../cmd/dscc").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, said)
	}
	unread, log, err := os.Pipe()
	check(err)
	defer unread.Close()
	defer log.Close()
	var stderr strings.Builder
	c := exec.CommandContext(t.Context(), binary, strings.Fields(`train ../../../testdata/models/mlp.onnx --loss cross_entropy
		--config ../../../testdata/cases/mlp-ddp/config.json --data ../../../testdata/data/digits.safetensors
		--ranks 2 --steps 1000000 --log /dev/fd/3 --set dscc.heartbeat_timeout=2`)...)
	c.Stderr, c.ExtraFiles = &stderr, []*os.File{log}
	if err := c.Run(); c.ProcessState.ExitCode() != 1 {
		t.Errorf("want status 1, got %v", err)
	}
	wantMatch(t, stderr.String(), `the job is stuck: .*rank 0 is in step \d+, .*rank 1 is in step \d+, waiting for all_max`)
}

func wantMatch(t *testing.T, text, pattern string) {
	t.Helper()
	if !regexp.MustCompile(pattern).MatchString(text) {
		t.Errorf("%q does not match %q", text, pattern)
	}
}
