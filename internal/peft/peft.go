// Package peft reads and describes LoRA adapters as Hugging Face's PEFT library stores them, fits them to a model's
// layers, and merges them into its weights. docs/lora.md is the manual.
package peft

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/store/weightfile"
	"github.com/dscc-dev/dscc/internal/textfile"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// The files of an adapter's folder.
const (
	ConfigFile  = "adapter_config.json"
	WeightsFile = "adapter_model.safetensors"
)

const (
	// configKey is the entry of a file's metadata, or a checkpoint's notes, that makes it an adapter without a folder.
	configKey      = "dscc.adapter"
	maxConfigBytes = 4 << 20

	prefix    = "base_model.model."
	baseLayer = ".base_layer." // where PEFT moves the parameters of a layer that it adapts
)

// Adapter is a config and its tensors, which no model has checked yet.
type Adapter struct {
	Path     string // for messages; empty if it is new
	Config   *Config
	Tensors  map[string]ir.Source // under the model's names
	Metadata map[string]string
}

// Is reports whether a path holds an adapter.
func Is(path string) bool {
	return path != "" && (configOf(path) != "" || weightfile.Metadata(path)[configKey] != "")
}

// Describes reports whether a file of weights is an adapter, or a checkpoint of one.
func Describes(file *weights.File) bool {
	return file.Metadata[configKey] != "" || configOf(file.Path) != ""
}

// configOf is the config file of an adapter that is named by its folder or by a file of it, or "".
func configOf(path string) string {
	if name := filepath.Base(path); name == ConfigFile || name == WeightsFile {
		path = filepath.Dir(path)
	}
	path = filepath.Join(path, ConfigFile)
	if _, err := os.Stat(path); err != nil {
		return ""
	}
	return path
}

// Files lists what [Open] reads.
func Files(path string) []string {
	if path == "" {
		return nil
	} else if config := configOf(path); config != "" {
		return []string{config, filepath.Join(filepath.Dir(config), WeightsFile)}
	}
	return weightfile.Files(path)
}

// Open reads PEFT's folder, or a file or a checkpoint that dscc wrote while it trained an adapter.
func Open(path string) (*Adapter, error) {
	if _, err := os.Stat(path); err != nil {
		return nil, badinput.Errorf("the adapter %s: %w; name the folder that has its %s", path, errors.Unwrap(err), ConfigFile)
	}
	stored, config := path, configOf(path)
	if config != "" {
		stored = filepath.Join(filepath.Dir(config), WeightsFile)
		if _, err := os.Stat(stored); errors.Is(err, fs.ErrNotExist) {
			return nil, badinput.Errorf("%s has no %s, and dscc opens no pickle such as adapter_model.bin; save the adapter again with PEFT's save_pretrained", path, WeightsFile)
		}
	}
	file, err := weightfile.Open(stored, nil)
	if err != nil {
		return nil, fmt.Errorf("the adapter: %w", err)
	} else if !Describes(file) {
		return nil, badinput.Errorf("%s is no adapter: it has no %s; name the folder that has one", path, ConfigFile)
	}
	c, err := configFor(file)
	if err != nil {
		return nil, err
	}
	a := &Adapter{Path: path, Config: c, Tensors: map[string]ir.Source{}, Metadata: file.Metadata}
	for name, s := range file.Tensors {
		a.Tensors[modelName(name)] = held{s}
	}
	return a, nil
}

// configFor reads the config that is beside a file of weights, or else the one in its metadata.
func configFor(file *weights.File) (*Config, error) {
	where, text := file.Path, []byte(file.Metadata[configKey])
	if path := configOf(file.Path); path != "" {
		config, err := os.Open(path)
		if err == nil {
			defer config.Close()
			text, err = io.ReadAll(io.LimitReader(textfile.NewReader(config), maxConfigBytes))
		}
		if where = path; err != nil {
			return nil, badinput.Errorf("%w; copy the adapter again", err)
		}
	}
	c, err := parseConfig(text)
	if err != nil {
		return nil, badinput.Errorf("%s: %w", where, err)
	}
	return c, nil
}

// modelName is the model's name for a tensor that PEFT has stored.
func modelName(stored string) string {
	if name, ok := strings.CutPrefix(stored, prefix); ok {
		return strings.Replace(name, baseLayer, ".", 1)
	}
	return stored
}

// held is a source with no origin, so that a checkpoint holds its values even if it is frozen.
type held struct{ ir.Source }

// Outputs is the number of classes of a's head, or 0 if it is no classifier of sequences.
func (a *Adapter) Outputs() int {
	for _, name := range []string{"classifier.out_proj.weight", "classifier.weight", "score.weight"} {
		if head := a.Tensors[name]; head != nil && head.Stored().Rank() == 2 && a.Config.is(Classification) {
			return head.Stored().Shape[0]
		}
	}
	return 0
}
