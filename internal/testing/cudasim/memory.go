//go:build cuda

package main

import (
	"bytes"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/dscc-dev/dscc/internal/testing/ptxsim"
)

// memory is an allocation: on a GPU, or pinned on the host.
type memory struct {
	context  *context
	pinned   bool
	address  int
	data     []byte
	accesses []access
}

type access struct {
	by    *op
	runs  []ptxsim.Run // in order of address
	write bool
}

// touch records an access, unless it races with an earlier one.
func (m *memory) touch(by *op, write bool, runs ...ptxsim.Run) {
	for _, earlier := range m.accesses {
		if !write && !earlier.write || earlier.by.precedes(by) {
			continue
		}
		if at, found := overlap(earlier.runs, runs); found {
			verbs := map[bool]string{false: "reads", true: "writes"}
			faultf("race at offset %d: %s %s what %s %s, and no stream wait orders them", at, by.name, verbs[write], earlier.by.name, verbs[earlier.write])
		}
	}
	m.accesses = append(m.accesses, access{by, runs, write})
}

func overlap(a, b []ptxsim.Run) (at int, found bool) {
	for len(a) > 0 && len(b) > 0 {
		if at = max(a[0].Begin, b[0].Begin); at < min(a[0].End, b[0].End) {
			return at, true
		}
		if a[0].End > b[0].End {
			a, b = b, a
		}
		a = a[1:]
	}
	return 0, false
}

// region is some bytes of an allocation.
type region struct {
	memory *memory
	ptxsim.Run
}

func (r region) use(by *op, write bool) []byte {
	if r.End == r.Begin {
		return nil
	}
	r.memory.touch(by, write, r.Run)
	return r.memory.data[r.Begin:r.End]
}

func (t *thread) find(address, size int, pinned bool) region {
	for _, m := range t.memories {
		if at := address - m.address; at >= 0 && at+size <= len(m.data) && m.pinned == pinned && m.context == t.current() {
			return region{m, ptxsim.Run{Begin: at, End: at + size}}
		}
	}
	faultf("%d bytes at %#x are not in the current context's %s memory", size, address, map[bool]string{false: "GPU", true: "pinned"}[pinned])
	return region{}
}

// used is how much of a GPU's memory the processes hold that are still alive.
func (m *machine) used(gpu int) (bytes int) {
	for pid, p := range m.processes {
		for _, allocation := range p.memories {
			if !allocation.pinned && allocation.context.gpu == gpu && unix.Kill(pid, 0) == nil {
				bytes += len(allocation.data)
			}
		}
	}
	return bytes
}

func allocate(c *call) {
	c.forbidBesideCollectives()
	c.forbidInCapture()
	gpu, size := c.current().gpu, c.args[1]
	if c.used(gpu)+size > c.memory {
		c.status = outOfMemory
		return
	}
	c.memories = append(c.memories, &memory{context: c.current(), address: c.args[0], data: bytes.Repeat([]byte{0xFF}, size)})
}

func pin(c *call) {
	c.forbidBesideCollectives()
	c.forbidInCapture()
	file, err := os.OpenFile(string(c.data), os.O_RDWR, 0)
	if err != nil {
		faultf("%v", err)
	}
	defer file.Close()
	data, err := unix.Mmap(int(file.Fd()), 0, c.args[1], unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		faultf("%v", err)
	}
	c.memories = append(c.memories, &memory{context: c.current(), pinned: true, address: c.args[0], data: data})
}

func free(pinned bool) func(*call) {
	return func(c *call) {
		c.forbidBesideCollectives()
		c.synchronise()
		m := c.find(c.args[0], 1, pinned).memory
		c.memories = slices.DeleteFunc(c.memories, func(other *memory) bool { return other == m })
		if c.value = len(m.data); !pinned {
			return
		} else if err := unix.Munmap(m.data); err != nil {
			faultf("%v", err)
		}
	}
}

func copyBetween(toHost, fromHost bool) func(*call) {
	return func(c *call) {
		to, from := c.find(c.args[1], c.args[3], toHost), c.find(c.args[2], c.args[3], fromHost)
		if _, found := overlap([]ptxsim.Run{to.Run}, []ptxsim.Run{from.Run}); found && to.memory == from.memory {
			faultf("the two ends of the copy overlap")
		}
		c.queue(c.stream(), task{name: c.function, run: func(o *op) bool {
			copy(to.use(o, true), from.use(o, false))
			return true
		}})
	}
}

func fill(c *call) {
	to := c.find(c.args[1], c.args[3], false)
	c.queue(c.stream(), task{name: c.function, run: func(o *op) bool {
		copy(to.use(o, true), bytes.Repeat([]byte{byte(c.args[2])}, c.args[3]))
		return true
	}})
}

func init() {
	define(map[string]func(*call){
		"cuMemGetInfo":        func(c *call) { c.value = c.memory - c.used(c.current().gpu) },
		"cuMemAlloc":          allocate,
		"cuMemFree":           free(false),
		"cuMemHostAlloc":      pin,
		"cuMemFreeHost":       free(true),
		"cuMemHostRegister":   pin,
		"cuMemHostUnregister": free(true),
		"cuMemcpyHtoDAsync":   copyBetween(false, true),
		"cuMemcpyDtoHAsync":   copyBetween(true, false),
		"cuMemcpyDtoDAsync":   copyBetween(false, false),
		"cuMemsetD8Async":     fill,
	})
}
