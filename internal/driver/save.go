package driver

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"strings"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/overlap"
	"github.com/dscc-dev/dscc/internal/peft"
	"github.com/dscc-dev/dscc/internal/store/modelfolder"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

const safetensorsExtension = ".safetensors"

// Saver stores what a run has trained: the adapter if there is one, and otherwise the model. A path that ends in
// .safetensors gets one file. Any other gets a folder for PEFT or transformers, unless neither could load the model.
type Saver struct {
	// Metadata goes in the header of the weights, and in checkpoints.
	Metadata map[string]string

	model   string
	base    string // the weights beneath the adapter, if they are not the model's
	adapter *peft.Binding
	weights string            // their name in a folder, or "" if there is to be no folder
	others  map[string][]byte // the folder's other files
}

// Saver reads now all that saving will need of the model's folder.
func (p *Program) Saver(source *data.Source) (*Saver, error) {
	described, err := p.origin.describe()
	if err != nil {
		return nil, err
	}
	s := &Saver{Metadata: map[string]string{}, model: p.origin.path, adapter: p.origin.adapter, others: map[string][]byte{}}
	maps.Copy(s.others, described)
	maps.Copy(s.Metadata, TableMetadata(source))
	if s.Metadata[layoutKey] == "" && p.job.Classes != nil {
		text, _ := json.Marshal(data.Layout{Classes: p.job.Classes}) // strings cannot fail
		s.Metadata[layoutKey] = string(text)
	}
	if s.adapter != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		if s.base = p.origin.base; s.base != "" {
			s.adapter = s.adapter.On(baseName(s.base))
		}
		maps.Copy(s.Metadata, s.adapter.Metadata(p.weight(s.adapter.Witness)))
		delete(s.others, hf.ConfigFile) // with it, transformers would take the folder for a whole model
		s.weights, s.others[peft.ConfigFile] = peft.WeightsFile, s.adapter.Config.Text()
	} else if described != nil {
		s.weights = hf.WeightsFile
	}
	return s, nil
}

// Resumed is s for a run that goes on from a checkpoint, which may have brought other frozen weights than the model's.
func (s Saver) Resumed(from *runtime.Resumed) *Saver {
	if s.adapter != nil {
		s.adapter, s.Metadata = s.adapter.Resumed(s.Metadata, from.Notes)
		s.others = maps.Clone(s.others)
		s.others[peft.ConfigFile] = s.adapter.Config.Text()
	}
	return &s
}

// changes says how the model that a job trains differs from the one in its folder.
func (j *Job) changes() hf.Changes {
	problems := map[passes.Loss]string{passes.MSE: hf.Regression, passes.BCE: hf.MultiLabel}
	return hf.Changes{DType: ir.F32, Classes: j.Classes, ProblemType: cmp.Or(problems[j.Loss], hf.SingleLabel)}
}

// DefaultSave is where the weights go when nothing says: in the working folder, under the model's name.
func (p *Program) DefaultSave() string {
	name, _ := filepath.Abs(cmp.Or(hf.HubID(p.origin.path), p.origin.path))
	if name = filepath.Base(name); p.origin.pretrained == nil {
		name = strings.TrimSuffix(name, filepath.Ext(name))
	}
	switch {
	case p.origin.adapter != nil:
		name += "-adapter"
	case p.origin.pretrained != nil:
		name += "-trained"
	default:
		name += "-trained" + safetensorsExtension
	}
	return strings.TrimLeft(name, "-./")
}

// NamesFile reports whether a path is one file whatever is saved there. A pipe or a device can be no folder.
func NamesFile(path string) bool {
	info, err := os.Stat(path)
	return path == "" || strings.EqualFold(filepath.Ext(path), safetensorsExtension) || err == nil && !info.IsDir() && (!info.Mode().IsRegular() || strings.HasPrefix(path, "/dev/"))
}

func (s *Saver) isFolder(path string) bool { return s.weights != "" && !NamesFile(path) }

