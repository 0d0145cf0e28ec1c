package kernelcheck

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"time"
)

// Verdict is how a trial ended.
type Verdict struct {
	*Trial
	Coverage
	Err error // a [*Mismatch], or else a failure after which the device is of no use
}

// IsWrong reports whether the kernel ran, and gave a wrong element.
func (v Verdict) IsWrong() bool {
	_, wrong := errors.AsType[*Mismatch](v.Err)
	return wrong
}

// Report describes a failure for a bug report: the error on the first line, and then the kernel's launch, schedule and IR.
func (v Verdict) Report() string {
	launch, _ := json.Marshal(v.Kernel) // it is plain data
	return fmt.Sprintf("%v\n%s\n%s", v.Err, launch, v.IR())
}

// deadline is a hundred times what the largest kernel takes.
const deadline = 2 * time.Minute

var errHung = fmt.Errorf("it has not ended in %v", deadline)

// maxAhead limits the memory that samples take before their turn.
const maxAhead = 8

// Compare checks some trials in turn, while some cores find what the next ones should give. It goes on after a wrong kernel,
// and stops after any other error.
func Compare(ctx context.Context, d Device, trials iter.Seq[*Trial], cores int) iter.Seq[Verdict] {
	return func(yield func(Verdict) bool) {
		var ahead []chan *Trial
		judgeNext := func() (goOn bool) {
			t := <-ahead[0]
			ahead = ahead[1:]
			ctx, cancel := context.WithTimeoutCause(ctx, deadline, errHung)
			defer cancel()
			v := Verdict{Trial: t}
			v.Coverage, v.Err = t.Check(ctx, d)
			t.rounds = nil // a caller may keep the verdict
			return yield(v) && (v.Err == nil || v.IsWrong())
		}
		for t := range trials {
			ready, own := make(chan *Trial, 1), *t // which may still be at work when the caller has stopped
			go func() {
				_ = own.Expect() // Check meets any error again
				ready <- &own
			}()
			if ahead = append(ahead, ready); len(ahead) >= min(cores, maxAhead) && !judgeNext() {
				return
			}
		}
		for len(ahead) > 0 && judgeNext() {
		}
	}
}
