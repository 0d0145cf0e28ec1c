package driver

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/store/migrate"
	"github.com/dscc-dev/dscc/passes"
)

// FolderVersion is the version of the compiled folders that this package writes. It reads every version up to it.
const FolderVersion = 2

const (
	folderFormat = "dscc compiled folder"
	manifestFile = "manifest.json"
)

// envelope is the part of a manifest that no version may change.
type envelope struct {
	Format   string          `json:"format"`
	Version  int             `json:"version"`
	SHA256   string          `json:"sha256"` // of Contents, without white space
	Contents json.RawMessage `json:"contents"`
}

type manifest struct {
	Loss    passes.Loss       `json:"loss"`
	Freeze  []string          `json:"freeze"`
	Dims    map[string]int    `json:"dims"`
	Config  json.RawMessage   `json:"config"`
	Files   map[string]string `json:"files"` // the SHA-256 of every other file in the folder
	Program program.Program   `json:"program"`
	Model   *Fingerprint      `json:"model,omitempty"` // nil in the first release's folders

	Trainable []string `json:"trainable,omitempty"`
	Output    string   `json:"output,omitempty"`
	ClassAxis int      `json:"class_axis,omitempty"`
}

func checksum(content []byte) string { return fmt.Sprintf("%x", sha256.Sum256(content)) }

func (m *manifest) write(dir string) error {
	contents, err := json.Marshal(m)
	if err != nil {
		return err
	}
	text, err := json.MarshalIndent(envelope{folderFormat, FolderVersion, checksum(contents), contents}, "", " ")
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, manifestFile), append(text, '\n'), 0o666)
}

func readManifest(dir string) (*manifest, error) {
	text, err := os.ReadFile(filepath.Join(dir, manifestFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, badinput.Errorf("%s is a folder with no %s; give an ONNX file, IR text or a folder that dscc compile wrote", dir, manifestFile)
	}
	var e envelope
	if err == nil {
		err = json.Unmarshal(text, &e)
	}
	switch {
	case err != nil:
		return nil, damaged(dir, "%s: %w", manifestFile, err)
	case e.Format != folderFormat:
		return nil, badinput.Errorf("%s is not a folder that dscc compile wrote: its %s is another program's", dir, manifestFile)
	case e.Version > FolderVersion:
		return nil, badinput.Errorf("%s has format version %d, and this dscc reads up to %d; use a newer dscc, or compile the model again", dir, e.Version, FolderVersion)
	}
	var contents bytes.Buffer
	if err := json.Compact(&contents, e.Contents); err != nil || checksum(contents.Bytes()) != e.SHA256 {
		return nil, damaged(dir, "%s does not match its checksum", manifestFile)
	}
	m := new(manifest)
	current, err := migrate.Folder(e.Version, e.Contents)
	if err == nil {
		err = json.Unmarshal(current, m)
	}
	if err != nil {
		return nil, damaged(dir, "%s: %w", manifestFile, err)
	}
	return m, nil
}

// read returns a file of the folder, having checked it.
func (m *manifest) read(dir, name string) ([]byte, error) {
	content, err := os.ReadFile(filepath.Join(dir, name))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, damaged(dir, "%s is missing", name)
	case err != nil:
		return nil, badinput.Errorf("%w", err)
	case checksum(content) != m.Files[name]:
		return nil, damaged(dir, "%s does not match its checksum", name)
	}
	return content, nil
}

func damaged(dir, format string, args ...any) error {
	return badinput.Errorf("%s is damaged: %w; copy it again, or compile the model again", dir, fmt.Errorf(format, args...))
}
