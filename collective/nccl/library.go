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

// Releases of NCCL, in its own numbering.
const (
	oldestVersion     = 21901 // before it, aborts from several threads could hang
	groupAbortVersion = 22200
	implicitVersion   = 22600 // of NCCL_LAUNCH_ORDER_IMPLICIT
	mustBlockVersion  = 22600 // with 2.26, PyTorch found communicators that do not block to hang at random
)

// library holds the addresses of NCCL's functions.
type library struct {
	getVersion, getErrorString, getUniqueID                                                  unsafe.Pointer
	commInitRankConfig, commGetAsyncError, commCount, commFinalize, commDestroy, commAbort   unsafe.Pointer
	groupStart, groupEnd, allReduce, reduceScatter, reduce, allGather, broadcast, send, recv unsafe.Pointer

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

var launchOrder struct {
	sync.Once
	implicit bool
}

// OrdersLaunches reports whether NCCL itself keeps the collectives of a GPU's communicators in the order of their launches, whatever
// their streams. NCCL decides that once in a process, so the first caller's wish counts, unless the user has set the variable.
// It must be called before any communicator is made.
func OrdersLaunches(wanted bool) bool {
	const variable = "NCCL_LAUNCH_ORDER_IMPLICIT"
	launchOrder.Do(func() {
		if l, err := load(); err != nil || l.version < implicitVersion {
			return
		}
		if value, set := os.LookupEnv(variable); set {
			launchOrder.implicit = value == "1"
		} else if wanted {
			launchOrder.implicit = os.Setenv(variable, "1") == nil
		}
	})
	return launchOrder.implicit
}

func release(code int) string { return fmt.Sprintf("%d.%d.%d", code/10000, code/100%100, code%100) }

var load = sync.OnceValues(func() (*library, error) {
	named := os.Getenv("DSCC_NCCL")
	l, err := open(cmp.Or(named, libraryName))
	if err != nil && named == "" { // many machines have only PyTorch's
		if path := Beside("python3"); path != "" {
			l, err = open(path)
		}
	}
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
		{"CommInitRankConfig", &l.commInitRankConfig}, {"CommGetAsyncError", &l.commGetAsyncError}, {"CommCount", &l.commCount},
		{"CommFinalize", &l.commFinalize}, {"CommDestroy", &l.commDestroy}, {"CommAbort", &l.commAbort},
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
