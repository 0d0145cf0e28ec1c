// Package weightfile opens weights in any form that they are kept in: a safetensors file, the index or the folder
// of a sharded one, a checkpoint, or a folder of checkpoints.
package weightfile

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// Open returns the weights at path as lazy sources, which keep their files open for as long as they are in use.
// Of a folder of checkpoints it takes the newest sound one, and tells warn, which may be nil.
func Open(path string, warn func(string)) (file *weights.File, err error) {
	candidates, err := candidatesAt(path)
	if err != nil {
		return nil, err
	}
	var damaged []error
	for _, candidate := range candidates {
		err := mapfile.Guard(func() (err error) {
			file, err = read(candidate)
			return err
		})
		if errors.Is(err, checkpoint.ErrDamaged) {
			damaged = append(damaged, err)
			continue
		} else if err != nil {
			return nil, err
		}
		if warn != nil && candidate != path {
			for _, damage := range damaged {
				warn(fmt.Sprintf("%v; falling back to an older checkpoint", damage))
			}
			warn("the weights are those of " + candidate)
		}
		return file, nil
	}
	return nil, errors.Join(damaged...)
}

func read(path string) (*weights.File, error) {
	switch {
	case isFolder(path):
		return readCheckpoint(path)
	case isIndex(path):
		return readShards(path)
	}
	file, err := safetensors.Open(path)
	if err != nil {
		return nil, err
	}
	w := &weights.File{Path: path, Metadata: file.Metadata(), Tensors: file.Sources(originOf(path))}
	w.Early = w.Metadata["format"] == "pt"
	for _, t := range file.Tensors {
		w.Early = w.Early && (t.DType == ir.F32 || !t.DType.IsFloat())
	}
	return w, nil
}

// originOf lasts unless the path cannot be read again, as a pipe cannot, or stands for an open descriptor.
func originOf(path string) weights.Origin {
	absolute, err := filepath.Abs(path)
	if err != nil || !isRegular(path) || strings.HasPrefix(absolute, "/dev/fd/") || strings.HasPrefix(absolute, "/proc/") || absolute == "/dev/stdin" {
		return weights.Origin{}
	}
	return weights.Origin{Lasting: true, File: absolute}
}

func readCheckpoint(path string) (*weights.File, error) {
	r, err := checkpoint.Open(path)
	if err != nil {
		return nil, err
	}
	tensors, err := r.Weights()
	if err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return &weights.File{Path: path, Tensors: tensors, Metadata: r.Notes, Frozen: r.Frozen, Early: r.Early}, nil
}

// Metadata is that of the weights that [Open] would try first, or nil if they cannot be read. It checks no checksum.
func Metadata(path string) map[string]string {
	candidates, _ := candidatesAt(path)
	for _, candidate := range candidates {
		if r, err := checkpoint.Open(candidate); err == nil {
			return r.Notes
		}
		if isRegular(candidate) { // a pipe can be read only once
			if w, err := Open(candidate, nil); err == nil {
				return w.Metadata
			}
		}
	}
	return nil
}

// Files lists the files that [Open] and [Complete] may read.
func Files(path string) (files []string) {
	if path == "" {
		return nil
	}
	candidates, _ := candidatesAt(path)
	for _, candidate := range candidates {
		if isFolder(candidate) {
			own, _ := checkpoint.Files(candidate)
			files = append(files, own...)
			if r, err := checkpoint.Open(candidate); err == nil {
				_, bases := weights.Describe(r.Frozen)
				for _, base := range slices.DeleteFunc(bases, func(base string) bool { return !isRegular(base) }) {
					files = append(files, withShards(base)...)
				}
			}
		} else {
			files = append(files, withShards(candidate)...)
		}
	}
	return files
}

// withShards lists a file and, if it is an index, its shards.
func withShards(path string) []string {
	if !isIndex(path) {
		return []string{path}
	}
	index, _ := readIndex(path)
	return append([]string{path}, index.shards()...)
}

// candidatesAt lists what a path stands for, in the order to try them. Only checkpoints come several at a time.
func candidatesAt(path string) ([]string, error) {
	if !isFolder(path) || checkpoint.Is(path) {
		return []string{path}, nil
	}
	if checkpoints, err := checkpoint.List(path); err != nil || len(checkpoints) > 0 {
		return checkpoints, err
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, badinput.Errorf("%w; check the path", err)
	}
	// The first two are the names that transformers looks for, in its order, and the third is PEFT's.
	for _, pattern := range []string{"model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors", "[^.]*.safetensors.index.json", "[^.]*.safetensors"} {
		var names []string
		for _, entry := range entries {
			if matches, _ := filepath.Match(pattern, entry.Name()); matches {
				names = append(names, entry.Name())
			}
		}
		if len(names) == 1 {
			return []string{filepath.Join(path, names[0])}, nil
		} else if len(names) > 1 {
			return nil, ambiguous(path, names)
		}
	}
	return nil, badinput.Errorf("%s holds no checkpoint and no safetensors file; name a folder that does, or a file", path)
}

func ambiguous(dir string, names []string) error {
	fix := "name one of them"
	if slices.ContainsFunc(names, shardName.MatchString) {
		fix = "copy the shards' model.safetensors.index.json there too"
	}
	return badinput.Errorf("%s holds several files of weights (%s); %s", dir, show.List(names), fix)
}

func isRegular(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// Stamp changes when a file or a checkpoint is replaced or written to. It is empty for what cannot be read again, such as a pipe.
func Stamp(path string) string {
	info, err := os.Stat(path)
	if err != nil || !info.IsDir() && !info.Mode().IsRegular() {
		return ""
	} else if info.IsDir() {
		return Stamp(append(Files(path), "")[0])
	}
	return fmt.Sprint(info.Size(), info.ModTime())
}
