//go:build cuda

package main

import (
	"encoding/binary"
	"fmt"
	"log"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/testing/ptxsim"
)

// defaultShared is the dynamic shared memory that a kernel may have without asking.
const defaultShared = 48 << 10

const (
	pointerBytes = 8
	maxThreads   = 1024 // in a block
)

type module struct {
	*ptxsim.Module
	functions []int // handles
}

type function struct {
	module         *module
	name           string
	maxShared      int
	pointers, maps int // its parameters
}

var targetLine = regexp.MustCompile(`(?m)^\.target sm_(\d+)(a?)`)

var versionLine = regexp.MustCompile(`(?m)^\.version (\S+)`)

// firstDrivers has the release of CUDA that brought each version of PTX, from the history in the ISA's last chapter.
var firstDrivers = map[string]int{
	"7.0": 11000, "7.8": 11080, "8.0": 12000, "8.1": 12010, "8.2": 12020, "8.3": 12030, "8.4": 12040, "8.5": 12050, "8.6": 12070, "8.7": 12080, "8.8": 12090,
}

func loadModule(c *call) {
	c.forbidBesideCollectives()
	c.forbidInCapture()
	if version := versionLine.FindSubmatch(c.data); version != nil {
		if first, known := firstDrivers[string(version[1])]; !known || first > c.driver {
			c.status, c.text = unsupportedPTX, fmt.Sprintf("Unsupported %s", version[0])
			return
		}
	}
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
	if _, found := m.Parameters(name); !found {
		c.status = notFound
		return
	}
	f := &function{module: m, name: name, maxShared: defaultShared}
	for _, size := range m.ParameterSizes(name) {
		switch {
		case size == pointerBytes && f.maps == 0:
			f.pointers++
		case size == ptxsim.TensorMapBytes:
			f.maps++
		default:
			faultf("kernel %s takes something other than pointers and then tensor maps", name)
		}
	}
	handle := c.register(f)
	m.functions, c.value = append(m.functions, handle), f.maps<<48|f.pointers<<32|handle
}

func launchKernel(c *call) {
	f, grid := lookUp[*function](c.thread, c.args[1]), ptxsim.Grid{Blocks: c.args[2], Threads: c.args[3], SharedBytes: c.args[4]}
	if grid.SharedBytes > f.maxShared {
		faultf("kernel %s is allowed %d bytes of dynamic shared memory, and asks for %d", f.name, f.maxShared, grid.SharedBytes)
	}
	if grid.Blocks < 1 || grid.Threads < 1 || grid.Threads > maxThreads {
		c.status = invalidValue
		return
	}
	pointers, rest := c.data[:f.pointers*pointerBytes], c.data[f.pointers*pointerBytes:]
	encoded, defect := rest[:f.maps*ptxsim.TensorMapBytes], defectOf(f.name, string(rest[f.maps*ptxsim.TensorMapBytes:]))
	var arena *memory
	offsetOf := func(address uint64) int {
		r := c.find(int(address), 0, false)
		if arena != nil && r.memory != arena || r.Begin%16 != 0 {
			faultf("the buffers of kernel %s are not all aligned, and in one allocation", f.name)
		}
		arena = r.memory
		return r.Begin
	}
	var offsets []int
	for pointer := range slices.Chunk(pointers, pointerBytes) {
		offsets = append(offsets, offsetOf(binary.NativeEndian.Uint64(pointer)))
	}
	var maps []program.TensorMap
	for parameter := range slices.Chunk(encoded, ptxsim.TensorMapBytes) {
		address, m, err := ptxsim.DecodeTensorMap(parameter)
		if err != nil {
			faultf("kernel %s: %v", f.name, err)
		}
		m.Offset = offsetOf(address)
		maps = append(maps, m)
	}
	p, takes := c.process, time.Duration(1000+grid.Blocks*grid.Threads+grid.SharedBytes/16)
	c.queue(c.stream(), task{name: "kernel " + f.name, takes: takes, run: func(o *op) bool {
		if defect == "fault" && p.sticky == 0 {
			p.sticky = illegalAddress
		}
		if p.excused = p.excused || defect == "fault" || defect == "hang"; p.sticky != 0 || defect == "hang" {
			return false
		}
		read, written, err := f.module.LaunchIn(arena.data, f.name, grid, offsets, maps...)
		if err != nil {
			log.Printf("FAULT in kernel %s: %v", f.name, err)
			p.sticky, p.faults = illegalAddress, p.faults+1
			return false
		}
		arena.touch(o, false, read...)
		if arena.touch(o, true, written...); defect == "wrong" {
			spoil(arena.data, written)
		}
		return true
	}})
}

// defectOf is what a value of CUDASIM_KERNEL asks of a kernel, if anything.
func defectOf(kernel, request string) string {
	defect, pattern, _ := strings.Cut(request, ":")
	matches, err := path.Match(pattern, kernel)
	if request != "" && (err != nil || !slices.Contains([]string{"fault", "hang", "wrong"}, defect)) {
		faultf("CUDASIM_KERNEL is %q; give fault, hang or wrong, a colon, and a pattern for the names of kernels", request)
	}
	if !matches {
		return ""
	}
	return defect
}

// spoil flips a bit in every byte. That changes the exponent of a float of any width, and leaves an ordinary one finite.
func spoil(memory []byte, runs []ptxsim.Run) {
	for _, run := range runs {
		for i := run.Begin; i < run.End; i++ {
			memory[i] ^= 0x04
		}
	}
}

func encodeTensorMap(c *call) {
	if c.current(); c.capability < 90 {
		faultf("tensor maps need compute capability 9.0")
	}
	m := program.TensorMap{ElementBytes: c.args[1], Swizzle: c.args[2]}
	for axis := range slices.Chunk(c.data, 3*8) {
		word := func(i int) int { return int(binary.NativeEndian.Uint64(axis[8*i:])) }
		m.Extents, m.Box, m.Strides = append(m.Extents, word(0)), append(m.Box, word(1)), append(m.Strides, word(2))
	}
	m.Strides = m.Strides[1:]
	encoded, err := ptxsim.EncodeTensorMap(uint64(c.args[0]), m)
	if c.text = string(encoded[:]); err != nil {
		log.Print(err)
		c.status = invalidValue
	}
}

func init() {
	define(map[string]func(*call){
		"cuModuleLoadDataEx":     loadModule,
		"cuModuleUnload":         unloadModule,
		"cuModuleGetFunction":    getFunction,
		"cuTensorMapEncodeTiled": encodeTensorMap,
		"cuLaunchKernel":         launchKernel,
		"cuFuncSetAttribute": func(c *call) {
			if c.args[1] != maxSharedBytes {
				faultf("attribute %d is not modelled", c.args[1])
			}
			lookUp[*function](c.thread, c.args[0]).maxShared = c.args[2]
		},
	})
}
