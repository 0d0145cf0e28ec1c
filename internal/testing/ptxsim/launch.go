package ptxsim

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"github.com/dscc-dev/dscc/internal/program"
)

// The limits of the hardware.
const (
	warpSize        = 32
	maxBlockSize    = 1024
	maxStaticShared = 48 << 10
)

// maxShared is how much shared memory a block may ask for.
var maxShared = map[string]int{"sm_80": 163 << 10, "sm_89": 99 << 10, "sm_90a": 227 << 10}

// Grid is the shape of a one-dimensional launch.
type Grid struct {
	Blocks, Threads int
	SharedBytes     int // of dynamic shared memory
}

// Launch runs a kernel whose parameters are all pointers, one to each buffer.
// Buffers may overlap. Each is taken to start at a well-aligned address.
func (m *Module) Launch(kernel string, grid Grid, buffers ...[]byte) error {
	args := make([]any, len(buffers))
	for i, b := range buffers {
		args[i] = b
	}
	return m.Run(kernel, grid, args...)
}

// LaunchKernel runs a kernel of a program as the runtime would: on one pointer to each buffer, and then its tensor maps.
func (m *Module) LaunchKernel(k program.Kernel, buffers ...[]byte) error {
	var args []any
	for _, b := range buffers {
		args = append(args, b)
	}
	for _, tensorMap := range k.TensorMaps {
		args = append(args, TensorMap{tensorMap, buffers[tensorMap.Buffer]})
	}
	return m.Run(k.Name, Grid{Blocks: k.Tasks, Threads: k.Threads, SharedBytes: k.Shared}, args...)
}

// Run is the general form of [Module.Launch]. An argument is a []byte, a [TensorMap], a uint32, a uint64 or a float32.
func (m *Module) Run(kernel string, grid Grid, args ...any) error {
	_, err := m.run(kernel, grid, args)
	return err
}

func (m *Module) run(kernel string, grid Grid, args []any) (*launch, error) {
	k := m.kernels[kernel]
	if k == nil {
		return nil, fmt.Errorf("the PTX has no kernel %q", kernel)
	}
	l := &launch{kernel: k, grid: grid}
	err := catch(func() {
		l.checkGrid(max(maxShared[m.target], maxStaticShared))
		l.allocateVariables()
		l.bind(args)
		l.allocateThreads()
		for b := range grid.Blocks {
			l.runBlock(b)
		}
	})
	switch t := l.current; {
	case err == nil:
		return l, nil
	case t == nil:
		return nil, fmt.Errorf("kernel %s: %w", kernel, err)
	default:
		return nil, fmt.Errorf("kernel %s, %s, %s: %w", kernel, l.describe(l.block, t.agent()), t.position(), err)
	}
}

// launch is one run of a kernel. Its blocks run one after another, on the same threads.
type launch struct {
	kernel             *kernel
	grid               Grid
	buffers, variables []array

	threads   []thread
	warps     []warp
	beginning *past
	running

	current      *thread           // the one to blame for an error
	present      [warpSize]*thread // the lanes of the warp instruction that runs
	widened      []float64         // the operands of the multiply that runs
	lastAcquired acquisition
}

// running is the state of the block that runs.
type running struct {
	block          uint32 // from 1
	barriers       [namedBarriers]namedBarrier
	mbarriers      []*mbarrier
	spareRegisters int     // for each lane of one warp
	visits         []visit // that cells have no room for
}

func (l *launch) describe(block uint32, a agent) string {
	if int(a) < len(l.threads) {
		return fmt.Sprintf("thread %d of block %d", a, block-1)
	}
	if i := slices.IndexFunc(l.mbarriers, func(b *mbarrier) bool { return b.agent == a }); i >= 0 && block == l.block {
		return "a copy that signals " + l.mbarriers[i].name
	}
	return fmt.Sprint("a copy of block ", block-1)
}

