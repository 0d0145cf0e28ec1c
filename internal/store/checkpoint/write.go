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
	"github.com/dscc-dev/dscc/internal/weights"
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

// WritePart writes and syncs one part of a manifest's tensors. Of the source that valueOf gives for each, it reads only that part's slices.
func (d Draft) WritePart(m *Manifest, part int, valueOf func(*Tensor) (ir.Source, error)) (Part, error) {
	if _, err := os.Stat(string(d)); err != nil {
		return Part{}, fmt.Errorf("%w; checkpoints need a file system that all hosts share", err)
	}
	sources := map[string]ir.Source{}
	for i := range m.Tensors {
		t := &m.Tensors[i]
		own, count := m.shareOf(t, part)
		if count == 0 {
			continue
		}
		value, err := valueOf(t)
		if err != nil {
			return Part{}, err
		}
		sources[t.Key()] = weights.Shard(value, ir.TypeOf(t.DType, count), slices.Values(own))
	}
	sum, path := sha256.New(), filepath.Join(string(d), partFile(part))
	err := atomicfile.Write(path, func(file io.Writer) error { return safetensors.WriteSources(io.MultiWriter(file, sum), sources, nil) })
	if err != nil {
		return Part{}, err
	}
	info, err := os.Stat(path)
	if err != nil {
		return Part{}, err
	}
	return Part{info.Size(), fmt.Sprintf("%x", sum.Sum(nil))}, nil
}

// shareOf returns the slices of a tensor that a part has, packed.
func (m *Manifest) shareOf(t *Tensor, part int) (own []ir.Slice, count int) {
	if whichCopy := (part - t.First) / t.Stride; part >= t.First && whichCopy < t.Copies {
		for holder, share := range m.shares(t, whichCopy) {
			if holder == part {
				return packed(share)
			}
		}
	}
	return nil, 0
}

// Commit adds the manifest, and gives the draft its name, in place of any checkpoint of the same step.
// If that one holds a user's files, it is renamed and not deleted.
func (d Draft) Commit(m *Manifest) (path string, err error) {
	if err := m.check(); err != nil {
		return "", err
	}
	if err := format.Write(string(d), m); err != nil {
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