func (s *Saver) contents(weights func(io.Writer) error) modelfolder.Contents {
	contents := modelfolder.Contents{s.weights: weights}
	contents.Add(s.others)
	return contents
}

// Check refuses a path that cannot be written, or where saving would destroy one of some files or anything that dscc did not save.
func (s *Saver) Check(path string, files *overlap.Files) error {
	files.Read("the weights that the adapter needs, in", WeightFiles(s.base)...)
	if s.isFolder(path) {
		return checkFolder(option.Save, path, s.model, s.contents(nil), files)
	}
	return checkFile(option.Save, path, files)
}

func checkFile(what option.Name, path string, files *overlap.Files) error {
	if err := cmp.Or(checkOutsideCache(what, path), files.Write(what.String(), path)); err != nil {
		return err
	} else if err := atomicfile.Check(path); err != nil {
		return fmt.Errorf("%v: %w", what, err)
	}
	return nil
}

func checkFolder(what option.Name, dir, model string, contents modelfolder.Contents, files *overlap.Files) error {
	if model != "" && atomicfile.Resolve(dir) == atomicfile.Resolve(model) {
		return badinput.Errorf("%v %s is the model's own folder, which is left alone; choose another", what, dir)
	} else if err := checkOutsideCache(what, dir); err != nil {
		return err
	}
	names := modelfolder.Own(dir)
	for name := range contents {
		names = append(names, name)
	}
	for _, name := range asSet(names) {
		if err := files.Write(what.String(), filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	if err := modelfolder.Check(dir, contents); err != nil {
		return fmt.Errorf("%v: %w", what, err)
	}
	return nil
}

func checkOutsideCache(what option.Name, path string) error {
	if id := hf.HubID(path); id != "" {
		return badinput.Errorf("%v %s is in the hub's cache of %s, which is left alone; choose another path", what, path, id)
	}
	return nil
}

// Save is [runtime.Engine.SaveWeights], for a file or a folder. Every rank calls it.
func (s *Saver) Save(ctx context.Context, engine *runtime.Engine, path string) (sha string, err error) {
	_, sha, err = s.write(ctx, engine, path, false, func(fill func(io.Writer) error) (string, error) {
		switch {
		case path == "":
			return "", fill(io.Discard)
		case s.isFolder(path):
			return path, modelfolder.Write(path, s.contents(fill))
		}
		return path, atomicfile.Write(path, fill)
	})
	return sha, err
}

// SaveNew is [runtime.Engine.SaveNewWeights] likewise.
func (s *Saver) SaveNew(ctx context.Context, engine *runtime.Engine, path string) (written, sha string, err error) {
	return s.write(ctx, engine, path, true, func(fill func(io.Writer) error) (string, error) {
		if s.isFolder(path) {
			return modelfolder.WriteNew(path, s.contents(fill))
		}
		return atomicfile.WriteNew(path, fill)
	})
}

func (s *Saver) write(ctx context.Context, engine *runtime.Engine, path string, partial bool, store func(func(io.Writer) error) (string, error)) (written, sha string, err error) {
	file := runtime.WeightsFile{Metadata: s.Metadata, Partial: partial, Store: store}
	if s.adapter != nil {
		file.Names = s.adapter.Names
	} else {
		file.NoAliases = s.isFolder(path) // the config ties them
	}
	return engine.WriteWeights(ctx, file)
}

// NeedsFrozen reports whether what is saved includes the frozen parameters.
func (s *Saver) NeedsFrozen() bool { return s.adapter == nil }

// HoldsData reports whether saving to a path would replace earlier weights.
func (s *Saver) HoldsData(path string) bool {
	if s.isFolder(path) {
		return len(modelfolder.Own(path)) > 0
	}
	return atomicfile.HoldsData(path)
}

// Backup copies those beside themselves, and returns where. It returns "" if there are none.
func (s *Saver) Backup(path string) (string, error) {
	if s.isFolder(path) {
		return modelfolder.Backup(path)
	}
	return atomicfile.Backup(path)
}
