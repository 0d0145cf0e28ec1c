package cpu

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dscc-dev/dscc/internal/spin"
)

// launch is a kernel with its arguments.
type launch struct {
	kernel  uintptr
	buffers []uintptr // the arena is not Go's memory, and never moves
	tasks   int
	threads int       // at most tasks, so that no thread's range is empty
	parts   []*launch // of a chain, whose buffers point into them
}

// pool is the threads of one rank. Thread 0 is whoever calls run.
type pool struct {
	threads []*thread
	spin    time.Duration
	running atomic.Int32  // threads, other than 0, that have not finished the current launch
	done    chan struct{} // gets a token from the last of them
	exited  sync.WaitGroup
}

type thread struct {
	index   int
	scratch []byte
	work    chan *launch
	frame   frame
}

func newPool(scratch [][]byte, spin time.Duration) *pool {
	p := &pool{spin: spin, done: make(chan struct{}, 1)}
	for i := range scratch {
		t := &thread{index: i, scratch: scratch[i], work: make(chan *launch, 1)}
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
	p.running.Store(int32(l.threads - 1))
	for _, t := range p.threads[1:l.threads] {
		t.work <- l
	}
	p.threads[0].runShare(l)
	if l.threads > 1 {
		spin.Until(p.done, p.spin)
		<-p.done
	}
}

func (p *pool) serve(t *thread) {
	for l := range t.work {
		t.runShare(l)
		if p.running.Add(-1) == 0 {
			p.done <- struct{}{}
		}
		spin.Until(t.work, p.spin)
	}
}

// runShare gives a thread the same part of every launch, so that it tends to read what it last wrote.
func (t *thread) runShare(l *launch) {
	t.frame.call(l.kernel, l.buffers, t.index*l.tasks/l.threads, (t.index+1)*l.tasks/l.threads, t.scratch)
	runtime.KeepAlive(l)
}

func (p *pool) close() {
	for _, t := range p.threads {
		close(t.work)
	}
	p.exited.Wait()
}
