// Package folder is the stored form of a compiled program: a manifest that holds the program and the job that it was
// compiled for, and files of IR, code and weights, each with a checksum in the manifest.
package folder

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/store/manifest"
	"github.com/dscc-dev/dscc/internal/store/migrate"
)

// Version is that of the compiled folders that this package writes. It reads every version up to it.
const Version = 4

// Format is that of a compiled folder's manifest.
var Format = manifest.Format{Name: "dscc compiled folder", Version: Version, Migrate: migrate.Folder}

// Manifest describes a compiled folder.
type Manifest struct {
	Loss    string            `json:"loss"`
	Freeze  []string          `json:"freeze"`
	Dims    map[string]int    `json:"dims"`
	Config  json.RawMessage   `json:"config"`
	Files   map[string]string `json:"files"` // the SHA-256 of every other file in the folder
	Program program.Program   `json:"program"`
	Model   json.RawMessage   `json:"model,omitempty"` // a fingerprint, which the first release's folders lack

	Trainable []string `json:"trainable,omitempty"`
	Output    string   `json:"output,omitempty"`
	ClassAxis int      `json:"class_axis,omitempty"`
	TrainOnly []string `json:"train_only,omitempty"`
	Classes   []string `json:"classes,omitempty"`

	Adapter json.RawMessage `json:"adapter,omitempty"` // which of its tensors are a LoRA adapter
	// Pretrained gives the file that holds each of a Hugging Face model's, such as its tokenizer.json.
	Pretrained map[string]string `json:"pretrained,omitempty"`

	Unfenced bool `json:"unfenced,omitempty"` // its PTX needs [migrate.ProxyFences]; only a migration says so
}

// Open reads a folder's manifest. It checks no other file.
func Open(dir string) (*Manifest, error) {
	text, err := os.ReadFile(filepath.Join(dir, manifest.File))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, badinput.Errorf("%s is a folder with no %s or config.json; give a Hugging Face model, an ONNX file, IR text or a folder that dscc compile wrote", dir, manifest.File)
	} else if err != nil {
		return nil, Damaged(dir, "%s: %w", manifest.File, err)
	}
	m := new(Manifest)
	err = Format.Decode(text, m)
	switch _, newer := errors.AsType[manifest.NewerError](err); {
	case newer:
		return nil, badinput.Errorf("%s %w, or compile the model again", dir, err)
	case errors.Is(err, manifest.ErrForeign):
		return nil, badinput.Errorf("%s is not a folder that dscc compile wrote: its %w", dir, err)
	case err != nil:
		return nil, Damaged(dir, "%w", err)
	}
	return m, nil
}

// Damaged is the error for a folder that is not as it was written.
func Damaged(dir, format string, args ...any) error {
	return badinput.Errorf("%s is damaged: %w; copy it again, or compile the model again", dir, fmt.Errorf(format, args...))
}
