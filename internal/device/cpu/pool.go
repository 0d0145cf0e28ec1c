package cpu

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/spin"
)

// launch is a kernel with its arguments.
type launch struct {
	kernel     uintptr
	buffers    []uintptr // the arena is not Go's memory, and never moves
	begin, end int       // its tasks
	threads    int       // at most tasks, so that no thread's range is empty
	parts      []*launch // of a chain, whose buffers point into them
}

// pool is the threads of one rank. Thread 0 is whoever calls run.
type pool struct {
	threads []*thread
	spin    time.Duration
	running atomic.Int32  // threads that have not finished the current launch
	done    chan struct{} // gets a token from the last of them, unless that is thread 0
	exited  sync.WaitGroup
}

type thread struct {
	index   int
	scratch []byte
	work    atomic.Pointer[launch] // whoever takes it runs this thread's share
	wake    chan struct{}
	frame   frame
}

func newPool(scratch [][]byte, spin time.Duration) *pool {
	p := &pool{spin: spin, done: make(chan struct{}, 1)}
	for i := range scratch {
		t := &thread{index: i, scratch: scratch[i], wake: make(chan struct{}, 1)}
		p.threads = append(p.threads, t)
		if i > 0 {
			p.exited.Go(func() { p.serve(t) })
		}
	}
	return p
}

func (p *pool) run(l *launch) {
	if l.threads == 0 {
		return
	}
	caller, helpers := p.threads[0], p.threads[1:l.threads]
	p.running.Store(int32(l.threads))
	for _, t := range helpers {
		t.work.Store(l)
		select {
		case t.wake <- struct{}{}:
		default: // it has yet to see the last one
		}
	}
	caller.runShare(l, 0)
	// On a busy machine a thread may not have had a core yet, and its share is sooner done than waited for.
	for _, t := range helpers {
		if t.work.Swap(nil) != nil {
			caller.runShare(l, t.index)
			p.running.Add(-1)
		}
	}
	if p.running.Add(-1) > 0 {
		spin.Until(p.done, p.spin)
		<-p.done
	}
}

func (p *pool) serve(t *thread) {
	for range t.wake {
		if l := t.work.Swap(nil); l != nil {
			if t.runShare(l, t.index); p.running.Add(-1) == 0 {
				p.done <- struct{}{}
			}
		}
		spin.Until(t.wake, p.spin)
	}
}

// runShare runs part i of a launch. A thread has the same part of each, so that it tends to read what it last wrote.
func (t *thread) runShare(l *launch, i int) {
	begin, end := program.Share{Index: i, Of: l.threads}.Range(l.end - l.begin)
	t.frame.call(l.kernel, l.buffers, l.begin+begin, l.begin+end, t.scratch)
	runtime.KeepAlive(l)
}

func (p *pool) close() {
	for _, t := range p.threads {
		close(t.wake)
	}
	p.exited.Wait()
}
