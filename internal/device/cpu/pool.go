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
	steals     bool      // a thread that is done may take the tail of another's share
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
	hasTail atomic.Bool            // whoever clears it runs the tail of this thread's share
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
	for i := 0; l.steals && i < l.threads; i++ {
		p.threads[i].hasTail.Store(true)
	}
	for _, t := range helpers {
		t.work.Store(l)
		select {
		case t.wake <- struct{}{}:
		default: // it has yet to see the last one
		}
	}
	p.runShare(caller, l, 0)
	// On a busy machine a thread may not have had a core yet, and its share is sooner done than waited for.
	for _, t := range helpers {
		if t.work.Swap(nil) != nil {
			p.runShare(caller, l, t.index)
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
			if p.runShare(t, l, t.index); p.running.Add(-1) == 0 {
				p.done <- struct{}{}
			}
		}
		spin.Until(t.wake, p.spin)
	}
}

// runShare runs part i of a launch on t. A thread has the same part of each, so that it tends to read what it last wrote.
// Cores differ in speed, so it then takes any tail that is left, its own first. More pieces would cost more packing than they save.
func (p *pool) runShare(t *thread, l *launch, i int) {
	begin, tail, _ := l.share(i)
	t.frame.call(l.kernel, l.buffers, begin, tail, t.scratch)
	for n := 0; l.steals && n < l.threads; n++ {
		if owner := p.threads[(i+n)%l.threads]; owner.hasTail.Load() && owner.hasTail.Swap(false) {
			_, tail, end := l.share(owner.index)
			t.frame.call(l.kernel, l.buffers, tail, end, t.scratch)
		}
	}
	runtime.KeepAlive(l)
}

// tailsInShare is how much longer a share is than its tail.
const tailsInShare = 4

// share is the tasks of part i, and the first of them that another thread may take.
func (l *launch) share(i int) (begin, tail, end int) {
	begin, end = program.Share{Index: i, Of: l.threads}.Range(l.end - l.begin)
	if tail = end; l.steals {
		tail -= (end - begin) / tailsInShare
	}
	return l.begin + begin, l.begin + tail, l.begin + end
}

func (p *pool) close() {
	for _, t := range p.threads {
		close(t.wake)
	}
	p.exited.Wait()
}
