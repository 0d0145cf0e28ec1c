package cpu

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"
)

// adviseHugePages asks for fewer TLB misses. A kernel that declines only makes the run slower.
func adviseHugePages(memory []byte) { _ = unix.Madvise(memory, unix.MADV_HUGEPAGE) }

// stage gives code a path that is its own until release. The file is in memory, so that no folder
// has to be both writable and mounted for execution.
//
// The descriptor is bare, since the garbage collector would close an [os.File] whose library is still loaded. The
// number would then be used again, and the dynamic linker would answer that path with the old library.
func stage(code []byte) (path string, release func() error, err error) {
	fd, err := unix.MemfdCreate("dscc-kernels", unix.MFD_CLOEXEC)
	if err != nil {
		return "", nil, err
	}
	release = sync.OnceValue(func() error { return unix.Close(fd) })
	for len(code) > 0 {
		n, err := unix.Write(fd, code)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return "", nil, errors.Join(err, release())
		}
		code = code[max(n, 0):]
	}
	return fmt.Sprintf("/proc/self/fd/%d", fd), release, nil
}
