package cpu

import (
	"time"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/runtime"
)

const (
	workPerThread = 1 << 17 // the least that is worth handing to another thread: a few microseconds
	workToSteal   = 1 << 23 // the least in a share whose tail is worth a call of its own
)

// Options tunes a device. No option changes a result.
type Options struct {
	Threads int           // at least 1
	Spin    time.Duration // how long an idle thread keeps its core before it sleeps

	// Joint, if not nil, is the arena, and the program must be this rank's view of it.
	Joint *JointArena
	Rank  int
}

type device struct {
	runtime.HostMemory
	library *Library
	program *program.Program
	memory  *mapping
	pool    *pool
}

// New returns a device for one rank of a valid program, whose kernels are in l.
func New(l *Library, p *program.Program, o Options) (runtime.HostDevice, error) {
	threads := max(o.Threads, 1)
	arenaBytes, size := p.ArenaBytes, ScratchBytes(p)
	if o.Joint != nil {
		arenaBytes = 0
	}
	memory, err := allocate(roundUp(arenaBytes, program.Alignment) + threads*size)
	if err != nil {
		return nil, err
	}
	scratch := make([][]byte, threads)
	for i := range scratch {
		scratch[i] = memory.bytes[roundUp(arenaBytes, program.Alignment)+i*size:][:size]
	}
	d := &device{memory.bytes[:arenaBytes], l, p, memory, newPool(scratch, o.Spin)}
	if o.Joint != nil {
		d.HostMemory = o.Joint.claim(p, o.Rank)
	}
	return d, nil
}

// ScratchBytes is the memory that each thread needs for itself.
func ScratchBytes(p *program.Program) int {
	most := 0
	for _, k := range p.Kernels {
		most = max(most, k.Scratch)
	}
	return roundUp(most, program.Alignment)
}

// Footprint is the memory that one rank needs.
func Footprint(p *program.Program, threads int) int {
	return roundUp(p.ArenaBytes, program.Alignment) + threads*ScratchBytes(p)
}

func (d *device) Bind(instrs ...program.Instr) (runtime.Launch, error) {
	var launches []*launch
	for _, in := range instrs {
		k := d.program.Kernels[in.Kernel]
		kernel, err := d.library.symbol(k.Name)
		if err != nil {
			return nil, err
		}
		l := &launch{kernel: kernel}
		if l.begin, l.end = in.Share.Range(k.Tasks); l.begin == l.end {
			continue
		}
		tasks, work := l.end-l.begin, k.Work/max(in.Share.Of, 1)
		l.threads = min(len(d.pool.threads), tasks, max(work/workPerThread, 1))
		l.steals = l.threads > 1 && work/l.threads >= workToSteal && tasks/l.threads >= tailsInShare
		for _, span := range in.Buffers {
			l.buffers = append(l.buffers, address(d.Arena())+uintptr(span.Offset))
		}
		launches = append(launches, l)
	}
	launches, err := d.chain(launches)
	if err != nil {
		return nil, err
	}
	return func() error {
		for _, l := range launches {
			d.pool.run(l)
		}
		return nil
	}, nil
}

// chains reports whether [program.ListKernel] can run l: on one thread, from the first task.
func (l *launch) chains() bool { return l.threads == 1 && l.begin == 0 }

// chain joins neighbouring launches that need one thread into one call. Each return to Go invites
// its scheduler to wake, poll and move the goroutine, which costs a busy machine a few percent.
func (d *device) chain(launches []*launch) (chained []*launch, err error) {
	for len(launches) > 0 {
		n := 1
		for n < len(launches) && launches[0].chains() && launches[n].chains() {
			n++
		}
		next := launches[0]
		if n > 1 {
			next = &launch{end: n, threads: 1, parts: launches[:n]}
			if next.kernel, err = d.library.symbol(program.ListKernel); err != nil {
				return nil, err
			}
			for _, l := range next.parts {
				next.buffers = append(next.buffers, l.kernel, address(l.buffers), uintptr(l.end))
			}
		}
		chained, launches = append(chained, next), launches[n:]
	}
	return chained, nil
}

func (d *device) Close() error {
	d.pool.close()
	return d.memory.free()
}
