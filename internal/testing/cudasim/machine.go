//go:build cuda

package main

import (
	"errors"
	"fmt"
	"log"
	"maps"
	"regexp"
	"slices"
	"sync"
	"time"
)

// machine is the GPUs, and the processes that use them. Everything happens under mu.
type machine struct {
	gpus, capability, memory int
	driver, nccl             int // their versions

	mu        sync.Mutex
	processes map[int]*process
	cliques   map[int]*clique // by unique id
	tick      int             // counts calls, and makes handles
	faults    int
	calls     map[string]int
}

func newMachine() *machine {
	return &machine{processes: map[int]*process{}, cliques: map[int]*clique{}, calls: map[string]int{}}
}

type process struct {
	*machine
	contexts map[int]*context // by GPU
	handles  map[int]handle
	memories []*memory
	ranges   int  // that are open
	sticky   int  // the status that all its work now gets
	excused  bool // it has met a defect that it asked for, and may leave anything unfreed
}

// context is a process's primary context on a GPU.
type context struct {
	gpu, retained int
	pending       []*op  // those that may not have run
	lastLaunch    launch // of any communicator
	gaveUp        bool   // it has aborted a communicator, and made none since
}

type handle struct {
	context *context
	object  any
}

type thread struct {
	*process
	context   *context
	capturing int
	depth     int // of NVTX ranges
	grouping  int // depth of ncclGroupStart
	grouped   []*transfer
	aborting  bool // the group has an abort
	unjoined  bool // it has started a job of NCCL's that no call has joined
}

type fault struct{ error }

func faultf(format string, args ...any) { panic(fault{fmt.Errorf(format, args...)}) }

// functions has the libraries' functions, by name.
var functions = map[string]func(*call){}

func define(table map[string]func(*call)) { maps.Copy(functions, table) }

var needsNoContext = regexp.MustCompile(`^(cuInit|cuDriver|cuDevice|range|ncclGetVersion)`)

func (m *machine) answer(pid int, c *call) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.processes[pid] == nil {
		m.processes[pid] = &process{machine: m, contexts: map[int]*context{}, handles: map[int]handle{}}
	}
	if c.process = m.processes[pid]; c.sticky != 0 && !needsNoContext.MatchString(c.function) {
		c.status = c.sticky
		return
	}
	defer func() {
		switch r := recover().(type) {
		case nil:
		case trapped:
			c.status = c.sticky
		case fault:
			log.Printf("FAULT in %s: %v", c.function, r)
			c.status, c.sticky = misused, misused
			m.faults++
		default:
			panic(r)
		}
	}()
	m.tick++
	m.calls[c.function]++
	functions[c.function](c)
}

// timeout is how long a call blocks before that counts as a hang.
const timeout = time.Minute

// await lets other threads make calls until a condition holds, and reports whether it did in time.
func (m *machine) await(limit time.Duration, condition func() bool) bool {
	for start := time.Now(); !condition(); {
		if time.Since(start) > limit {
			return false
		}
		m.mu.Unlock()
		time.Sleep(time.Millisecond)
		m.mu.Lock()
	}
	return true
}

func (t *thread) current() *context {
	if t.context == nil || t.context.retained == 0 {
		faultf("the thread has no current context")
	}
	return t.context
}

func (t *thread) register(object any) int {
	t.tick++
	t.handles[t.tick] = handle{t.current(), object}
	return t.tick
}

func lookUp[T any](t *thread, number int) T {
	h := t.handles[number]
	object, ok := h.object.(T)
	if !ok || h.context != t.current() {
		faultf("%#x is no %T of the current context", number, object)
	}
	return object
}

func destroy[T any](c *call) {
	lookUp[T](c.thread, c.args[0])
	delete(c.handles, c.args[0])
}

// verdict is on a command that has succeeded.
func (m *machine) verdict() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	log.Printf("%d kernel launches, %d graph launches, %d NCCL groups, %d NVTX ranges, %d tensor maps",
		m.calls["cuLaunchKernel"], m.calls["cuGraphLaunch"], m.calls["ncclGroupEnd"], m.calls["rangePush"], m.calls["cuTensorMapEncodeTiled"])
	if m.faults > 0 {
		return errors.New("there were faults")
	}
	left := map[string]int{}
	for _, p := range m.processes {
		if p.excused {
			continue
		}
		left["allocations"] += len(p.memories)
		left["NVTX ranges"] += p.ranges
		for _, c := range p.contexts {
			left["contexts"] += c.retained
		}
		for _, h := range p.handles {
			left[fmt.Sprintf("%T", h.object)]++
		}
	}
	if slices.ContainsFunc(slices.Collect(maps.Values(left)), func(n int) bool { return n != 0 }) {
		return fmt.Errorf("the command did not free %v", left)
	}
	return nil
}

func init() {
	define(map[string]func(*call){
		"cuInit":             func(*call) {},
		"cuDriverGetVersion": func(c *call) { c.value = c.driver },
		"cuDeviceGetCount":   func(c *call) { c.value = c.gpus },
		"cuDeviceGetName":    func(*call) {},
		"cuDeviceTotalMem":   func(c *call) { c.value = c.memory },
		"cuDeviceGet": func(c *call) {
			if c.value = c.args[0]; c.value < 0 || c.value >= c.gpus {
				c.status = invalidDevice
			}
		},
		"cuDeviceGetAttribute": func(c *call) {
			c.value = map[int]int{capabilityMajor: c.capability / 10, capabilityMinor: c.capability % 10, processorCount: 132, cacheBytes: 4096}[c.args[0]]
		},
		"cuDevicePrimaryCtxRetain": func(c *call) {
			gpu := c.args[0]
			if c.contexts[gpu] == nil {
				c.contexts[gpu] = &context{gpu: gpu}
			}
			c.contexts[gpu].retained++
			c.value = gpu + 1
		},
		"cuDevicePrimaryCtxRelease": func(c *call) { c.contexts[c.args[0]].retained-- },
		"cuCtxSetCurrent":           func(c *call) { c.context = c.contexts[c.args[0]-1] },
		"cuCtxSynchronize":          func(c *call) { c.synchronise() },
		"rangePush":                 func(c *call) { c.depth, c.ranges = c.depth+1, c.ranges+1 },
		"rangePop": func(c *call) {
			if c.depth, c.ranges = c.depth-1, c.ranges-1; c.depth < 0 {
				faultf("the thread has no range open")
			}
		},
	})
}
