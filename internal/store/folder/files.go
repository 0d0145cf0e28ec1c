package folder

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/store/manifest"
	"github.com/dscc-dev/dscc/internal/store/migrate"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// The files that every compiled folder has, beside its manifest and its code.
const (
	IRFile      = "final.ir"
	WeightsFile = "weights.safetensors"
)

// Check returns the error for writing a folder at dir, because of what is there. Only an empty folder may be
// replaced, or a compiled one that holds nothing else.
func Check(dir string) error {
	entries, err := os.ReadDir(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist), err == nil && len(entries) == 0:
		return nil
	case err != nil:
		return badinput.Errorf("%w; choose another folder for the output", err)
	}
	own := Files(dir)
	if own == nil {
		return badinput.Errorf("%s is not empty and has no intact manifest of a compiled folder, so it is left alone; choose another folder, or remove it", dir)
	}
	for _, entry := range entries {
		if entry.IsDir() || !slices.Contains(own, filepath.Join(dir, entry.Name())) {
			return badinput.Errorf("%s holds %q, which dscc compile did not write, so it is left alone; move that away, or choose another folder", dir, entry.Name())
		}
	}
	return nil
}

// Files lists the paths of the files that make up a compiled folder, or nil if dir is not one.
func Files(dir string) []string {
	m, err := Open(dir)
	if err != nil {
		return nil
	}
	paths := []string{filepath.Join(dir, manifest.File)}
	for _, name := range slices.Sorted(maps.Keys(m.Files)) {
		paths = append(paths, filepath.Join(dir, filepath.Base(name)))
	}
	return paths
}

// Write writes a folder, whole or not at all, given a function that fills each of its files. It adds their checksums to m.
func Write(ctx context.Context, dir string, m *Manifest, files map[string]func(io.Writer) error) error {
	m.Files = map[string]string{}
	return atomicfile.WriteDir(dir, func(dir string) error {
		for name, fill := range files {
			sum := sha256.New()
			if err := atomicfile.Write(filepath.Join(dir, name), func(w io.Writer) error { return fill(io.MultiWriter(w, sum)) }); err != nil {
				return err
			}
			m.Files[name] = fmt.Sprintf("%x", sum.Sum(nil))
		}
		return errors.Join(Format.Write(dir, m), context.Cause(ctx))
	})
}

// Read returns a file of the folder, having checked it.
func (m *Manifest) Read(dir, name string) ([]byte, error) {
	content, err := os.ReadFile(filepath.Join(dir, name))
	if err != nil {
		return nil, unreadable(dir, name, err)
	}
	return content, m.check(dir, name, manifest.Checksum(content))
}

// IR returns the folder's final IR.
func (m *Manifest) IR(dir string) (*ir.Module, error) {
	text, err := m.Read(dir, IRFile)
	if err != nil {
		return nil, err
	}
	final, err := migrate.FinalIR(string(text))
	if err != nil {
		return nil, Damaged(dir, "%s: %w", IRFile, err)
	}
	return final, nil
}

// Weights checks the folder's file of weights, and returns them as lazy sources.
func (m *Manifest) Weights(dir string) (*weights.File, error) {
	path := filepath.Join(dir, WeightsFile)
	content, err := mapfile.Open(path)
	if err != nil {
		return nil, unreadable(dir, WeightsFile, err)
	}
	sum := sha256.New()
	if err = content.Stream(sum); err == nil {
		err = m.check(dir, WeightsFile, fmt.Sprintf("%x", sum.Sum(nil)))
	}
	if err != nil {
		return nil, errors.Join(err, content.Close())
	}
	file, err := safetensors.From(WeightsFile, content)
	if err != nil {
		return nil, Damaged(dir, "%w", err)
	}
	origin := weights.Model
	origin.File, _ = filepath.Abs(path) // they need not be those of the model that the folder was compiled from
	return &weights.File{Path: path, Metadata: file.Metadata(), Tensors: file.Sources(origin)}, nil
}

func (m *Manifest) check(dir, name, checksum string) error {
	if checksum != m.Files[name] {
		return Damaged(dir, "%s does not match its checksum", name)
	}
	return nil
}

func unreadable(dir, name string, err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return Damaged(dir, "%s is missing", name)
	}
	return badinput.Errorf("%w", err)
}
