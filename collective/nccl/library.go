//go:build cuda

package nccl

// #cgo LDFLAGS: -ldl
// #include <dlfcn.h>
// #include <stdlib.h>
// #include "abi.h"
import "C"

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"sync"
	"unsafe"
)

// oldestVersion is 2.19.1, in NCCL's own numbering. Before it, aborts from several threads could hang.
const oldestVersion = 21901

// library holds the addresses of NCCL's functions.
type library struct {
	getVersion, getErrorString, getUniqueID, commInitRank, commGetAsyncError, commDestroy, commAbort unsafe.Pointer
	groupStart, groupEnd, allReduce, reduceScatter, reduce, allGather, broadcast, send, recv         unsafe.Pointer

	version int
}

// Version loads NCCL, unless it is loaded, and says which release it is.
func Version() (string, error) {
	l, err := load()
	if err != nil {
		return "", err
	}
	return release(l.version), nil
}

func release(code int) string { return fmt.Sprintf("%d.%d.%d", code/10000, code/100%100, code%100) }

var load = sync.OnceValues(func() (*library, error) {
	l, err := open(cmp.Or(os.Getenv("DSCC_NCCL"), "libnccl.so.2"))
	if err != nil {
		return nil, fmt.Errorf("loading NCCL: %w; install NCCL %s or later, and put libnccl.so.2 on LD_LIBRARY_PATH or name it in DSCC_NCCL",
			err, release(oldestVersion))
	}
	return l, nil
})

func open(path string) (*library, error) {
	runtime.LockOSThread() // dlerror is the thread's
	defer runtime.UnlockOSThread()
	name := C.CString(path)
	defer C.free(unsafe.Pointer(name))
	handle := C.dlopen(name, C.RTLD_NOW|C.RTLD_LOCAL)
	if handle == nil {
		return nil, fmt.Errorf("%s", C.GoString(C.dlerror()))
	}
	l := new(library)
	for _, f := range []struct {
		name    string
		address *unsafe.Pointer
	}{
		{"GetVersion", &l.getVersion}, {"GetErrorString", &l.getErrorString}, {"GetUniqueId", &l.getUniqueID},
		{"CommInitRank", &l.commInitRank}, {"CommGetAsyncError", &l.commGetAsyncError}, {"CommDestroy", &l.commDestroy}, {"CommAbort", &l.commAbort},
		{"GroupStart", &l.groupStart}, {"GroupEnd", &l.groupEnd}, {"AllReduce", &l.allReduce}, {"ReduceScatter", &l.reduceScatter},
		{"Reduce", &l.reduce}, {"AllGather", &l.allGather}, {"Broadcast", &l.broadcast}, {"Send", &l.send}, {"Recv", &l.recv},
	} {
		if *f.address = symbol(handle, f.name); *f.address == nil {
			return nil, fmt.Errorf("%s has no nccl%s", path, f.name)
		}
	}
	var version C.int
	if err := l.check("GetVersion", C.callGetVersion(l.getVersion, &version)); err != nil {
		return nil, err
	}
	if l.version = int(version); l.version < oldestVersion {
		return nil, fmt.Errorf("%s is too old (version code %d)", path, l.version)
	}
	return l, nil
}

func symbol(handle unsafe.Pointer, function string) unsafe.Pointer {
	name := C.CString("nccl" + function)
	defer C.free(unsafe.Pointer(name))
	return C.dlsym(handle, name)
}

func (l *library) check(function string, result C.uint) error {
	if result == C.ncclSuccess {
		return nil
	}
	return fmt.Errorf("nccl%s: %s; NCCL_DEBUG=WARN says more", function, C.GoString(C.callGetErrorString(l.getErrorString, result)))
}
