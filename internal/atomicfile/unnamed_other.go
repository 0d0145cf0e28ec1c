//go:build !linux

package atomicfile

import (
	"errors"
	"io/fs"
	"os"
)

func createUnnamed(string, fs.FileMode) (*os.File, func(string) error, error) {
	return nil, nil, errors.ErrUnsupported
}
