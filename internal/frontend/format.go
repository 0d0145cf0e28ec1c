package frontend

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// Format is a way of storing a model in a file or a folder.
type Format struct {
	Name  string
	Open  func(path string) (Model, error)
	Files func(path string) []string // all that the model may read, such as external weights

	matches func(probe) bool // no two formats match the same path
}

// formats has an entry from each format's file. A file that is in none of them is read as IR text.
var formats []*Format

// probe is what tells one format from another.
type probe struct {
	path     string
	isFolder bool
	head     []byte // the first bytes of a file
}

// isBinary reports whether a file begins with control characters.
func (p probe) isBinary() bool {
	return bytes.ContainsFunc(p.head, func(r rune) bool { return r < ' ' && !strings.ContainsRune("\t\r\n", r) })
}

// Detect returns the format of the model at path. It is nil for a folder that holds no model, such as a compiled one.
func Detect(path string) (*Format, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, unreadable(path, err)
	}
	p := probe{path: path, isFolder: info.IsDir()}
	if !p.isFolder {
		if !info.Mode().IsRegular() {
			return nil, badinput.Errorf("%s is a pipe or a device; save the model to a file first", path)
		} else if p.head, err = readHead(path); err != nil {
			return nil, unreadable(path, err)
		}
	}
	for _, f := range formats {
		if f.matches(p) {
			return f, nil
		}
	}
	if p.isFolder {
		return nil, nil
	}
	return textFormat, nil
}

func readHead(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, 512))
}

func unreadable(path string, err error) error {
	if pathError, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathError.Err
	}
	return badinput.Errorf("%s: %w; give an ONNX file, IR text, a compiled folder, or a Hugging Face model: its folder or hf://OWNER/NAME", path, err)
}
