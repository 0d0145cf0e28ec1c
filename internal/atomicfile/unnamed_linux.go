package atomicfile

import (
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// createUnnamed makes a file in dir that vanishes with the process, unless link gives it a name.
func createUnnamed(dir string, mode fs.FileMode) (f *os.File, link func(name string) error, err error) {
	if f, err = os.OpenFile(dir, os.O_WRONLY|unix.O_TMPFILE, mode); err != nil {
		return nil, nil, err
	}
	descriptor := fmt.Sprint("/proc/self/fd/", f.Fd())
	if _, err := os.Stat(descriptor); err != nil {
		_ = f.Close()
		return nil, nil, err
	}
	return f, func(name string) error {
		return unix.Linkat(unix.AT_FDCWD, descriptor, unix.AT_FDCWD, name, unix.AT_SYMLINK_FOLLOW)
	}, nil
}
