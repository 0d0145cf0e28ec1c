package frontend

import (
	"bytes"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/ir"
)

var textFormat = &Format{Name: "IR text", Open: openText, Files: func(path string) []string { return []string{path} }}

// Limits on a model's IR text.
const (
	maxTextBytes = 2 << 30
	maxTextLines = 1 << 22
)

// textFile is a module that was parsed from a file.
type textFile struct{ Model }

func openText(path string) (Model, error) {
	file, err := mapfile.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if size := len(file.Bytes); size > maxTextBytes {
		return nil, badinput.Errorf("%s has %d bytes, over the limit of %d for IR text; leave the weights out of it, and give them with %v", path, size, maxTextBytes, option.Weights)
	} else if lines := bytes.Count(file.Bytes, []byte{'\n'}); lines > maxTextLines {
		return nil, badinput.Errorf("%s has %d lines, over the limit of %d for IR text; use a model with fewer ops", path, lines, maxTextLines)
	}
	m, err := ir.Parse(string(file.Bytes))
	if changed := file.Close(); changed != nil {
		return nil, changed
	} else if err != nil {
		return nil, badinput.Errorf("%s, read as IR text: %w", path, err)
	}
	parsed, err := FromModule(path, m)
	if err != nil {
		return nil, err
	}
	return textFile{parsed}, nil
}

func (f textFile) Build(o Options) (*ir.Module, error) {
	if len(o.Dims) > 0 {
		return nil, badinput.Errorf("%s is IR text, which has no symbolic dimensions; leave out %v", f.Name(), option.Dims)
	}
	return f.Model.Build(o)
}
