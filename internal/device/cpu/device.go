package cpu

import (
	"time"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/runtime"
)

// workPerThread is the least work worth handing to another thread: a few microseconds of it.
const workPerThread = 1 << 17

// Options tunes a device. No option changes a result.
type Options struct {
	Threads int           // at least 1
	Spin    time.Duration // how long an idle thread keeps its core before it sleeps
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
	memory, err := allocate(Footprint(p, threads))
	if err != nil {
		return nil, err
	}
	scratch, size := make([][]byte, threads), ScratchBytes(p)
	for i := range scratch {
		scratch[i] = memory.bytes[roundUp(p.ArenaBytes, program.Alignment)+i*size:][:size]
	}
	return &device{memory.bytes[:p.ArenaBytes], l, p, memory, newPool(scratch, o.Spin)}, nil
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
		l := &launch{kernel: kernel, tasks: k.Tasks, threads: min(len(d.pool.threads), k.Tasks, max(k.Work/workPerThread, 1))}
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

// chain joins neighbouring launches that need one thread into one call. Each return to Go invites
// its scheduler to wake, poll and move the goroutine, which costs a busy machine a few percent.
func (d *device) chain(launches []*launch) (chained []*launch, err error) {
	for len(launches) > 0 {
		n := 1
		for n < len(launches) && launches[0].threads == 1 && launches[n].threads == 1 {
			n++
		}
		next := launches[0]
		if n > 1 {
			next = &launch{tasks: n, threads: 1, parts: launches[:n]}
			if next.kernel, err = d.library.symbol(program.ListKernel); err != nil {
				return nil, err
			}
			for _, l := range next.parts {
				next.buffers = append(next.buffers, l.kernel, address(l.buffers), uintptr(l.tasks))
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
