//go:build cuda

package cuda

import (
	"bytes"
	"errors"
	"fmt"
	goruntime "runtime"
	"sync"

	"gorgonia.org/cu"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/nccl"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// Built says whether this binary has the device.
const Built = true

// Cards lists the GPUs that the driver shows.
func Cards() ([]Card, error) {
	n, err := cu.NumDevices()
	if err != nil {
		return nil, check("cuDeviceGetCount", err)
	} else if n == 0 {
		return nil, fmt.Errorf("the NVIDIA driver shows no GPU; check CUDA_VISIBLE_DEVICES, or use %v cpu", option.Device)
	}
	cards := make([]Card, n)
	for i := range cards {
		gpu, err := cu.GetDevice(i)
		name, noName := gpu.Name()
		size, noSize := gpu.TotalMem()
		major, noMajor := gpu.Attribute(cu.ComputeCapabilityMajor)
		minor, noMinor := gpu.Attribute(cu.ComputeCapabilityMinor)
		processors, noCount := gpu.Attribute(cu.MultiprocessorCount)
		if err := errors.Join(err, noName, noSize, noMajor, noMinor, noCount); err != nil {
			return nil, check(fmt.Sprint("describing GPU ", i), err)
		}
		cards[i] = Card{i, name, 10*major + minor, int(size), processors, cu.Version()}
	}
	return cards, nil
}

// NCCLVersion loads NCCL, and says which release it is.
func NCCLVersion() (string, error) { return nccl.Version() }

// device takes all that it needs from the driver before the first step.
type device struct {
	Options
	program *program.Program
	gpu     cu.Device
	context cu.CUContext
	arena   []byte // GPU memory

	// Kernels run on compute. What overlaps with them has a stream for its groups or its direction of copy,
	// which starts from compute and returns to it. So when compute is empty, all are.
	compute   stream
	channels  map[string]*channel
	transfers map[ir.Op]stream
	fork      cu.Event
	joins     map[int]cu.Event // by ticket

	mailbox mailbox
	staging [][]byte // pinned blocks that no collective holds, at the point that binding has reached
	mirrors []*mirror

	// Under NCCL:
	communicators []*nccl.Communicator
	world         collective.Group
	self          collective.Group // this rank by itself: its barrier never waits, and fails once any rank has aborted
	cohort        *cohort
	aborted       bool

	timers  []cu.Event // a pair for each launch that is timed
	evictor []byte     // GPU memory that is cleared to empty the cache
	mayHang bool       // the wait for a lone kernel was given up

	failure error // the first, after which the arena means nothing
	graphs  []graph

	mu       sync.Mutex     // for these two, which Load adds to
	kernels  []kernel       // by their index in the program
	releases []func() error // of all else, in the order of acquisition
}

// New returns a device for one rank of a valid program, whose kernels are in ptx.
func New(ptx []byte, p *program.Program, o Options) (runtime.Accelerator, error) {
	d, err := newDevice(ptx, p, o)
	if err != nil {
		return nil, err
	}
	return d, nil
}

func newDevice(ptx []byte, p *program.Program, o Options) (*device, error) {
	d := &device{Options: o, program: p, channels: map[string]*channel{}, transfers: map[ir.Op]stream{}, joins: map[int]cu.Event{}}
	var err error
	if d.gpu, err = cu.GetDevice(o.Card.Ordinal); err == nil {
		d.context, err = d.gpu.RetainPrimaryCtx()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%v: %w", o.Card, check("opening it", err)), d.closeHost())
	}
	if err := d.do(func() error { return d.open(ptx) }); err != nil {
		return nil, errors.Join(fmt.Errorf("%v: %w", o.Card, err), d.Close())
	}
	return d, nil
}

// do runs f with the GPU's context current, which is a property of a thread, unless the device has failed.
func (d *device) do(f func() error) error {
	if d.failure == nil {
		d.failure = d.inContext(func() error { return d.abortOn(f()) })
	}
	return d.failure
}

// abortOn stops the other ranks after a failure, and then this one's collectives, on the thread that NCCL may have been working for.
func (d *device) abortOn(failure error) error {
	if failure != nil && d.world != nil {
		d.world.Abort(failure)
	}
	if failure != nil && d.cohort != nil {
		_ = d.abort() // it could only repeat the failure
	}
	return failure
}

func (d *device) inContext(f func() error) error {
	goruntime.LockOSThread()
	defer goruntime.UnlockOSThread()
	if err := cu.SetCurrentContext(d.context); err != nil {
		return check("cuCtxSetCurrent", err)
	}
	return f()
}

func (d *device) onClose(release func() error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.releases = append(d.releases, release)
}

func (d *device) open(ptx []byte) (err error) {
	if d.arena, err = d.allocate(d.program.ArenaBytes); err != nil {
		return err
	}
	if d.mailbox.memory, err = d.newPinned(mailboxBytes(d.program)); err != nil {
		return err
	}
	if err := d.openHost(); err != nil {
		return err
	}
	if d.fork, err = d.newEvent(cu.DisableTiming); err != nil {
		return err
	}
	if _, err := d.loadKernels(ptx, d.program.Kernels); err != nil {
		return err
	}
	if d.compute, err = d.newStream(ordinary); err != nil {
		return err
	}
	return d.compute.Clear(d.arena)
}

func (d *device) allocate(size int) ([]byte, error) {
	address, err := cu.MemAlloc(int64(max(size, 1)))
	if errors.Is(err, cu.OutOfMemory) {
		if free, _, err := cu.MemInfo(); err == nil {
			return nil, fmt.Errorf("%w: a rank needs %s, and %s is free", ErrNoMemory, show.Bytes(size), show.Bytes(int(free)))
		}
	}
	if err != nil {
		return nil, check("cuMemAlloc", err)
	}
	d.onClose(func() error { return check("cuMemFree", cu.MemFree(address)) })
	return gpuMemory(address, size), nil
}

// kernel is one that the driver has compiled, unless it is for the host.
type kernel struct {
	program.Kernel
	function cu.Function
}

func (d *device) kernel(index int) kernel {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.kernels[index]
}

// loadKernels has the driver compile a module, and returns the index of its first kernel.
func (d *device) loadKernels(ptx []byte, kernels []program.Kernel) (first int, err error) {
	if len(kernels) == 0 {
		return 0, nil
	}
	log := &cu.JITErrorLogBuffer{Buffer: make([]byte, 4096)}
	module, err := cu.LoadDataEx(string(ptx), log)
	if said, _, _ := bytes.Cut(log.Buffer, []byte{0}); err != nil {
		return 0, fmt.Errorf("%w; the driver, which is for CUDA %s, says: %s", check("compiling the PTX", err), release(d.Card.Driver), said)
	}
	d.onClose(func() error { return check("cuModuleUnload", module.Unload()) })
	loaded := make([]kernel, len(kernels))
	for i, k := range kernels {
		if loaded[i].Kernel = k; k.Host {
			continue
		}
		f, err := module.Function(k.Name)
		if err = check("cuModuleGetFunction", err); err == nil {
			err = allowShared(f, k.Shared)
		}
		if err != nil {
			return 0, fmt.Errorf("kernel %q: %w", k.Name, err)
		}
		loaded[i].function = f
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.kernels = append(d.kernels, loaded...)
	return len(d.kernels) - len(loaded), nil
}

func (d *device) newPinned(size int) ([]byte, error) {
	memory, err := allocatePinned(size)
	if err == nil {
		d.onClose(func() error { return check("cuMemFreeHost", cu.MemFreeHost(hostAddress(memory))) })
	}
	return memory, err
}

// The priorities of streams. An urgent one's kernels get the next free processor, as other ranks are waiting for them.
const (
	ordinary = 0
	urgent   = -1
)

func (d *device) newStream(priority int) (stream, error) {
	s, err := cu.MakeStreamWithPriority(priority, cu.NonBlocking)
	if err == nil {
		d.onClose(func() error { return check("cuStreamDestroy", s.Destroy()) })
	}
	return stream{s}, check("cuStreamCreateWithPriority", err)
}

func (d *device) newEvent(flags cu.EventFlags) (cu.Event, error) {
	e, err := cu.MakeEvent(flags)
	if err == nil {
		d.onClose(func() error { return check("cuEventDestroy", cu.DestroyEvent(&e)) })
	}
	return e, check("cuEventCreate", err)
}
