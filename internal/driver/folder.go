package driver

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"path/filepath"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/store/folder"
	"github.com/dscc-dev/dscc/internal/store/migrate"
	"github.com/dscc-dev/dscc/internal/store/modelfolder"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// This file decides what of a program goes into a compiled folder, and makes a program of one again.

func unitFile(i int) string { return fmt.Sprintf("kernels-%d.ll", i) }

func codeFile(t target.Target) string {
	if t.IsGPU() {
		return "kernels.ptx"
	}
	return "kernels.so"
}

// WriteFolder writes p as a folder, whole or not at all. [Load] opens it, and it runs without LLVM.
// It calls verify once dir is known to be writable, since a folder keeps no record of PyTorch's to compare with later.
func (p *Program) WriteFolder(ctx context.Context, dir string, verify func() error) error {
	if err := p.checkSchedule(); err != nil {
		return err
	}
	if err := cmp.Or(folder.Check(dir), p.InputFiles().Write(option.Output.String(), dir)); err != nil {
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
	p.noteUntrained()
	resolved, err := json.Marshal(p.config)
	if err != nil {
		return err
	}
	m := &folder.Manifest{
		Loss: string(p.job.Loss), Freeze: p.job.Freeze, Dims: p.job.Dims, Config: resolved, Program: *p.layout,
		Trainable: p.job.Trainable, Output: p.job.Output, ClassAxis: p.job.ClassAxis, TrainOnly: p.job.TrainOnly, Classes: p.job.Classes,
	}
	if p.origin.adapter != nil {
		if m.Adapter, err = json.Marshal(p.origin.adapter); err != nil {
			return err
		}
	}
	if model != nil {
		if m.Model, err = json.Marshal(model); err != nil {
			return err
		}
	}
	var final string
	if err := mapfile.Guard(func() error { final = p.final.Outline(); return p.confirmConstants() }); err != nil {
		return err
	}
	files := p.files(final)
	if m.Pretrained, err = p.addPretrainedFiles(files); err != nil {
		return err
	}
	return folder.Write(ctx, dir, m, files)
}

// addPretrainedFiles adds what a Hugging Face model needs to read text and to be saved, and says where each file went.
// They keep their names, but for the config, with which transformers would take the folder for a model.
func (p *Program) addPretrainedFiles(files modelfolder.Contents) (homes map[string]string, err error) {
	described, err := p.origin.describe()
	homes = map[string]string{}
	for name, content := range described {
		if homes[name] = name; name == hf.ConfigFile {
			homes[name] = "model_" + name
		}
		files.Add(map[string][]byte{homes[name]: content})
	}
	return homes, err
}

// files gives a function that writes each file of p's folder, given the text of its final IR.
func (p *Program) files(final string) map[string]func(io.Writer) error {
	text := func(s string) func(io.Writer) error {
		return func(w io.Writer) error {
			_, err := io.WriteString(w, s)
			return err
		}
	}
	sources := map[string]ir.Source{}
	for _, g := range p.WeightGlobals() {
		if g.Init != nil && g.Frozen { // float32 would only add zeros
			sources[g.Name] = p.firstValue(g)
		} else if g.Init != nil {
			sources[g.Name] = weights.As(p.firstValue(g), weights.ValueType(g.Role, g.WholeType()).DType)
		}
	}
	files := map[string]func(io.Writer) error{
		folder.IRFile:        text(final),
		codeFile(p.Target()): text(string(p.code)),
		folder.WeightsFile:   func(w io.Writer) error { return safetensors.WriteSources(w, sources, p.metadata) },
	}
	for i, unit := range p.units.Text() {
		files[unitFile(i)] = text(unit)
	}
	p.addHostFiles(files, text)
	return files
}

func openFolder(dir string, job Job) (*Program, error) {
	m, err := folder.Open(dir)
	if err != nil {
		return nil, err
	}
	p := &Program{job: job, source: dir, layout: &m.Program}
	if m.Model != nil {
		if err := json.Unmarshal(m.Model, &p.origin.stored); err != nil {
			return nil, folder.Damaged(dir, "the model's fingerprint: %w", err)
		}
	}
	if m.Adapter != nil {
		if err := json.Unmarshal(m.Adapter, &p.origin.adapter); err != nil || p.origin.adapter == nil || p.origin.adapter.Config == nil {
			return nil, folder.Damaged(dir, "its adapter cannot be read")
		}
	}
	p.job.TrainOnly, p.job.Classes = m.TrainOnly, m.Classes
	p.job.Loss, p.job.Freeze, p.job.Dims = passes.Loss(m.Loss), m.Freeze, m.Dims
	p.job.Trainable, p.job.Output, p.job.ClassAxis = m.Trainable, m.Output, m.ClassAxis
	if p.config, err = config.Parse("the folder's config", m.Config, config.Options{Ranks: m.Program.Settings.Ranks, OpenEnded: true}); err != nil {
		return nil, folder.Damaged(dir, "%w", err)
	}
	if err := p.readFiles(dir, m); err != nil {
		return nil, err
	}
	if err := runtime.Validate(p.layout, p.final); err != nil {
		return nil, folder.Damaged(dir, "%w", err)
	}
	if len(m.Pretrained) > 0 { // a config with no rate left it to the model
		job.defaults = config.Defaults{LR: p.config.Schedule.MaxLR, LoRALR: p.config.Schedule.MaxLR}
	}
	if err := p.checkAgreement(job); err != nil {
		return nil, err
	}
	if err := p.checkMemoryLimit(); err != nil {
		return nil, err
	}
	if job.Adapter != "" {
		if err := p.loadAdapter(); err != nil {
			return nil, err
		}
	}
	return p, nil
}

func (p *Program) readFiles(dir string, m *folder.Manifest) (err error) {
	if p.final, err = m.IR(dir); err != nil {
		return err
	}
	if p.units, err = readUnits(dir, m, unitFile); err != nil {
		return err
	}
	if p.code, err = m.Read(dir, codeFile(p.Target())); err != nil {
		return err
	} else if m.Unfenced {
		p.code = migrate.ProxyFences(p.code)
	}
	if err := p.readHostFiles(dir, m); err != nil {
		return err
	}
	if len(m.Pretrained) > 0 {
		described := map[string][]byte{}
		for name, home := range m.Pretrained {
			if described[filepath.Base(name)], err = m.Read(dir, home); err != nil {
				return err
			}
		}
		p.origin.pretrained = func() (map[string][]byte, error) { return described, nil }
	}
	file, err := m.Weights(dir)
	if err != nil {
		return err
	}
	for _, g := range p.WeightGlobals() {
		g.Init = cmp.Or(file.Tensors[g.Name], g.Init)
	}
	p.metadata = layoutIn(file.Metadata)
	return nil
}

// readUnits reads a folder's numbered files of LLVM IR.
func readUnits(dir string, m *folder.Manifest, name func(i int) string) (codegen.Units, error) {
	var units []string
	for i := 0; m.Files[name(i)] != ""; i++ {
		unit, err := m.Read(dir, name(i))
		if err != nil {
			return nil, err
		}
		units = append(units, string(unit))
	}
	return func() []string { return units }, nil
}
