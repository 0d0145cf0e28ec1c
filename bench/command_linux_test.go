package bench

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"
)

// commandToMeasure builds dscc, unless DSCC names another build.
func commandToMeasure(b *testing.B) string {
	if other := os.Getenv("DSCC"); other != "" {
		return other
	}
	command := filepath.Join(b.TempDir(), "dscc")
	must(exec.CommandContext(b.Context(), "go", "build", "-o", command, "../cmd/dscc").Output())
	return command
}

// measuring is set for a fresh copy of this process, which only runs a command and prints what that used. A child's
// peak starts at its parent's resident memory, so a parent that has run other benchmarks would hide it.
const measuring = "DSCC_BENCH_MEASURE"

func TestMain(m *testing.M) {
	if os.Getenv(measuring) == "" {
		os.Exit(m.Run())
	}
	cmd := exec.Command(os.Args[1], os.Args[2:]...)
	if output, err := cmd.CombinedOutput(); err != nil {
		log.Fatalf("%v: %s", err, output)
	}
	used := cmd.ProcessState
	fmt.Println(used.SysUsage().(*syscall.Rusage).Maxrss<<10, int64(used.UserTime()+used.SystemTime()))
}

// measure runs a command, and returns its peak resident memory in bytes, and its processor time.
func measure(b *testing.B, command string, args ...string) (peak int64, took time.Duration) {
	cmd := exec.CommandContext(b.Context(), must(os.Executable()), append([]string{command}, args...)...)
	cmd.Env, cmd.Stderr = append(os.Environ(), measuring+"=1"), os.Stderr
	must(fmt.Sscan(string(must(cmd.Output())), &peak, &took))
	return peak, took
}
