// Package spin lets a goroutine that has a core to itself wait without going to sleep at once.
// Waking a thread takes longer than many kernels run.
package spin

import "time"

// Brief outlasts the usual gap between two kernels, or between two ranks in step.
const Brief = 200 * time.Microsecond

// Until returns when a buffered channel has something to receive, or after limit. It receives nothing.
func Until[T any](ready <-chan T, limit time.Duration) {
	for start := time.Now(); len(ready) == 0 && time.Since(start) < limit; {
		continue
	}
}
