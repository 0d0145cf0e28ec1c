//go:build !linux

package cpu

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
)

func adviseHugePages([]byte) {}

var staged atomic.Int64

// stage gives code a path that this process has never used, since the dynamic linker knows a loaded library by its
// path even after something has deleted the file.
func stage(code []byte) (path string, release func() error, err error) {
	file, err := os.CreateTemp("", fmt.Sprintf("dscc-kernels-%d-*.so", staged.Add(1)))
	if err != nil {
		return "", nil, err
	}
	release = func() error { return os.Remove(file.Name()) }
	_, err = file.Write(code)
	if err = errors.Join(err, file.Close()); err != nil {
		return "", nil, errors.Join(err, release())
	}
	return file.Name(), release, nil
}
