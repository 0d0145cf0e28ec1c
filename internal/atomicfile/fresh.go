package atomicfile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// This file writes under names that nothing has yet.

// WriteNew is [Write], but it replaces nothing, even if another process is doing the same. If a.ext is taken,
// it writes a.1.ext, a.2.ext or a later one. It returns the name.
func WriteNew(path string, fill func(io.Writer) error) (string, error) {
	return (&destination{name: path, path: path}).writeNew(fill)
}

func (d *destination) writeNew(fill func(io.Writer) error) (string, error) {
	temp, err := d.write(fill)
	if err != nil {
		return "", err
	}
	defer temp.discard()
	extension := filepath.Ext(d.name)
	name, err := moveToNew(temp.path, func(n int) string {
		if n == 0 {
			return d.name
		}
		return fmt.Sprint(strings.TrimSuffix(d.name, extension), ".", n, extension)
	})
	return name, d.failed(err)
}

// CheckNew reports now the bad input that [WriteNew] would report later.
func CheckNew(path string) error { return (&destination{name: path, path: path}).check() }

// Backup copies a file that is about to be replaced to a name that [WriteNew] chooses, and returns that name.
// It returns "" if there is nothing to lose.
func Backup(path string) (string, error) {
	dst, err := locateFile(path)
	if err != nil || !dst.holdsData() {
		return "", err
	}
	old, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer old.Close()
	dst.path = path // the copy goes beside a link, and not beside its target
	return dst.writeNew(func(w io.Writer) error {
		_, err := old.WriteTo(w)
		return err
	})
}

// Rotate renames a file, or the one that it links to, as logs are renamed: it adds .1, .2 or the first
// number that is neither taken nor reserved. It returns the new name, or "" if there is nothing to lose.
func Rotate(path string, reserved func(name string) bool) (string, error) {
	dst, err := locateFile(path)
	if err != nil || !dst.holdsData() {
		return "", err
	}
	number := 0
	return moveToNew(dst.path, func(int) string {
		for number++; reserved(fmt.Sprint(dst.path, ".", number)); {
			number++
		}
		return fmt.Sprint(dst.path, ".", number)
	})
}

// HoldsData reports whether [Write] would replace a file that has something in it.
func HoldsData(path string) bool {
	dst, err := locateFile(path)
	return err == nil && dst.holdsData()
}

func (d *destination) holdsData() bool { return d.old != nil && !d.stream && d.old.Size() > 0 }

// moveToNew renames a file to the first of some names that it can create.
func moveToNew(from string, nameOf func(attempt int) string) (string, error) {
	for attempt := 0; ; attempt++ {
		name := nameOf(attempt)
		claim, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
		if errors.Is(err, fs.ErrExist) {
			continue
		} else if err != nil {
			return "", err
		}
		if err := errors.Join(claim.Close(), os.Rename(from, name)); err != nil {
			_ = os.Remove(name)
			return "", err
		}
		syncDir(filepath.Dir(name))
		return name, nil
	}
}
