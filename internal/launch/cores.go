package launch

import (
	"runtime"
	"sync"
)

// Cores is how many threads can run at once, within any limit that a container sets.
func Cores() int { return cores() }

// cores is read once, before [KeepProcessorsIdle] raises GOMAXPROCS.
var cores = sync.OnceValue(func() int { return min(runtime.GOMAXPROCS(0), runtime.NumCPU()) })

// KeepProcessorsIdle gives Go's scheduler some processors more than there are cores. To the scheduler a
// kernel is a system call, and with no processor idle it wakes every 20 µs to take back the callers'.
func KeepProcessorsIdle(n int) {
	if runtime.GOMAXPROCS(0) < cores()+n {
		runtime.GOMAXPROCS(cores() + n)
	}
}
