// Package cpu is the device that runs generated code on the host's cores. It needs no cgo.
package cpu

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Library is a shared object of kernels, loaded into this process. All ranks can share one.
type Library struct {
	handle  uintptr
	sums    map[ir.DType]uintptr
	release func() error
}

// Load links the contents of a shared object into the process. It takes bytes, not a path, because the
// dynamic linker expands $ in paths, and takes a file that was replaced for the one it has loaded.
func Load(code []byte) (*Library, error) {
	path, release, err := stage(code)
	if err != nil {
		return nil, fmt.Errorf("loading the compiled code: %w", err)
	}
	handle, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("loading the compiled code: %w", err), release())
	}
	l := &Library{handle: handle, sums: map[ir.DType]uintptr{}, release: release}
	for _, dtype := range []ir.DType{ir.F32, ir.BF16, ir.F16, ir.I64} {
		if l.sums[dtype], err = l.symbol(program.SumKernel(dtype)); err != nil {
			return nil, errors.Join(err, l.Close())
		}
	}
	return l, nil
}

func (l *Library) symbol(name string) (uintptr, error) {
	address, err := purego.Dlsym(l.handle, name)
	if err != nil {
		return 0, fmt.Errorf("the compiled code has no kernel %q", name)
	}
	return address, nil
}

// Close unloads the code. Every device and group that uses it must be closed first.
func (l *Library) Close() error {
	if err := purego.Dlclose(l.handle); err != nil {
		return err // it is still loaded, so its path must stay taken
	}
	return l.release()
}

// frame holds the arguments of a kernel call. purego would allocate a fresh list for each call.
type frame [4]uintptr

// call runs tasks [begin, end) of a kernel. Kernels keep no pointers, and the heap does not move,
// so it is enough that buffers is on the heap and stays alive.
func (f *frame) call(kernel uintptr, buffers []uintptr, begin, end int, scratch []byte) {
	*f = frame{address(buffers), uintptr(begin), uintptr(end), address(scratch)}
	_, _, _ = purego.SyscallN(kernel, f[:]...)
	runtime.KeepAlive(buffers)
}

func address[E any](s []E) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(s))) }

type addition struct {
	frame
	buffers  [2]uintptr
	operands [2][]byte // keeps them on the heap, and alive
}

var additions = sync.Pool{New: func() any { return new(addition) }}

// Add is a [collective.Adder] that uses generated vector loops for the types that gradients have.
func (l *Library) Add(dtype ir.DType, dst, src []byte) {
	sum, generated := l.sums[dtype]
	if !generated {
		collective.Add(dtype, dst, src)
		return
	}
	a := additions.Get().(*addition)
	a.operands = [2][]byte{dst, src[:len(dst)]}
	a.buffers = [2]uintptr{address(dst), address(src)}
	a.call(sum, a.buffers[:], 0, len(dst)/dtype.Size(), nil)
	clear(a.operands[:])
	additions.Put(a)
}
