// Package mapfile gives the bytes of an input file without reading it into memory.
package mapfile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"runtime"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// maxRead is the most bytes taken from a pipe, or from a file that cannot be mapped.
const maxRead = 1 << 30

// File is the content of a file. Bytes is read-only, and valid until Close.
type File struct {
	Bytes   []byte
	mapping *mapping // nil if the file was read
	cleanup runtime.Cleanup
}

// Open maps a file, or reads a pipe to its end.
func Open(path string) (*File, error) {
	file, err := open(path)
	if onPath, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, badinput.Errorf("cannot read %q: %w; check the path", path, onPath.Err)
	}
	if err != nil {
		return nil, badinput.Errorf("cannot read %q: %w", path, err)
	}
	return file, nil
}

func open(path string) (*File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	file, err := load(f)
	if err != nil || file.mapping == nil {
		_ = f.Close()
	}
	return file, err
}

func load(f *os.File) (*File, error) {
	info, err := f.Stat()
	switch {
	case err != nil:
		return nil, err
	case info.IsDir():
		return nil, errors.New("it is a folder; name a file in it")
	case info.Mode()&fs.ModeDevice != 0:
		return nil, errors.New("it is a device; name a file")
	case info.Mode().IsRegular() && info.Size() > 0:
		if m, err := newMapping(f, int(info.Size()), true); err == nil {
			return &File{Bytes: m.data, mapping: m}, nil
		}
	}
	data, err := io.ReadAll(io.LimitReader(f, maxRead+1))
	if len(data) > maxRead {
		return nil, fmt.Errorf("it cannot be mapped, and is over the limit of %d bytes for such input; save it as a local file", maxRead)
	}
	return &File{Bytes: data}, err
}

// Stream writes the bytes to w, and leaves none of them resident. It returns an [ErrChanged] if the file has changed.
func (f *File) Stream(w io.Writer) error {
	return WatchBytes(f.Bytes).Read(func() error {
		for part := range slices.Chunk(f.Bytes, faultAround) {
			if _, err := w.Write(part); err != nil {
				return err
			}
			Shed(part)
		}
		return nil
	})
}

// Close releases the bytes. It returns an [ErrChanged] if they changed while they were in use. A second call does nothing.
func (f *File) Close() error {
	old := *f
	*f = File{}
	if old.mapping == nil {
		return nil
	}
	old.cleanup.Stop()
	return old.mapping.close()
}

// CloseWhenUnused has the garbage collector close f, for when no one owner outlives all who read it.
// Whoever reads its bytes must then keep f reachable.
func (f *File) CloseWhenUnused() {
	if f.mapping != nil {
		f.cleanup.Stop()
		f.cleanup = runtime.AddCleanup(f, func(m *mapping) { _ = m.close() }, f.mapping) // each read has checked for changes
	}
}

func (m *mapping) close() error { return errors.Join(Unmap(m.data), m.file.Close()) }