func (l *launch) checkGrid(sharedLimit int) {
	switch k, g := l.kernel, l.grid; {
	case g.Threads < 1 || g.Threads > maxBlockSize || g.Blocks < 1 || g.Blocks > math.MaxInt32/g.Threads:
		failf("cannot launch %d blocks of %d threads", g.Blocks, g.Threads)
	case g.SharedBytes < 0 || g.SharedBytes > sharedLimit:
		failf("cannot launch with %d bytes of dynamic shared memory", g.SharedBytes)
	case k.maxThreads != 0 && g.Threads > k.maxThreads:
		failf("it takes at most %d threads, not %d", k.maxThreads, g.Threads)
	case k.registersAtEntry()*g.Threads > registerFile:
		failf("cannot launch %d threads of %d registers", g.Threads, k.registersAtEntry())
	case k.requiredThreads != 0 && g.Threads != k.requiredThreads:
		failf("it takes exactly %d threads, not %d", k.requiredThreads, g.Threads)
	}
}

func (l *launch) allocateVariables() {
	staticShared := 0
	for _, v := range l.kernel.variables {
		a := array{name: v.name, space: v.space, address: l.kernel.place(v), size: v.size}
		if v.dynamic {
			a.size = l.grid.SharedBytes
		} else if v.space == sharedSpace {
			staticShared += v.size
		}
		a.data = make([]byte, a.size)
		copy(a.data, v.init)
		switch v.space {
		case localSpace:
			a.data = bytes.Repeat([]byte{0xFF}, a.size*l.grid.Threads)
		case sharedSpace, globalSpace:
			a.history = newHistory(a.size)
		}
		l.variables = append(l.variables, a)
	}
	if staticShared > maxStaticShared {
		failf("it has %d bytes of static shared memory, and the limit is %d", staticShared, maxStaticShared)
	}
}

// bind stores the arguments in parameter space.
func (l *launch) bind(args []any) {
	if len(args) != len(l.kernel.params) {
		failf("it takes %d arguments, not %d", len(l.kernel.params), len(args))
	}
	for i, p := range l.kernel.params {
		value := l.encodeArgument(i, args[i])
		if len(value) != p.size {
			failf("argument %d is a %T, and the parameter has %d bytes", i, args[i], p.size)
		}
		copy(l.variables[0].data[p.offset:], value)
	}
	shareHistories(l.buffers)
}

func (l *launch) encodeArgument(i int, arg any) []byte {
	switch arg := arg.(type) {
	case []byte:
		return binary.LittleEndian.AppendUint64(nil, l.addBuffer(i, arg))
	case TensorMap:
		encoded, err := EncodeTensorMap(l.addBuffer(i, arg.Data)+uint64(arg.Offset), arg.TensorMap)
		if err != nil {
			failf("argument %d: %w", i, err)
		}
		return encoded[:]
	case uint64:
		return binary.LittleEndian.AppendUint64(nil, arg)
	case uint32:
		return binary.LittleEndian.AppendUint32(nil, arg)
	case float32:
		return binary.LittleEndian.AppendUint32(nil, math.Float32bits(arg))
	}
	return nil
}

func (l *launch) addBuffer(argument int, data []byte) (address uint64) {
	address = windowMiddle(len(l.buffers), bufferWindow)
	l.buffers = append(l.buffers, array{name: fmt.Sprint("argument ", argument), space: globalSpace, address: address, size: len(data), data: data})
	return address
}

// shareHistories gives buffers that overlap in host memory one history, so that a race through two pointers is seen.
func shareHistories(buffers []array) {
	start := func(a *array) int { return int(uintptr(unsafe.Pointer(unsafe.SliceData(a.data)))) }
	var sorted []*array
	for i := range buffers {
		sorted = append(sorted, &buffers[i])
	}
	slices.SortFunc(sorted, func(a, b *array) int { return cmp.Compare(start(a), start(b)) })
	for len(sorted) > 0 {
		base, size, n := start(sorted[0]), 0, 0
		for ; n == 0 || n < len(sorted) && start(sorted[n]) < base+size; n++ {
			size = max(size, start(sorted[n])-base+sorted[n].size)
		}
		h := newHistory(size)
		for _, a := range sorted[:n] {
			a.history, a.offset = h, start(a)-base
		}
		sorted = sorted[n:]
	}
}
