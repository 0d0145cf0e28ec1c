// Package manifest reads and writes the file that describes a stored folder, such as a checkpoint or a compiled program.
// Its envelope gives the format, the version and a checksum of the contents, and no version may change it.
package manifest

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// File is the manifest's name in its folder.
const File = "manifest.json"

// Format is one kind of stored folder.
type Format struct {
	Name    string
	Version int // that is written; every version up to it is read
	// Migrate brings the contents of a version up to the current one.
	Migrate func(version int, contents []byte) ([]byte, error)
}

type envelope struct {
	Format   string          `json:"format"`
	Version  int             `json:"version"`
	SHA256   string          `json:"sha256"` // of Contents, without white space
	Contents json.RawMessage `json:"contents"`
}

// ErrForeign means that a manifest is not of the format that was asked for.
var ErrForeign = errors.New(File + " is another program's")

// NewerError means that a later release wrote a manifest.
type NewerError struct{ Version, Known int }

func (e NewerError) Error() string {
	return fmt.Sprintf("has format version %d, and this dscc reads up to %d; use a newer dscc", e.Version, e.Known)
}

// Checksum is a SHA-256, as manifests give it.
func Checksum(content []byte) string { return fmt.Sprintf("%x", sha256.Sum256(content)) }

// Write writes the manifest of a folder.
func (f Format) Write(dir string, contents any) error {
	compact, err := json.Marshal(contents)
	if err != nil {
		return err
	}
	text, err := json.MarshalIndent(envelope{f.Name, f.Version, Checksum(compact), compact}, "", " ")
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, File), append(text, '\n'), 0o666)
}

// Decode checks a manifest's text, and stores its contents, migrated to the current version.
// Any error but [ErrForeign] and [NewerError] means damage.
func (f Format) Decode(text []byte, contents any) error {
	var e envelope
	var compact bytes.Buffer
	switch err := json.Unmarshal(text, &e); {
	case err != nil:
		return fmt.Errorf("%s: %w", File, err)
	case e.Format != f.Name || e.Version < 1:
		return ErrForeign
	case e.Version > f.Version:
		return NewerError{e.Version, f.Version}
	case json.Compact(&compact, e.Contents) != nil || Checksum(compact.Bytes()) != e.SHA256:
		return fmt.Errorf("%s does not match its checksum", File)
	}
	current, err := f.Migrate(e.Version, e.Contents)
	if err == nil {
		err = json.Unmarshal(current, contents)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", File, err)
	}
	return nil
}
