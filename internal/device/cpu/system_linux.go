package cpu

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// adviseHugePages asks for fewer TLB misses. A kernel that declines only makes the run slower.
func adviseHugePages(memory []byte) { _ = unix.Madvise(memory, unix.MADV_HUGEPAGE) }

// stage gives code a path that is its own until release. The file is in memory, so that no folder
// has to be both writable and mounted for execution.
func stage(code []byte) (path string, release func() error, err error) {
	fd, err := unix.MemfdCreate("dscc-kernels", unix.MFD_CLOEXEC)
	if err != nil {
		return "", nil, err
	}
	file := os.NewFile(uintptr(fd), "dscc-kernels")
	if _, err := file.Write(code); err != nil {
		return "", nil, errors.Join(err, file.Close())
	}
	return fmt.Sprintf("/proc/self/fd/%d", fd), file.Close, nil
}
