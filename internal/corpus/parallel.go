package corpus

import (
	"iter"
	"runtime"
	"sync"
)

// inOrder runs work on all cores, and hands its results to use in the order of the inputs. The error is the first in
// that order. Only the caller's goroutine reads the inputs, and it keeps a bounded number of them ahead.
func inOrder[In, Out any](inputs iter.Seq2[In, error], work func(In) (Out, error), use func(Out) error) error {
	type result struct {
		out Out
		err error
	}
	var workers sync.WaitGroup
	defer workers.Wait()
	var pending []chan result
	drain := func(keep int) error {
		for ; len(pending) > keep; pending = pending[1:] {
			if r := <-pending[0]; r.err != nil {
				return r.err
			} else if err := use(r.out); err != nil {
				return err
			}
		}
		return nil
	}
	for in, err := range inputs {
		done := make(chan result, 1)
		if pending = append(pending, done); err != nil {
			done <- result{err: err}
			break
		}
		workers.Go(func() {
			out, err := work(in)
			done <- result{out, err}
		})
		if err := drain(2 * runtime.GOMAXPROCS(0)); err != nil {
			return err
		}
	}
	return drain(0)
}

// workBytes is the text that a goroutine tokenizes at a time.
const workBytes = 64 << 10

func batches(rows records) iter.Seq2[[]record, error] {
	return func(yield func([]record, error) bool) {
		var batch []record
		size := 0
		for row, err := range rows {
			if err != nil {
				_ = yield(batch, nil) && yield(nil, err)
				return
			}
			if batch, size = append(batch, row), size+len(row.json); size >= workBytes {
				if !yield(batch, nil) {
					return
				}
				batch, size = nil, 0
			}
		}
		yield(batch, nil)
	}
}
