//go:build cuda

package main

// #include <cuda.h>
// #include "lib/call.h"
import "C"

import (
	"io"
	"log"
	"net"
	"strings"
	"unsafe"
)

// The statuses that the driver's functions return.
const (
	invalidValue   = C.CUDA_ERROR_INVALID_VALUE
	invalidHandle  = C.CUDA_ERROR_INVALID_HANDLE
	outOfMemory    = C.CUDA_ERROR_OUT_OF_MEMORY
	invalidDevice  = C.CUDA_ERROR_INVALID_DEVICE
	invalidPTX     = C.CUDA_ERROR_INVALID_PTX
	unsupportedPTX = C.CUDA_ERROR_UNSUPPORTED_PTX_VERSION
	notFound       = C.CUDA_ERROR_NOT_FOUND
	notReady       = C.CUDA_ERROR_NOT_READY
	unjoined       = C.CUDA_ERROR_STREAM_CAPTURE_UNJOINED
	illegalAddress = C.CUDA_ERROR_ILLEGAL_ADDRESS // after a kernel has trapped
	misused        = C.CUDA_ERROR_UNKNOWN         // after any other fault
)

// inProgress is ncclInProgress, which lib/nccl.c checks.
const inProgress = C.CUDASIM_IN_PROGRESS

// The driver's other constants.
const (
	driverVersion   = C.CUDA_VERSION
	capabilityMajor = C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
	capabilityMinor = C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
	processorCount  = C.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
	cacheBytes      = C.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
	disableTiming   = C.CU_EVENT_DISABLE_TIMING
	maxSharedBytes  = C.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
	nonBlocking     = C.CU_STREAM_NON_BLOCKING
)

// call is one call of a library's function, and its outcome.
type call struct {
	*thread
	function string
	args     [9]int
	data     []byte

	status, value int
	text          string
}

func (m *machine) accept(listener net.Listener) {
	for {
		connection, err := listener.Accept()
		if err != nil {
			return
		}
		go m.serve(connection)
	}
}

// serve answers one thread until it ends.
func (m *machine) serve(connection net.Conn) {
	defer connection.Close()
	for t := new(thread); ; {
		var request C.struct_request
		if _, err := io.ReadFull(connection, bytesOf(&request)); err != nil {
			return
		}
		c := &call{thread: t, function: C.GoString(&request.function[0]), data: make([]byte, request.bytes)}
		for i, arg := range request.args {
			c.args[i] = int(arg)
		}
		if _, err := io.ReadFull(connection, c.data); err != nil {
			return
		}
		m.answer(int(request.process), c)
		reply := C.struct_reply{status: C.uint64_t(c.status), value: C.uint64_t(c.value)}
		copy(bytesOf(&reply.text)[:len(reply.text)-1], c.text)
		if _, err := connection.Write(bytesOf(&reply)); err != nil {
			log.Print(err)
		}
	}
}

func bytesOf[T any](x *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(x)), unsafe.Sizeof(*x)) }

// letters reads a short name that is packed into an argument.
func letters(word int) string { return strings.TrimRight(string(bytesOf(&word)), "\x00") }
