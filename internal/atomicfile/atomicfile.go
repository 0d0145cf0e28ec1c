// Package atomicfile writes files and folders whole or not at all: a failure or a crash leaves
// what was there before.
package atomicfile

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// Write replaces the file at path with what fill writes, keeping its permissions and any symbolic
// link to it. A device or a pipe, such as /dev/stdout, cannot be replaced and is written directly.
func Write(path string, fill func(io.Writer) error) error {
	dst, err := locateFile(path)
	if err != nil {
		return err
	}
	if dst.stream {
		return dst.writeStream(fill)
	}
	temp, err := dst.write(fill)
	if err != nil {
		return err
	}
	defer temp.discard()
	defer syncDir(filepath.Dir(dst.path))
	return dst.failed(os.Rename(temp.path, dst.path))
}

// Check reports now the bad input that [Write] would report later. It leaves nothing behind.
func Check(path string) error {
	dst, err := locateFile(path)
	if err != nil || dst.stream {
		return err
	}
	return dst.check()
}

// Resolve returns the absolute path that a write would land at, with every link followed. It need not exist, and nor need its folder.
func Resolve(path string) string {
	path = trimSeparators(path)
	if dst, err := locate(path); err == nil {
		return dst.path
	}
	dir, base := filepath.Split(path)
	if dir == "" || dir == path {
		return path
	}
	return filepath.Join(Resolve(dir), base)
}

// destination is where a write will land.
type destination struct {
	name   string      // as the user gave it
	path   string      // absolute, with links followed
	old    fs.FileInfo // nil if nothing is there yet
	stream bool
}

// locate follows links by hand, because the last one may dangle or name an open descriptor.
func locate(name string) (*destination, error) {
	if name == "" {
		return nil, badinput.Errorf("the output path is empty; name a file")
	}
	dst := &destination{name: name, path: name}
	var err error
	// Stat also refuses a cycle of links, so the loop below ends.
	if dst.old, err = os.Stat(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, dst.refused(err)
	}
	for {
		dir, base := filepath.Split(dst.path)
		if dir, err = realDir(dir); err != nil {
			return nil, dst.refused(err)
		}
		dst.path = filepath.Join(dir, base)
		if holdsDescriptors(dir) {
			dst.stream = true
			return dst, nil
		}
		next, isLink := linkTarget(dst.path)
		if !isLink {
			return dst, nil
		}
		dst.path = next
	}
}

func realDir(dir string) (string, error) {
	if !filepath.IsAbs(dir) {
		here, err := os.Getwd()
		if err != nil {
			return "", err
		}
		dir = under(here, dir)
	}
	return filepath.EvalSymlinks(dir)
}

// under joins without cleaning, which would misread a ".." that follows a link.
func under(dir, path string) string { return dir + string(filepath.Separator) + path }

func linkTarget(path string) (string, bool) {
	target, err := os.Readlink(path)
	if err == nil && !filepath.IsAbs(target) {
		target = under(filepath.Dir(path), target)
	}
	return trimSeparators(target), err == nil
}

func trimSeparators(path string) string {
	for len(path) > 1 && os.IsPathSeparator(path[len(path)-1]) {
		path = path[:len(path)-1]
	}
	return path
}

func holdsDescriptors(dir string) bool {
	return dir == "/dev/fd" || dir == fmt.Sprintf("/proc/%d/fd", os.Getpid())
}

func locateFile(name string) (*destination, error) {
	if name != trimSeparators(name) {
		return nil, badinput.Errorf("cannot write %q: it names a folder; name a file in it", name)
	}
	dst, err := locate(name)
	switch {
	case err != nil || dst.old == nil:
		return dst, err
	case dst.old.IsDir():
		return nil, badinput.Errorf("cannot write %q: it is a folder; name a file in it", name)
	case dst.stream || !dst.old.Mode().IsRegular():
		dst.stream = true
		return dst, nil
	}
	// Renaming would replace even a file that its owner has protected.
	f, err := os.OpenFile(dst.path, os.O_WRONLY, 0)
	if err != nil {
		return nil, dst.refused(err)
	}
	return dst, f.Close()
}

func (d *destination) createTemp() (*temp, error) {
	mode := fs.FileMode(0o666)
	if d.old != nil {
		mode = d.old.Mode().Perm()
	}
	sweep(filepath.Dir(d.path))
	temp, err := createTempFile(filepath.Dir(d.path), mode)
	if err != nil {
		return nil, d.refused(err)
	}
	if d.old != nil {
		_ = temp.Chmod(mode) // undoes the umask; some file systems have no modes
	}
	return temp, nil
}

func (d *destination) check() error {
	temp, err := d.createTemp()
	if err == nil {
		temp.discard()
	}
	return err
}

// write returns a temporary file that is complete and synced.
func (d *destination) write(fill func(io.Writer) error) (complete *temp, err error) {
	temp, err := d.createTemp()
	if err != nil {
		return nil, err
	}
	defer func() {
		if complete == nil {
			temp.discard()
		}
	}()
	if err := d.pour(temp.File, fill); err != nil {
		return nil, err
	}
	if err := temp.finish(); err != nil {
		return nil, d.failed(err)
	}
	return temp, nil
}

// pour returns fill's own errors as they are, and the file's under the user's name for it.
func (d *destination) pour(f *os.File, fill func(io.Writer) error) error {
	w := bufio.NewWriterSize(f, 1<<16)
	err := fill(w)
	if err == nil {
		err = w.Flush()
	}
	if onPath, ok := errors.AsType[*fs.PathError](err); ok && onPath.Path == f.Name() {
		return d.failed(err)
	}
	return err
}

func (d *destination) writeStream(fill func(io.Writer) error) error {
	// Opening these again would not share their offset with what else the program prints.
	for _, f := range []*os.File{os.Stdout, os.Stderr} {
		if info, err := f.Stat(); err == nil && os.SameFile(info, d.old) {
			return d.pour(f, fill)
		}
	}
	f, err := os.OpenFile(d.name, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return d.refused(err)
	}
	return errors.Join(d.pour(f, fill), d.failed(f.Close()))
}

// syncDir makes a rename durable where it can: not every folder may be opened or synced.
func syncDir(dir string) { _ = syncPath(dir) }

func syncPath(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

func (d *destination) refused(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return badinput.Errorf("cannot write %q: its folder does not exist; create it, or choose another path", d.name)
	}
	return badinput.Errorf("cannot write %q: %w; choose another path", d.name, cause(err))
}

func (d *destination) failed(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot write %q: %w", d.name, cause(err))
}

// cause drops the name of the temporary file, which means nothing to the user.
func cause(err error) error {
	if onPath, ok := errors.AsType[*fs.PathError](err); ok {
		return onPath.Err
	}
	if onLink, ok := errors.AsType[*os.LinkError](err); ok {
		return onLink.Err
	}
	return err
}
