//go:build !linux

package cpu

import (
	"errors"
	"os"
)

func adviseHugePages([]byte) {}

// stage gives code a path that is its own until release.
func stage(code []byte) (path string, release func() error, err error) {
	file, err := os.CreateTemp("", "dscc-kernels-*.so")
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
