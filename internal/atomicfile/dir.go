package atomicfile

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// WriteDir has fill populate an empty folder, then moves that folder to path, making its parents
// if need be. A folder already there is deleted with all it holds, so the caller must first decide
// that it may be.
func WriteDir(path string, fill func(dir string) error) error {
	dst, err := locateDir(trimSeparators(path))
	if err != nil {
		return err
	}
	sweep(filepath.Dir(dst.path))
	temp, err := createTempDir(filepath.Dir(dst.path))
	if err != nil {
		return dst.refused(err)
	}
	defer temp.discard() // after a swap, this is the old folder
	if dst.old != nil {
		_ = temp.Chmod(dst.old.Mode() | 0o700) // some file systems have no modes
	}
	if err := fill(temp.path); err != nil {
		return err
	}
	return dst.failed(dst.commitDir(temp.path))
}

// MoveDir syncs a folder and renames it. A folder already at path is deleted, as by [WriteDir].
func MoveDir(from, path string) error {
	dst, err := locateDir(path)
	if err != nil {
		return err
	}
	if err := dst.commitDir(from); err != nil {
		return dst.failed(err)
	}
	_ = os.RemoveAll(from) // after a swap, this is the old folder
	return nil
}

// MakeDir makes a folder and its parents, durably, unless it is there.
func MakeDir(path string) error {
	path = filepath.Clean(path)
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) && filepath.Dir(path) != path {
		if err := MakeDir(filepath.Dir(path)); err != nil {
			return err
		}
		defer syncDir(filepath.Dir(path))
	}
	if err == nil && info.IsDir() {
		return nil
	}
	if err := os.MkdirAll(path, 0o777); err != nil {
		return badinput.Errorf("cannot make the folder %q: %w; choose another path", path, cause(err))
	}
	return nil
}

func locateDir(name string) (*destination, error) {
	if parent, _ := filepath.Split(name); parent != "" {
		if err := os.MkdirAll(parent, 0o777); err != nil {
			return nil, badinput.Errorf("cannot make the folder %q: %w; choose another path", parent, cause(err))
		}
	}
	dst, err := locate(name)
	if err != nil || dst.old == nil {
		return dst, err
	}
	if !dst.old.IsDir() {
		return nil, badinput.Errorf("cannot write the folder %q: a file has that name; remove it, or choose another path", name)
	}
	if here, err := realDir(""); err == nil {
		if below, err := filepath.Rel(dst.path, here); err == nil && filepath.IsLocal(below) {
			return nil, badinput.Errorf("cannot replace the folder %q from inside it; name a new folder", name)
		}
	}
	return dst, nil
}

func (d *destination) commitDir(temp string) error {
	if err := syncTree(temp); err != nil {
		return err
	}
	defer syncDir(filepath.Dir(d.path))
	if d.old == nil {
		return os.Rename(temp, d.path)
	}
	if exchange(temp, d.path) == nil {
		return nil
	}
	return d.replaceInSteps(temp)
}

// replaceInSteps is for file systems that cannot swap. The old folder lasts until the new one is in place.
func (d *destination) replaceInSteps(temp string) error {
	aside := d.path + ".old-" + rand.Text() // after a crash it is the only copy, so it is not hidden
	if err := os.Rename(d.path, aside); err != nil {
		return err
	}
	if err := os.Rename(temp, d.path); err != nil {
		return errors.Join(err, os.Rename(aside, d.path))
	}
	_ = os.RemoveAll(aside) // the write has succeeded, whatever becomes of this
	return nil
}

func syncTree(root string) error {
	return filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir():
			syncDir(path)
		case entry.Type().IsRegular():
			return syncPath(path)
		}
		return nil
	})
}
