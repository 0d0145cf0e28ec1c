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
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/ir"
)

// Weights is tensors by name. They are read-only, and valid until Close.
type Weights struct {
	Path     string // of the file, the index or the checkpoint that was chosen
	Tensors  map[string]*ir.Tensor
	Metadata map[string]string // a file's, or a checkpoint's notes
	Damaged  []error           // what was wrong with each newer checkpoint

	// Early says that the first release may have written them. It saved no buffer that it took for a constant.
	Early bool

	close []func() error
}

// Open reads the weights at path. Of a folder of checkpoints it takes the newest sound one.
func Open(path string) (*Weights, error) {
	candidates, err := candidatesAt(path)
	if err != nil {
		return nil, err
	}
	var damaged []error
	for _, candidate := range candidates {
		w := &Weights{Path: candidate, Damaged: damaged}
		err := w.read()
		if err == nil {
			return w, nil
		}
		if _ = w.Close(); !errors.Is(err, checkpoint.ErrDamaged) {
			return nil, err
		}
		damaged = append(damaged, err)
	}
	return nil, errors.Join(damaged...)
}

func (w *Weights) read() error {
	switch {
	case isFolder(w.Path):
		return w.readCheckpoint()
	case isIndex(w.Path):
		return w.readShards()
	}
	file, err := safetensors.Open(w.Path)
	if err != nil {
		return err
	}
	w.Tensors, w.Metadata, w.close = file.Tensors, file.Metadata(), append(w.close, file.Close)
	w.Early = w.Metadata["format"] == "pt"
	for _, t := range w.Tensors {
		w.Early = w.Early && (t.DType == ir.F32 || !t.DType.IsFloat())
	}
	return nil
}

func (w *Weights) readCheckpoint() error {
	r, err := checkpoint.Open(w.Path)
	if err != nil {
		return err
	}
	w.Metadata, w.Early, w.close = r.Notes, r.Revision == 0, append(w.close, r.Close)
	w.Tensors, err = r.Weights()
	return err
}

// Close releases the tensors. It is an error if a file changed while they were in use.
func (w *Weights) Close() (err error) {
	for _, close := range w.close {
		err = errors.Join(err, close())
	}
	w.Tensors, w.close = nil, nil
	return err
}

// Metadata is that of the weights that [Open] would try first, or nil if they cannot be read. It checks no checksum.
func Metadata(path string) map[string]string {
	candidates, _ := candidatesAt(path)
	for _, candidate := range candidates {
		if r, err := checkpoint.Open(candidate); err == nil {
			return r.Notes
		}
		if info, err := os.Stat(candidate); err == nil && info.Mode().IsRegular() { // a pipe can be read only once
			if w, err := Open(candidate); err == nil {
				defer w.Close()
				return w.Metadata
			}
		}
	}
	return nil
}

// Files lists the files that [Open] may read.
func Files(path string) (files []string) {
	if path == "" {
		return nil
	}
	candidates, _ := candidatesAt(path)
	for _, candidate := range candidates {
		switch {
		case isFolder(candidate):
			own, _ := checkpoint.Files(candidate)
			files = append(files, own...)
		case isIndex(candidate):
			index, _ := readIndex(candidate)
			files = append(append(files, candidate), index.shards()...)
		default:
			files = append(files, candidate)
		}
	}
	return files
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
	// The first two are the names that transformers looks for, in its order.
	for _, pattern := range []string{"model.safetensors", "model.safetensors.index.json", "[^.]*.safetensors.index.json", "[^.]*.safetensors"} {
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
	list := strings.Join(names[:2], ", ")
	if len(names) > 2 {
		list += fmt.Sprintf(" and %d more", len(names)-2)
	}
	return badinput.Errorf("%s holds several files of weights (%s); %s", dir, list, fix)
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
		own, _ := checkpoint.Files(path)
		return Stamp(append(own, "")[0])
	}
	return fmt.Sprint(info.Size(), info.ModTime())
}
