package onnx

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/ir"
)

// files maps a model and its external data into memory, so that weights are read only when used.
type files struct {
	path     string
	data     map[string][]byte // by location
	mappings [][]byte
}

func newFiles(path string) *files { return &files{path: path, data: map[string][]byte{}} }

func (f *files) unmap() {
	for _, mapping := range f.mappings {
		_ = mapfile.Unmap(mapping) // it fails only for what is not a mapping
	}
}

// Opening a named pipe would wait for a writer, were it not for O_NONBLOCK.
const openFlags = os.O_RDONLY | unix.O_NONBLOCK

func (f *files) model() []byte {
	data, err := f.mapFile(os.OpenFile(f.path, openFlags, 0))
	if err != nil {
		ir.Fail("cannot read the model: %w", cause(err))
	}
	return data
}

// mapFile takes the results of opening a file, and closes it.
func (f *files) mapFile(file *os.File, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, errors.New("it is not a regular file")
	case info.Size() == 0:
		return []byte{}, nil
	}
	data, err := mapfile.Map(file, int(info.Size()))
	if err == nil {
		f.mappings = append(f.mappings, data)
	}
	return data, err
}

// cause drops the path from an error, since the message around it has one.
func cause(err error) error {
	if pathError, ok := errors.AsType[*fs.PathError](err); ok {
		return pathError.Err
	}
	return err
}

// external returns the bytes that a tensor's external_data points to. Size is how many it should have.
func (f *files) external(place metadata, size int) []byte {
	location := place.get("location")
	if f.data[location] == nil {
		f.data[location] = f.mapExternal(location)
	}
	number := func(key string, absent int) int {
		text := place.get(key)
		if text == "" {
			return absent
		}
		n, err := strconv.Atoi(text)
		if err != nil || n < 0 {
			ir.Fail("the %s %q of its data in %q is not a count of bytes; export the model again", key, text, location)
		}
		return n
	}
	data, offset, length := f.data[location], number("offset", 0), number("length", size)
	if length > len(data)-offset {
		if bytes.HasPrefix(data, []byte(lfsPointer)) {
			ir.Fail("external data file %q is a Git LFS pointer; fetch it with git lfs pull", location)
		}
		ir.Fail("it needs %d bytes at offset %d of %q, which has only %d; that file is cut short or belongs to another model: copy or export it again",
			length, offset, location, len(data))
	}
	return data[offset:][:length:length]
}

func (f *files) mapExternal(location string) []byte {
	const fix = "keep the data in a file beside the model"
	if !filepath.IsLocal(location) || slices.Contains(strings.Split(location, "/"), "..") {
		ir.Fail("external data path %q leaves the model's folder; %s, and name it by a relative path without \"..\"", location, fix)
	}
	folders := f.folders()
	for _, folder := range folders {
		target, err := filepath.EvalSymlinks(filepath.Join(folder, location))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		var data []byte
		if err == nil {
			data, err = f.mapFile(openInside(folders, target))
		}
		if err != nil {
			ir.Fail("cannot read external data file %q: %w; %s", location, cause(err), fix)
		}
		return data
	}
	ir.Fail("external data file %q is missing; copy it into the model's folder, under that name", location)
	return nil
}

// folders lists where external data may be: beside the model as it was named and, if that is a link,
// beside its target. A Hugging Face cache links both the model and its data into one folder of blobs.
func (f *files) folders() []string {
	resolve := func(path string) string {
		// Links come first: ".." after one means the parent of its target.
		path, err := filepath.EvalSymlinks(path)
		if err == nil && !filepath.IsAbs(path) {
			var here string
			if here, err = unix.Getwd(); err == nil {
				path = filepath.Join(here, path)
			}
		}
		if err != nil {
			ir.Fail("cannot find the model's folder: %w", err)
		}
		return path
	}
	named, _ := filepath.Split(f.path)
	return slices.Compact([]string{resolve(named + "."), filepath.Dir(resolve(f.path))})
}

// openInside opens a path that has no links in it, provided that it is inside one of the folders.
func openInside(folders []string, path string) (*os.File, error) {
	for _, folder := range folders {
		if inner, err := filepath.Rel(folder, path); err == nil && filepath.IsLocal(inner) {
			root, err := os.OpenRoot(folder)
			if err != nil {
				return nil, err
			}
			file, err := root.OpenFile(inner, openFlags, 0)
			_ = root.Close()
			return file, err
		}
	}
	return nil, errors.New("it is a link that leaves the model's folder")
}
