//go:build cuda

package cuda

// This file has the calls that gorgonia.org/cu lacks.

// #cgo LDFLAGS: -lcuda -ldl
// #include <cuda.h>
// #include <nvtx3/nvToolsExt.h>
//
// static void pushRange(_GoString_ name) { nvtxRangePushA(_GoStringPtr(name)); }
// static void popRange(void) { nvtxRangePop(); }
import "C"

import (
	"errors"
	"fmt"
	"reflect"
	"time"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/dscc-dev/dscc/internal/show"
)

// check names the call that an error came from. gorgonia.org/cu gives the driver's results a type that it
// does not export, and has no name for the newer ones.
func check(call string, err error) error {
	if err == nil {
		return nil
	} else if result := reflect.ValueOf(err); result.CanInt() {
		return status(call, C.CUresult(result.Int()))
	}
	return fmt.Errorf("CUDA: %s: %w", call, err)
}

func status(call string, result C.CUresult) error {
	switch result {
	case C.CUDA_SUCCESS:
		return nil
	case C.CUDA_ERROR_OUT_OF_MEMORY:
		return fmt.Errorf("%w for %s", ErrNoMemory, call)
	case C.CUDA_ERROR_ILLEGAL_ADDRESS, C.CUDA_ERROR_LAUNCH_TIMEOUT, C.CUDA_ERROR_ASSERT, C.CUDA_ERROR_HARDWARE_STACK_ERROR, C.CUDA_ERROR_ILLEGAL_INSTRUCTION,
		C.CUDA_ERROR_MISALIGNED_ADDRESS, C.CUDA_ERROR_INVALID_ADDRESS_SPACE, C.CUDA_ERROR_INVALID_PC, C.CUDA_ERROR_LAUNCH_FAILED:
		return fmt.Errorf("CUDA: %s: %w: %s", call, ErrFault, nameOf(result))
	}
	return fmt.Errorf("CUDA: %s: %s", call, nameOf(result))
}

func nameOf(result C.CUresult) string {
	var name *C.char
	if C.cuGetErrorName(result, &name) != C.CUDA_SUCCESS {
		return fmt.Sprint("error ", result)
	}
	return fmt.Sprintf("%s (%d)", C.GoString(name), result)
}

// elapsed is the GPU's time between two events that have both happened.
func elapsed(start, end cu.Event) (time.Duration, error) {
	milliseconds, err := start.Elapsed(end)
	return time.Duration(milliseconds * float64(time.Millisecond)), check("cuEventElapsedTime", err)
}

// allocatePinned returns host memory that copies can reach without the host's help.
func allocatePinned(size int) ([]byte, error) {
	var memory unsafe.Pointer
	result := C.cuMemHostAlloc(&memory, C.size_t(size), 0)
	if result == C.CUDA_ERROR_OUT_OF_MEMORY {
		return nil, errCannotPin(size)
	}
	if err := status("cuMemHostAlloc", result); err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(memory), size), nil
}

// pin does the same for memory that the host already has.
func pin(memory []byte) error {
	result := C.cuMemHostRegister(hostAddress(memory), C.size_t(len(memory)), 0)
	if result == C.CUDA_ERROR_OUT_OF_MEMORY {
		return errCannotPin(len(memory))
	}
	return status("cuMemHostRegister", result)
}

func unpin(memory []byte) error {
	return status("cuMemHostUnregister", C.cuMemHostUnregister(hostAddress(memory)))
}

func errCannotPin(size int) error {
	return fmt.Errorf("the host cannot pin %s for copies to and from the GPU; free some memory, or raise ulimit -l", show.Bytes(size))
}

// allowShared lets a kernel's blocks have that much dynamic shared memory. Without it, they get at most 48 KB.
func allowShared(f cu.Function, bytes int) error {
	return status("cuFuncSetAttribute", C.cuFuncSetAttribute(handleOf(f), C.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, C.int(bytes)))
}

// graph is recorded work, which one call replays.
type graph struct{ exec C.CUgraphExec }

// capture records what queue puts on s, and on any stream that it makes wait for s. None of it runs yet.
func (s stream) capture(queue func() error) (g graph, err error) {
	// Other ranks may share the context, and may meanwhile make calls that a global capture forbids.
	if err := status("cuStreamBeginCapture", C.cuStreamBeginCapture(C.CUstream(s.Handle()), C.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)); err != nil {
		return g, err
	}
	var recording C.CUgraph
	err = queue()
	if ended := status("cuStreamEndCapture", C.cuStreamEndCapture(C.CUstream(s.Handle()), &recording)); ended != nil {
		return g, errors.Join(err, ended)
	}
	if err == nil { // without the flag, every kernel would get the priority of s
		err = status("cuGraphInstantiate", C.cuGraphInstantiateWithFlags(&g.exec, recording, C.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY))
	}
	return g, errors.Join(err, status("cuGraphDestroy", C.cuGraphDestroy(recording)))
}

// upload has the driver take the memory that g needs now, and not at its first launch.
func (g graph) upload(s stream) error {
	return status("cuGraphUpload", C.cuGraphUpload(g.exec, C.CUstream(s.Handle())))
}

func (g graph) launch(s stream) error {
	return status("cuGraphLaunch", C.cuGraphLaunch(g.exec, C.CUstream(s.Handle())))
}

func (g graph) destroy() error { return status("cuGraphExecDestroy", C.cuGraphExecDestroy(g.exec)) }

// label is the name of a range on a profiler's timeline. With no profiler, a range costs a test of a pointer.
type label string

func newLabel(name string) label { return label(name + "\x00") }

func (l label) push() { C.pushRange(string(l)) }
func (label) pop()    { C.popRange() }
