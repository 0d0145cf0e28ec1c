//go:build cuda

package cuda_test

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/internal/tune"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

// asLibrary makes these tests a program that, like a user's, does not serve the tuner.
const asLibrary = "DSCC_TEST_AS_LIBRARY"

func TestMain(m *testing.M) {
	if os.Getenv(asLibrary) == "" {
		tune.Serve()
	} else if len(os.Args) == 1 {
		panic("the tuner has started this program again")
	}
	m.Run()
}

// negation is one kernel, whose last block is mostly idle. The stand-in's time grows with the threads, so smaller blocks are faster.
func negation() (*ir.Module, target.Target, []program.Kernel) {
	m, to := must(nn.Build(1, func(b *nn.Builder) { b.Output("y", b.Op(ir.OpNeg, b.Input("x", ir.F32, 1028))) })), must(target.Parse("sm_80"))
	must(passes.RunOnly(m, passes.Job{Target: to}, "fuse", "memory"))
	return m, to, must(codegen.Generate(m, to)).Kernels
}

func TestTuningFindsTheFastestAndRemembersIt(t *testing.T) {
	needsStandIn(t)
	t.Setenv("DSCC_CACHE", t.TempDir())
	m, to, kernels := negation()
	kernels[0].Work, kernels[0].Schedule.Warps = 1<<30, 8
	card := must(cuda.Cards())[0]
	tuner := tune.Tuner{Target: to, Device: tune.GPU{Card: card}, Warn: func(message string) { t.Error(message) }}
	stopped, stop := context.WithCancel(t.Context()) // under which nothing can be timed
	stop()
	for _, ctx := range []context.Context{t.Context(), stopped} {
		if winner := must(tuner.Schedules(ctx, m, kernels))[kernels[0].Name]; winner.Warps != 1 {
			t.Errorf("%+v was tuned to %+v, and not to one warp", kernels[0].Schedule, winner)
		}
	}
	card.Driver += 10
	tuner.Device = tune.GPU{Card: card}
	if _, err := tuner.Schedules(stopped, m, kernels); err == nil {
		t.Error("another driver took the winner from the cache")
	}
}

func TestAFailingCandidateCostsOnlyItself(t *testing.T) {
	needsStandIn(t)
	m, to, kernels := negation()
	var field []program.KernelSchedule
	for _, warps := range []int{8, 1, 2, 4, 1000} { // the second would win, and the last cannot be generated
		s := kernels[0].Schedule
		s.Warps = warps
		field = append(field, s)
	}
	for defect, phrase := range map[string]string{"fault": "fault", "hang": "does not end", "wrong": "other bits", "refused": "compiling the PTX"} {
		t.Run(defect, func(t *testing.T) {
			race := must(tune.Compile(t.Context(), must(toolchain.Find(to)), m.Kernels[0], to, field))
			if bad := &race.Candidates[1]; defect == "refused" {
				bad.Code = bytes.ReplaceAll(bad.Code, []byte("ret;"), []byte("rest;"))
			} else {
				t.Setenv("CUDASIM_KERNEL", defect+":"+bad.Kernel.Name)
			}
			err := tune.GPU{Card: must(cuda.Cards())[0]}.Run(t.Context(), race)
			if failure := race.Candidates[1].Failure; err != nil || race.Winner() != 2 || !strings.Contains(failure, phrase) {
				t.Errorf("candidate %d won (%v), and the failure was %q", race.Winner(), err, failure)
			}
		})
	}
}

func TestAUsersProgramIsNotStartedAgain(t *testing.T) {
	needsStandIn(t)
	if os.Getenv(asLibrary) == "" {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run", t.Name())
		child.Env = append(os.Environ(), asLibrary+"=1")
		if said, err := child.CombinedOutput(); err != nil {
			t.Errorf("%v\n%s", err, said)
		}
		return
	}
	m, to, kernels := negation()
	wide, narrow, gpu := kernels[0].Schedule, kernels[0].Schedule, tune.GPU{Card: must(cuda.Cards())[0]}
	wide.Warps, narrow.Warps = 8, 1
	race := must(tune.Compile(t.Context(), must(toolchain.Find(to)), m.Kernels[0], to, []program.KernelSchedule{wide, narrow}))
	if err := gpu.Run(t.Context(), race); err != nil || race.Winner() != 1 {
		t.Errorf("candidate %d won (%v)", race.Winner(), err)
	}
	t.Setenv("CUDASIM_KERNEL", "fault:"+race.Candidates[1].Kernel.Name)
	wantError(t, gpu.Run(t.Context(), race), cuda.ErrFault, "Warps:1", "the dscc command")
}
