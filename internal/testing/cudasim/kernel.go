//go:build cuda

package main

import (
	"encoding/binary"
	"fmt"
	"regexp"
	"slices"
	"strconv"

	"github.com/dscc-dev/dscc/internal/testing/ptxsim"
)

// defaultShared is the dynamic shared memory that a kernel may have without asking.
const defaultShared = 48 << 10

type module struct {
	*ptxsim.Module
	functions []int // handles
}

type function struct {
	module    *module
	name      string
	maxShared int
}

var targetLine = regexp.MustCompile(`(?m)^\.target sm_(\d+)(a?)`)

func loadModule(c *call) {
	c.forbidInCapture()
	parsed, err := ptxsim.Parse(string(c.data))
	if target := targetLine.FindSubmatch(c.data); err == nil && target != nil {
		if needs, _ := strconv.Atoi(string(target[1])); needs > c.capability || needs < c.capability && len(target[2]) > 0 {
			err = fmt.Errorf("%s does not run on compute capability %d", target[0], c.capability)
		}
	}
	if err != nil {
		c.status, c.text = invalidPTX, err.Error()
		return
	}
	c.value = c.register(&module{Module: parsed})
}

func unloadModule(c *call) {
	for _, handle := range lookUp[*module](c.thread, c.args[0]).functions {
		delete(c.handles, handle)
	}
	destroy[*module](c)
}

func getFunction(c *call) {
	m, name := lookUp[*module](c.thread, c.args[0]), string(c.data)
	parameters, found := m.Parameters(name)
	if !found {
		c.status = notFound
		return
	}
	handle := c.register(&function{m, name, defaultShared})
	m.functions, c.value = append(m.functions, handle), parameters<<32|handle
}

func launchKernel(c *call) {
	f, grid := lookUp[*function](c.thread, c.args[1]), ptxsim.Grid{Blocks: c.args[2], Threads: c.args[3], SharedBytes: c.args[4]}
	if grid.SharedBytes > f.maxShared {
		faultf("kernel %s is allowed %d bytes of dynamic shared memory, and asks for %d", f.name, f.maxShared, grid.SharedBytes)
	}
	var arena *memory
	var offsets []int
	for pointer := range slices.Chunk(c.data, 8) {
		r := c.find(int(binary.NativeEndian.Uint64(pointer)), 0, false)
		if arena != nil && r.memory != arena || r.Begin%16 != 0 {
			faultf("the buffers of kernel %s are not all aligned, and in one allocation", f.name)
		}
		arena, offsets = r.memory, append(offsets, r.Begin)
	}
	c.queue(c.stream(), task{name: "kernel " + f.name, run: func(o *op) bool {
		read, written, err := f.module.LaunchIn(arena.data, f.name, grid, offsets)
		if err != nil {
			faultf("%v", err)
		}
		arena.touch(o, false, read...)
		arena.touch(o, true, written...)
		return true
	}})
}

func init() {
	define(map[string]func(*call){
		"cuModuleLoadDataEx":  loadModule,
		"cuModuleUnload":      unloadModule,
		"cuModuleGetFunction": getFunction,
		"cuLaunchKernel":      launchKernel,
		"cuFuncSetAttribute": func(c *call) {
			if c.args[1] != maxSharedBytes {
				faultf("attribute %d is not modelled", c.args[1])
			}
			lookUp[*function](c.thread, c.args[0]).maxShared = c.args[2]
		},
	})
}
