package hub

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/renameio/v2"

	"github.com/dscc-dev/dscc/internal/atomicfile"
)

// A cache is one repository's part of huggingface_hub's:
//
//	models--OWNER--NAME/refs/REVISION           holds a commit's hash
//	                    snapshots/COMMIT/FILE   links to a blob
//	                    blobs/HASH              a file's content, and HASH.incomplete while it arrives
//	                    .no_exist/COMMIT/FILE   says that the commit has no such file
//	.locks/models--OWNER--NAME/HASH.lock        is held by whoever writes the blob
type cache struct{ dir, locks string }

func newCache(root, repository string) cache {
	name := "models--" + strings.ReplaceAll(repository, "/", "--")
	return cache{filepath.Join(root, name), filepath.Join(root, ".locks", name)}
}

// commit returns "" for a revision that is not known.
func (c cache) commit(revision string) string {
	if commitHash.MatchString(revision) {
		return revision
	}
	data, _ := os.ReadFile(filepath.Join(c.dir, "refs", revision))
	return commitHash.FindString(strings.TrimSpace(string(data)))
}

func (c cache) setCommit(revision, commit string) {
	note(filepath.Join(c.dir, "refs", revision), commit)
}

func (c cache) file(commit, name string) string {
	return filepath.Join(c.dir, "snapshots", commit, name)
}

func (c cache) has(commit, name string) bool { return isFile(c.file(commit, name)) }

func (c cache) lacks(commit, name string) bool {
	return isFile(filepath.Join(c.dir, ".no_exist", commit, name))
}

func (c cache) noteMissing(commit, name string) {
	note(filepath.Join(c.dir, ".no_exist", commit, name), "")
}

// note writes down an answer of the hub's. It may fail, since a cache that is shared read-only is still of use.
func note(path, text string) {
	if os.MkdirAll(filepath.Dir(path), 0o777) == nil {
		_ = atomicfile.Write(path, func(w io.Writer) error {
			_, err := io.WriteString(w, text)
			return err
		})
	}
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// add puts a file in its snapshot. If no commit has had that content, finish must complete what there is of it.
func (c cache) add(ctx context.Context, file remoteFile, progress func(done, total int64), finish func(partial *os.File) error) error {
	blob, link := filepath.Join(c.dir, "blobs", file.hash), c.file(file.commit, file.name)
	for _, dir := range []string{c.locks, filepath.Dir(blob), filepath.Dir(link)} {
		if err := os.MkdirAll(dir, 0o777); err != nil {
			return err
		}
	}
	partial, reported := blob+".incomplete", false
	lock, err := atomicfile.Lock(ctx, filepath.Join(c.locks, file.hash+".lock"), func() {
		if info, err := os.Stat(partial); err == nil && info.Size() != file.size {
			progress(info.Size(), file.size)
			reported = true
		}
	})
	if err != nil {
		return err
	}
	defer lock.Close()
	if !isFile(blob) {
		if err := writeBlob(blob, partial, finish); err != nil {
			return err
		}
		reported = true
	}
	if info, err := os.Stat(blob); err == nil && reported {
		progress(info.Size(), info.Size())
	}
	target, err := filepath.Rel(filepath.Dir(link), blob)
	if err != nil {
		return err
	}
	return renameio.Symlink(target, link)
}

func writeBlob(blob, partial string, finish func(*os.File) error) error {
	f, err := os.OpenFile(partial, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o666)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := finish(f); err != nil {
		return err
	}
	if err := f.Sync(); err != nil {
		return err
	}
	return os.Rename(partial, blob)
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
