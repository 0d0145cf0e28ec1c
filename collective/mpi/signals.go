package mpi

import (
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
)

// keepSignals notes Go's signal handlers, and returns a function that puts them back. MPI's network
// layers install their own as they load, which would take Go's panics for crashes, and end the process
// on a SIGTERM that should have saved it.
func keepSignals() (restore func()) {
	sigaction, err := purego.Dlsym(purego.RTLD_DEFAULT, "sigaction")
	if err != nil {
		return func() {}
	}
	saved := map[syscall.Signal]*[32]uint64{} // room for any system's struct sigaction
	for _, s := range []syscall.Signal{
		syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGILL, syscall.SIGABRT, syscall.SIGBUS, syscall.SIGFPE,
		syscall.SIGSEGV, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2,
	} {
		saved[s] = new([32]uint64)
		_, _, _ = purego.SyscallN(sigaction, uintptr(s), 0, uintptr(unsafe.Pointer(saved[s])))
	}
	return func() {
		for s, action := range saved {
			_, _, _ = purego.SyscallN(sigaction, uintptr(s), uintptr(unsafe.Pointer(action)), 0)
		}
	}
}
