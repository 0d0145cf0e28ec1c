package driver

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
	"github.com/dscc-dev/dscc/passes"
)

// Load compiles an ONNX file or a file of IR text, or opens a folder that [Program.Save] wrote.
// For a folder, whatever the job sets must agree with the job that was compiled.
func Load(path string, job Job) (p *Program, err error) {
	err = mapfile.Guard(func() error {
		p, err = loadPath(path, job)
		return err
	})
	if err != nil {
		return nil, err
	}
	p.origin.path = path
	return p, nil
}

// ModelFiles lists the files that [Load] may read for a path, such as an ONNX model's external weights.
func ModelFiles(path string) []string {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return FolderFiles(path)
	} else if err == nil && info.Mode().IsRegular() {
		return onnx.Files(path) // of IR text, that is the file alone
	}
	return []string{path}
}

func loadPath(path string, job Job) (*Program, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, unreadable(path, err)
	case info.IsDir():
		return openFolder(path, job)
	case !info.Mode().IsRegular():
		return nil, badinput.Errorf("%s is a pipe or a device; save the model to a file first", path)
	}
	isText, err := holdsText(path)
	switch {
	case err != nil:
		return nil, unreadable(path, err)
	case isText:
		return loadText(path, job)
	}
	return loadONNX(path, job)
}

func unreadable(path string, err error) error {
	if pathError, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathError.Err
	}
	return badinput.Errorf("%s: %w; give an ONNX file, IR text or a compiled folder", path, err)
}

// holdsText tells IR text from ONNX, whose first bytes include control characters.
func holdsText(path string) (bool, error) {
	file, err := os.Open(path)
	if err != nil {
		return false, err
	}
	defer file.Close()
	head, err := io.ReadAll(io.LimitReader(file, 512))
	binary := bytes.ContainsFunc(head, func(r rune) bool { return r < ' ' && !strings.ContainsRune("\t\r\n", r) })
	return !binary && !strings.EqualFold(filepath.Ext(path), ".onnx"), err
}

// Limits on a model's IR text.
const (
	maxTextBytes = 2 << 30
	maxTextLines = 1 << 22
)

func loadText(path string, job Job) (*Program, error) {
	file, err := mapfile.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if size := len(file.Bytes); size > maxTextBytes {
		return nil, badinput.Errorf("%s has %d bytes, over the limit of %d for IR text; leave the weights out of it, and give them with --weights", path, size, maxTextBytes)
	} else if lines := bytes.Count(file.Bytes, []byte{'\n'}); lines > maxTextLines {
		return nil, badinput.Errorf("%s has %d lines, over the limit of %d for IR text; use a model with fewer ops", path, lines, maxTextLines)
	}
	m, err := ir.Parse(string(file.Bytes))
	if changed := file.Close(); changed != nil {
		return nil, changed
	} else if err != nil {
		return nil, badinput.Errorf("%s, read as IR text: %w", path, err)
	}
	if len(job.Dims) > 0 {
		return nil, badinput.Errorf("%s is IR text, which has no symbolic dimensions; leave out --dim", path)
	}
	return compileModule(path, m, job)
}

func loadONNX(path string, job Job) (*Program, error) {
	inputs, err := onnx.Inputs(path)
	if err != nil {
		return nil, err
	}
	job.nameONNXShape(inputs)
	c, err := config.Load(job.Config, job.configOptions(fixedBatch(inputs, job.Dims)))
	if err != nil {
		return nil, err
	}
	m, err := onnx.Load(path, job.onnxOptions(c.MicroBatch))
	if err != nil {
		return nil, err
	}
	job.Dims = resolvedDims(inputs, m, job.Dims)
	shorter, err := loadShorter(path, inputs, c.MicroBatch, job)
	if err != nil {
		return nil, err
	}
	p, err := compile(path, m, c, job, shorter...)
	if layout := onnx.Metadata(path, layoutKey); err == nil && layout != "" {
		p.metadata = map[string]string{layoutKey: layout}
	}
	return p, err
}

func (j *Job) onnxOptions(microBatch int) onnx.Options {
	return onnx.Options{
		MicroBatch: microBatch, Dims: j.Dims, InputShapes: j.InputShapes, Warn: j.warn,
		Freeze: j.Freeze, Trainable: j.Trainable, Inference: j.Inference || j.Loss == passes.NoLoss,
	}
}

// fixedBatch is the first dimension of the inputs, if the file or dims fixes it, and otherwise 0.
func fixedBatch(inputs []onnx.Input, dims map[string]int) int {
	for _, in := range inputs {
		if len(in.Dims) > 0 {
			if size := max(in.Dims[0].Size, dims[in.Dims[0].Name]); size > 0 {
				return size
			}
		}
	}
	return 0
}

// resolvedDims adds to dims the symbolic dimensions that the config or the data fixed.
func resolvedDims(inputs []onnx.Input, m *ir.Module, dims map[string]int) map[string]int {
	resolved := map[string]int{}
	maps.Copy(resolved, dims)
	for _, in := range inputs {
		g := m.Global(ir.Input, in.Name)
		for axis, d := range in.Dims {
			if g != nil && axis < g.Rank() && d.Size == 0 && d.Name != "" {
				resolved[d.Name] = g.Shape[axis]
			}
		}
	}
	return resolved
}

// loadShorter imports an ONNX model again for each of the job's lengths. The job's Dims are resolved.
func loadShorter(path string, inputs []onnx.Input, microBatch int, job Job) (models []*ir.Module, err error) {
	if len(job.Lengths) == 0 || job.Inference {
		return nil, nil
	}
	i := slices.IndexFunc(inputs, func(in onnx.Input) bool { return len(in.Dims) > 1 && in.Dims[1].Size == 0 })
	if i < 0 {
		return nil, badinput.Errorf("%s has a fixed sequence length; export it with a dynamic second axis, or leave out --lengths", path)
	}
	name, dims := inputs[i].Dims[1].Name, maps.Clone(job.Dims)
	for _, dims[name] = range slices.Compact(slices.Sorted(slices.Values(job.Lengths))) {
		if dims[name] > job.Dims[name] {
			return nil, badinput.Errorf("--lengths has %d, and the full length is %d; give only shorter ones", dims[name], job.Dims[name])
		} else if dims[name] < job.Dims[name] {
			o := job.onnxOptions(microBatch)
			o.Dims, o.InputShapes, o.Warn = dims, nil, nil
			m, err := onnx.Load(path, o)
			if err != nil {
				return nil, err
			}
			models = append(models, m)
		}
	}
	return models, nil
}

// importAnyShape imports a model for the sake of its weights, whose shapes no input decides. Symbolic dimensions
// get a length that suits a short sequence, or else an image.
func importAnyShape(path string) (m *ir.Module, err error) {
	inputs, err := onnx.Inputs(path)
	if err != nil {
		return nil, err
	}
	for _, extent := range []int{8, 224, 256} {
		batch, shapes := cmp.Or(fixedBatch(inputs, nil), 2), map[string]ir.Shape{}
		for _, in := range inputs {
			for _, d := range in.Dims {
				shapes[in.Name] = append(shapes[in.Name], cmp.Or(d.Size, extent))
			}
		}
		if m, err = onnx.Load(path, onnx.Options{MicroBatch: batch, InputShapes: shapes, Inference: true}); err == nil {
			break
		}
	}
	return m, err
}

func isONNX(path string) bool {
	isText, err := holdsText(path)
	return err == nil && !isText
}
