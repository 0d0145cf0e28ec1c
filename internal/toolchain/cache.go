package toolchain

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
	"time"

	"github.com/google/renameio/v2"
)

// cache is a folder of results that any number of processes may share, without locks.
//
// A result is stored under the hash of its content, so damage shows when it is read, and a file that
// one process has loaded is never given other content by another. A small KEY.key file holds that hash.
type cache struct{ dir string }

const (
	tempPrefix = "dscc-tmp-"
	trimStamp  = "dscc-trimmed"

	maxIdle       = 14 * 24 * time.Hour // an entry unused for this long is removed
	trimInterval  = 24 * time.Hour
	touchInterval = time.Hour // how far an entry's time may lag behind its last use
)

// CacheDir returns the folder where compiled code is kept: DSCC_CACHE, or dscc in the user's cache folder,
// or a private temporary folder if that cannot be written.
func CacheDir() (string, error) {
	dir := os.Getenv("DSCC_CACHE")
	if dir == "" {
		if base, err := os.UserCacheDir(); err == nil {
			dir = filepath.Join(base, "dscc")
		}
	}
	if dir == "" || !makeWritable(dir) {
		dir = filepath.Join(os.TempDir(), "dscc-cache-"+strconv.Itoa(os.Getuid()))
		if !makeWritable(dir) || !isPrivate(dir) {
			return "", fmt.Errorf("there is nowhere to keep compiled code: %s is not a private, writable folder; set DSCC_CACHE to one", dir)
		}
	}
	return filepath.Abs(dir)
}

func makeWritable(dir string) bool {
	const writeAndSearch = 0o3
	return os.MkdirAll(dir, 0o700) == nil && syscall.Access(dir, writeAndSearch) == nil
}

// isPrivate reports whether no other user could have put code in dir.
func isPrivate(dir string) bool {
	info, err := os.Lstat(dir)
	if err != nil || !info.IsDir() || info.Mode().Perm() != 0o700 {
		return false
	}
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && int(stat.Uid) == os.Getuid()
}

func openCache() (*cache, error) {
	dir, err := CacheDir()
	if err != nil {
		return nil, err
	}
	return &cache{dir}, nil
}

// keyOf hashes a list of strings.
func keyOf(parts ...string) string {
	h := sha256.New()
	for _, part := range parts {
		_, _ = fmt.Fprintf(h, "%d:", len(part)) // a hash never fails
		_, _ = io.WriteString(h, part)
	}
	return hex.EncodeToString(h.Sum(nil))
}

func hashOf(content []byte) string {
	sum := sha256.Sum256(content)
	return hex.EncodeToString(sum[:])
}

// fetch returns the path and the content of the result for key. It calls produce if that is missing or damaged.
func (c *cache) fetch(key, ext string, produce func() ([]byte, error)) (string, []byte, error) {
	index := filepath.Join(c.dir, key+".key")
	if hash, err := os.ReadFile(index); err == nil {
		path := filepath.Join(c.dir, string(hash)+ext)
		if content, err := os.ReadFile(path); err == nil && hashOf(content) == string(hash) {
			touch(index)
			touch(path)
			return path, content, nil
		}
	}
	content, err := produce()
	if err != nil {
		return "", nil, err
	}
	c.trim()
	hash := hashOf(content)
	path := filepath.Join(c.dir, hash+ext)
	if err = c.write(path, content); err == nil {
		err = c.write(index, []byte(hash))
	}
	if err != nil {
		return "", nil, fmt.Errorf("cannot keep compiled code: %w; make room, or set DSCC_CACHE to another folder", err)
	}
	return path, content, nil
}

// write replaces a file in one step.
func (c *cache) write(path string, content []byte) error {
	return renameio.WriteFile(path, content, 0o644, renameio.WithTempDir(c.dir), renameio.IgnoreUmask())
}

func olderThan(path string, age time.Duration) bool {
	info, err := os.Lstat(path)
	return err != nil || time.Since(info.ModTime()) > age
}

// touch marks a file as used. If that fails, it is only trimmed sooner.
func touch(path string) {
	if olderThan(path, touchInterval) {
		_ = os.Chtimes(path, time.Time{}, time.Now())
	}
}

// ownName matches the files that the cache makes, and renameio's .NAME123 for one being written.
// DSCC_CACHE may name a folder that holds others.
var ownName = regexp.MustCompile(`^(\.?[0-9a-f]{64}\.(key|json|o|so|ptx|txt)\d*|(` + tempPrefix + `|\.` + trimStamp + `)\d+)$`)

// trim removes idle entries, unless that was done lately. What it cannot remove waits for the next time.
func (c *cache) trim() {
	stamp := filepath.Join(c.dir, trimStamp)
	if !olderThan(stamp, trimInterval) || c.write(stamp, nil) != nil {
		return
	}
	entries, _ := os.ReadDir(c.dir)
	for _, e := range entries {
		if path := filepath.Join(c.dir, e.Name()); ownName.MatchString(e.Name()) && olderThan(path, maxIdle) {
			_ = os.RemoveAll(path)
		}
	}
}
