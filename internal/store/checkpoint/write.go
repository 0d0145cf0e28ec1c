package checkpoint

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/ir"
)

// Draft is the path of a checkpoint that is being written. One rank begins it, each writes its part, and
// the first then commits or discards it. Until it is committed, [List] does not see it.
type Draft string

// Begin makes a draft in dir, and first deletes what earlier ones left there.
func Begin(dir string) (Draft, error) {
	if err := atomicfile.MakeDir(dir); err != nil {
		return "", err
	}
	discardDrafts(dir)
	path := unfinishedIn(dir)
	return Draft(path), os.Mkdir(path, 0o777)
}

// HasDraft reports whether a draft can be seen in dir.
func HasDraft(dir string) bool {
	entries, _ := os.ReadDir(dir)
	return slices.ContainsFunc(entries, func(entry os.DirEntry) bool { return unfinishedName.MatchString(entry.Name()) })
}

func discardDrafts(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if unfinishedName.MatchString(entry.Name()) {
			Draft(filepath.Join(dir, entry.Name())).Discard()
		}
	}
}

// unfinishedIn is a fresh name, so that no host can have a stale idea of it.
func unfinishedIn(dir string) string { return filepath.Join(dir, unfinishedPrefix+rand.Text()) }

// WritePart writes and syncs one part. It asks for each run just before it needs it, and then lets go of it.
func (d Draft) WritePart(part int, tensors []Tensor, elements func(t *Tensor, first, count int) ([]byte, error)) (Part, error) {
	if _, err := os.Stat(string(d)); err != nil {
		return Part{}, fmt.Errorf("%w; checkpoints need a file system that all hosts share", err)
	}
	types, byKey := map[string]ir.Type{}, map[string]*Tensor{}
	for i, t := range tensors {
		if _, count := t.In(part); count > 0 {
			types[t.Key()], byKey[t.Key()] = ir.TypeOf(t.DType, count), &tensors[i]
		}
	}
	sum, path := sha256.New(), filepath.Join(string(d), partFile(part))
	err := atomicfile.Write(path, func(file io.Writer) error {
		return safetensors.WriteEach(io.MultiWriter(file, sum), types, func(key string) ([]byte, error) {
			first, count := byKey[key].In(part)
			return elements(byKey[key], first, count)
		})
	})
	if err != nil {
		return Part{}, err
	}
	info, err := os.Stat(path)
	if err != nil {
		return Part{}, err
	}
	return Part{info.Size(), fmt.Sprintf("%x", sum.Sum(nil))}, nil
}

// Commit adds the manifest, and gives the draft its name, in place of any checkpoint of the same step.
// If that one holds a user's files, it is renamed and not deleted.
func (d Draft) Commit(m *Manifest) (path string, err error) {
	if err := m.check(); err != nil {
		return "", err
	}
	text, err := m.encode()
	if err == nil {
		err = os.WriteFile(filepath.Join(string(d), manifestFile), text, 0o666)
	}
	if err != nil {
		return "", err
	}
	path = filepath.Join(filepath.Dir(string(d)), nameOf(m.Progress.Steps))
	if _, alone := Files(path); !alone {
		if _, err := setAside(path, ".replaced"); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", err
		}
	}
	return path, atomicfile.MoveDir(string(d), path)
}

// Discard deletes a draft. What it cannot delete, the next [Begin] will.
func (d Draft) Discard() { _ = os.RemoveAll(string(d)) }
