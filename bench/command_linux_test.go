package bench

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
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

// measure runs a command, and returns its peak resident memory in bytes, and its processor time.
func measure(b *testing.B, command string, args ...string) (peak int64, took time.Duration) {
	// A child's peak starts at its parent's, so this process lowers and resets its own.
	debug.FreeOSMemory()
	must(0, os.WriteFile("/proc/self/clear_refs", []byte("5"), 0))
	cmd := exec.CommandContext(b.Context(), command, args...)
	if output, err := cmd.CombinedOutput(); err != nil {
		b.Fatalf("%v: %s", err, output)
	}
	return cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss << 10, cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
}
