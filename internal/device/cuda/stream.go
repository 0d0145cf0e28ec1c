//go:build cuda

package cuda

import (
	"context"
	"unsafe"

	"gorgonia.org/cu"
)

// stream is a queue of work on a GPU. Its methods take GPU memory as slices, which only give an address
// and a length: the host must not touch their elements.
type stream struct{ cu.Stream }

func gpuMemory(address cu.DevicePtr, size int) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&address)), size)
}

func hostAddress(memory []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(memory)) }
func gpuAddress(memory []byte) cu.DevicePtr    { return cu.DevicePtr(uintptr(hostAddress(memory))) }

// Handle is the CUstream.
func (s stream) Handle() unsafe.Pointer { return unsafe.Pointer(s.C()) }

// Clear queues the zeroing of some GPU memory.
func (s stream) Clear(memory []byte) error {
	if len(memory) == 0 {
		return nil
	}
	return check("cuMemsetD8Async", cu.MemsetD8Async(gpuAddress(memory), 0, int64(len(memory)), s.Stream))
}

// Copy queues a copy within the GPU.
func (s stream) Copy(dst, src []byte) error {
	if len(src) == 0 || gpuAddress(dst) == gpuAddress(src) {
		return nil
	}
	return check("cuMemcpyDtoDAsync", cu.MemcpyDtoDAsync(gpuAddress(dst), gpuAddress(src), int64(len(src)), s.Stream))
}

func (s stream) upload(dst, pinned []byte) error {
	if len(pinned) == 0 {
		return nil
	}
	return check("cuMemcpyHtoDAsync", cu.MemcpyHtoDAsync(gpuAddress(dst), hostAddress(pinned), int64(len(pinned)), s.Stream))
}

func (s stream) download(pinned, src []byte) error {
	if len(pinned) == 0 {
		return nil
	}
	return check("cuMemcpyDtoHAsync", cu.MemcpyDtoHAsync(hostAddress(pinned), gpuAddress(src), int64(len(pinned)), s.Stream))
}

// mark makes an event stand for all that is on s now.
func (s stream) mark(e cu.Event) error { return check("cuEventRecord", e.Record(s.Stream)) }

// await holds back what is queued on s from now on, until all that an event stands for has finished.
func (s stream) await(e cu.Event) error { return check("cuStreamWaitEvent", s.Wait(e, 0)) }

func (s stream) marking(e cu.Event) action { return func(context.Context) error { return s.mark(e) } }
