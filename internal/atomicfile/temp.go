package atomicfile

import (
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"golang.org/x/sys/unix"
)

// temp is a file or folder that is being written, beside its destination so that a rename is atomic.
//
// A file has no name until it is complete, where the file system allows that, so a kill leaves nothing.
// Otherwise it has a hidden name and its writer holds a lock on it. The next write to the folder deletes those that nobody holds.
//
// google/renameio gives neither guarantee: its file is named from the start and has no lock, so each killed save
// would leave a file as large as the model that nothing could safely delete.
type temp struct {
	*os.File
	path string
	link func(path string) error // nil once it is at path
}

var tempName = regexp.MustCompile(`^\.dscc-([0-9a-f]{8}-)?[A-Z2-7]{26}\.tmp$`)

// hostTag marks this host's temporary names, since a shared file system need not share its locks.
func hostTag() string {
	host, _ := os.Hostname()
	return fmt.Sprintf("%08x-", crc32.ChecksumIEEE([]byte(host)))
}

func tempPath(dir string) string { return filepath.Join(dir, ".dscc-"+hostTag()+rand.Text()+".tmp") }

func createTempFile(dir string, mode fs.FileMode) (*temp, error) {
	if f, link, err := createUnnamed(dir, mode); err == nil {
		_ = unix.Flock(int(f.Fd()), unix.LOCK_EX) // not every file system has locks
		return &temp{f, tempPath(dir), link}, nil
	}
	return createNamed(dir, func(path string) (*os.File, error) { return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode) })
}

func createTempDir(dir string) (*temp, error) {
	return createNamed(dir, func(path string) (*os.File, error) {
		if err := os.Mkdir(path, 0o777); err != nil {
			return nil, err
		}
		return os.Open(path)
	})
}

func createNamed(dir string, create func(path string) (*os.File, error)) (*temp, error) {
	for {
		path := tempPath(dir)
		f, err := create(path)
		if err != nil {
			return nil, err
		}
		_ = unix.Flock(int(f.Fd()), unix.LOCK_EX)
		if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) { // a sweep may have come before the lock
			return &temp{File: f, path: path}, nil
		}
		_ = f.Close()
	}
}

// finish syncs a file, and puts it at its temporary path.
func (t *temp) finish() error {
	if err := t.Sync(); err != nil || t.link == nil {
		return err
	}
	return t.link(t.path)
}

// discard deletes whatever is at the temporary path, which is nothing once it has been renamed.
func (t *temp) discard() {
	_ = os.RemoveAll(t.path)
	_ = t.Close()
}

// sweep deletes what killed writers have left in a folder. Another host's must have lain untouched for a day.
func sweep(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		match := tempName.FindStringSubmatch(entry.Name())
		if match == nil {
			continue
		}
		if info, err := entry.Info(); err != nil || match[1] != hostTag() && time.Since(info.ModTime()) < 24*time.Hour {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		if f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0); err == nil {
			if unix.Flock(int(f.Fd()), unix.LOCK_SH|unix.LOCK_NB) == nil {
				_ = os.RemoveAll(path)
			}
			_ = f.Close()
		}
	}
}
