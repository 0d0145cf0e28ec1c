package kernelcheck

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

const copyPTX = ".version 8.0\n.visible .entry k(\n.param .u64 k_param_0) { bra LBB0_1; } // the first\n"

// firstRun settles a kernel that should copy its argument, and counts its launches.
func firstRun(t *testing.T, ptx, machine string, right bool) (launches int, err error) {
	trial, p := trialOf(t, "kernel @k map[6] {\n%x = arg : f32[2,3]\n%y = copy %x\nyield %y\n}")
	ledger := OpenLedger(ptx, machine)
	pending, err := ledger.Pending([]*Trial{trial})
	if err != nil {
		return 0, err
	}
	err = ledger.Settle(t.Context(), InMemory(p, func(_ program.Kernel, buffers [][]byte) error {
		launches++
		if copy(buffers[1], buffers[0]); !right {
			(&ir.Tensor{Type: ir.TypeOf(ir.F32, 6), Data: buffers[1]}).SetFloat(5, 42)
		}
		return nil
	}), pending, 0, 1, 2)
	return launches, err
}

func TestAPassIsKeptForItsCodeAndMachine(t *testing.T) {
	t.Setenv("DSCC_CACHE", t.TempDir())
	for i, c := range []struct {
		ptx, machine string
		launches     int
	}{
		{copyPTX, "H100 550", 1},
		{copyPTX, "H100 550", 0},
		{strings.NewReplacer("LBB0", "LBB7", "first", "eighth").Replace(copyPTX) + ".visible .entry other() {}", "H100 550", 0},
		{strings.Replace(copyPTX, "bra", "bra.uni", 1), "H100 550", 1},
		{strings.Replace(copyPTX, "8.0", "8.4", 1), "H100 550", 1},
		{copyPTX, "H100 560", 1},
	} {
		if launches, err := firstRun(t, c.ptx, c.machine, true); err != nil || launches != c.launches {
			t.Errorf("run %d has %d launches, and %v", i, launches, err)
		}
	}
}

func TestAFailureStopsLaterRuns(t *testing.T) {
	t.Setenv("DSCC_CACHE", t.TempDir())
	_, first := firstRun(t, copyPTX, "", false)
	const says = `kernel k of module "layer.0" is wrong: element [1,2] of its result 0, f32[2,3], is 42 on the GPU and `
	failure, ok := errors.AsType[*Failure](first)
	if !ok || !strings.HasPrefix(first.Error(), says) {
		t.Fatalf("a wrong kernel gives %v", first)
	}
	if report, err := os.ReadFile(failure.File); !strings.Contains(string(report), `"tasks":1`) || !strings.Contains(string(report), "= copy %0") {
		t.Errorf("the report is %s (%v)", report, err)
	}

	trial, _ := trialOf(t, "kernel @k map[6] {\n%x = arg : f32[2,3]\n%y = copy %x\nyield %y\n}")
	OpenLedger(copyPTX, "").Record(Verdict{Trial: trial}) // as a luckier rank would
	if _, later := firstRun(t, copyPTX, "", true); fmt.Sprint(later) != first.Error() {
		t.Errorf("a later run gives %v", later)
	}
	if err := os.Remove(failure.File); err != nil {
		t.Fatal(err)
	}
	if _, err := firstRun(t, copyPTX, "", true); err != nil {
		t.Errorf("without the file, a run gives %v", err)
	}
}

func TestWithNoCacheEveryRunCompares(t *testing.T) {
	nowhere := filepath.Join(os.DevNull, "cache")
	t.Setenv("DSCC_CACHE", nowhere)
	t.Setenv("TMPDIR", nowhere)
	for _, right := range []bool{true, true, false} {
		if launches, err := firstRun(t, copyPTX, "", right); launches != 1 || (err == nil) != right {
			t.Errorf("there are %d launches, and %v", launches, err)
		}
	}
}
