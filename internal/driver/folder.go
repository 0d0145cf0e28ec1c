package driver

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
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
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// The files of a compiled folder, beside its manifest.
const (
	irFile      = "final.ir"
	weightsFile = "weights.safetensors"
)

func unitFile(i int) string { return fmt.Sprintf("kernels-%d.ll", i) }

func codeFile(t target.Target) string {
	if t.IsGPU() {
		return "kernels.ptx"
	}
	return "kernels.so"
}

// CheckFolder returns the error that [Program.Save] would give for dir because of what is there. Save
// replaces an empty folder, or a compiled one that holds nothing else.
func CheckFolder(dir string) error {
	entries, err := os.ReadDir(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist), err == nil && len(entries) == 0:
		return nil
	case err != nil:
		return badinput.Errorf("%w; choose another folder for the output", err)
	}
	own := FolderFiles(dir)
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

// FolderFiles lists the paths of the files that make up a compiled folder, or nil if dir is not one.
func FolderFiles(dir string) []string {
	m, err := readManifest(dir)
	if err != nil {
		return nil
	}
	paths := []string{filepath.Join(dir, manifestFile)}
	for _, name := range slices.Sorted(maps.Keys(m.Files)) {
		paths = append(paths, filepath.Join(dir, filepath.Base(name)))
	}
	return paths
}

// WriteFolder writes p as a folder, whole or not at all. [Load] opens it, and it runs without LLVM.
// It calls verify once dir is known to be writable, since a folder keeps no record of PyTorch's to compare with later.
func (p *Program) WriteFolder(ctx context.Context, dir string, verify func() error) error {
	if err := p.checkSchedule(); err != nil {
		return err
	}
	if err := cmp.Or(CheckFolder(dir), p.InputFiles().Write("-o", dir)); err != nil {
		return err
	}
	if err := verify(); err != nil {
		return err
	}
	model, err := p.origin.fingerprint()
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := cmp.Or(p.recallWeights(), p.build(ctx)); err != nil {
		return err
	}
	resolved, err := json.Marshal(p.config)
	if err != nil {
		return err
	}
	m := manifest{
		Loss: p.job.Loss, Freeze: p.job.Freeze, Dims: p.job.Dims, Config: resolved, Files: map[string]string{}, Program: *p.layout, Model: model,
		Trainable: p.job.Trainable, Output: p.job.Output, ClassAxis: p.job.ClassAxis,
	}
	return atomicfile.WriteDir(dir, func(dir string) error {
		for name, fill := range p.files() {
			sum := sha256.New()
			err := atomicfile.Write(filepath.Join(dir, name), func(w io.Writer) error {
				return p.watchConstants().Read(func() error { return fill(io.MultiWriter(w, sum)) })
			})
			if err != nil {
				return err
			}
			m.Files[name] = fmt.Sprintf("%x", sum.Sum(nil))
		}
		return errors.Join(m.write(dir), context.Cause(ctx))
	})
}

// files gives a function that writes each file of p's folder.
func (p *Program) files() map[string]func(io.Writer) error {
	text := func(s string) func(io.Writer) error {
		return func(w io.Writer) error {
			_, err := io.WriteString(w, s)
			return err
		}
	}
	sources := map[string]ir.Source{}
	for _, g := range p.WeightGlobals() {
		if g.Init != nil {
			sources[g.Name] = weights.As(p.firstValue(g), weights.ValueType(g.Role, g.WholeType()).DType)
		}
	}
	files := map[string]func(io.Writer) error{
		irFile:               text(p.final.Outline()),
		codeFile(p.Target()): text(string(p.code)),
		weightsFile:          func(w io.Writer) error { return safetensors.WriteSources(w, sources, p.metadata) },
	}
	for i, unit := range p.units {
		files[unitFile(i)] = text(unit)
	}
	p.addHostFiles(files, text)
	return files
}

func openFolder(dir string, job Job) (*Program, error) {
	m, err := readManifest(dir)
	if err != nil {
		return nil, err
	}
	p := &Program{job: job, source: dir, layout: &m.Program, origin: origin{stored: m.Model}}
	p.job.Loss, p.job.Freeze, p.job.Dims = m.Loss, m.Freeze, m.Dims
	p.job.Trainable, p.job.Output, p.job.ClassAxis = m.Trainable, m.Output, m.ClassAxis
	if p.config, err = config.Parse(manifestFile, m.Config, config.Options{Ranks: m.Program.Settings.Ranks, OpenEnded: true}); err != nil {
		return nil, damaged(dir, "%w", err)
	}
	if err := p.checkAgreement(job); err != nil {
		return nil, err
	}
	if err := p.readFiles(dir, m); err != nil {
		return nil, err
	}
	if err := runtime.Validate(p.layout, p.final); err != nil {
		return nil, damaged(dir, "%w", err)
	}
	if err := p.checkMemoryLimit(); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *Program) readFiles(dir string, m *manifest) error {
	text, err := m.read(dir, irFile)
	if err != nil {
		return err
	}
	if p.final, err = ir.Parse(string(text)); err != nil {
		return damaged(dir, "%s: %w", irFile, err)
	}
	for i := 0; m.Files[unitFile(i)] != ""; i++ {
		unit, err := m.read(dir, unitFile(i))
		if err != nil {
			return err
		}
		p.units = append(p.units, string(unit))
	}
	if p.code, err = m.read(dir, codeFile(p.Target())); err != nil {
		return err
	}
	if err := p.readHostFiles(dir, m); err != nil {
		return err
	}
	content, err := m.read(dir, weightsFile)
	if err != nil {
		return err
	}
	tensors, err := safetensors.Parse(weightsFile, content)
	if err != nil {
		return damaged(dir, "%w", err)
	}
	for _, g := range p.WeightGlobals() {
		if t := tensors[g.Name]; t != nil {
			g.Init = t
		}
	}
	p.metadata = layoutIn(safetensors.Metadata(content))
	return nil
}
