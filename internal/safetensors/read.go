// Package safetensors reads and writes Hugging Face's tensor format: the length of a header as
// 8 little-endian bytes, a JSON header that places each tensor, and the tensors end to end.
package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

const (
	lengthBytes = 8
	maxHeader   = 100_000_000 // the format's own limit
	maxEntry    = 1 << 12     // far more than a shape of ir.MaxRank axes needs
	metadataKey = "__metadata__"
)

// File is an open file. Its tensors are read-only, need not be aligned, and are valid until Close.
type File struct {
	Tensors map[string]*ir.Tensor
	content *mapfile.File
}

// Open maps a file and parses it as [Parse] does.
func Open(path string) (*File, error) {
	content, err := mapfile.Open(path)
	if err != nil {
		return nil, err
	}
	return From(path, content)
}

// From is [Open] for a file that is already mapped, which it then owns. The name is for messages.
func From(name string, content *mapfile.File) (*File, error) {
	tensors, err := Parse(name, content.Bytes)
	if err != nil {
		return nil, errors.Join(err, content.Close())
	}
	return &File{tensors, content}, nil
}

// Sources returns the tensors as lazy sources. The file then needs no Close: it stays open while any of them is in use.
func (f *File) Sources(origin weights.Origin) map[string]ir.Source {
	f.content.CloseWhenUnused()
	sources := make(map[string]ir.Source, len(f.Tensors))
	for name, t := range f.Tensors {
		sources[name] = weights.Mapped(t, origin, f.content)
	}
	return sources
}

// Metadata returns the file's free-form entries, if it has any.
func (f *File) Metadata() map[string]string { return Metadata(f.content.Bytes) }

// Close releases the tensors.
func (f *File) Close() error {
	f.Tensors = nil
	return f.content.Close()
}

// Sniff reports whether content begins as a safetensors file does, whole or not. No text does.
func Sniff(content []byte) bool {
	return len(content) > lengthBytes && content[lengthBytes] == '{' && binary.LittleEndian.Uint64(content) < 1<<40
}

// Parse returns the tensors in content, which they share. Integers of a type that the IR lacks are
// copied to one that holds them. The name is for messages.
func Parse(name string, content []byte) (map[string]*ir.Tensor, error) {
	entries, body, err := readLayout(content)
	if err != nil {
		return nil, badinput.Errorf("%s: %w", name, err)
	}
	tensors := make(map[string]*ir.Tensor, len(entries))
	for _, e := range entries {
		begin, end := e.Offsets[0], e.Offsets[1]
		if tensors[e.name], err = elements[e.DType].tensor(e.Shape, body[begin:end:end]); err != nil {
			return nil, badinput.Errorf("%s: tensor %q: %w", name, e.name, err)
		}
	}
	return tensors, nil
}

// entry is what the header says of one tensor.
type entry struct {
	name    string
	DType   string   `json:"dtype"`
	Shape   ir.Shape `json:"shape"`
	Offsets []int    `json:"data_offsets"`
}

func damaged(format string, args ...any) error {
	return fmt.Errorf("the safetensors file is damaged: "+format+"; copy or save it again", args...)
}

// readLayout returns entries that are known to cover the body exactly.
func readLayout(content []byte) (entries []entry, body []byte, err error) {
	switch {
	case bytes.HasPrefix(content, []byte("version https://git-lfs")):
		return nil, nil, errors.New("this is a Git LFS pointer, not the tensors; run git lfs pull")
	case len(content) <= lengthBytes:
		return nil, nil, damaged("it has only %d bytes", len(content))
	case !Sniff(content):
		return nil, nil, errors.New("this is not a safetensors file; write one with safetensors.torch.save_file or safetensors.numpy.save_file")
	}
	length, rest := int(binary.LittleEndian.Uint64(content)), content[lengthBytes:]
	switch {
	case length > maxHeader:
		return nil, nil, damaged("its header claims %d bytes, over the limit of %d", length, maxHeader)
	case length > len(rest):
		return nil, nil, damaged("it is cut short, %d bytes into a header of %d", len(rest), length)
	}
	if entries, err = readHeader(rest[:length]); err != nil {
		return nil, nil, err
	}
	return entries, rest[length:], checkCover(entries, len(rest)-length)
}

// readHeader walks the object key by key, because decoding it to a map would hide a duplicate.
func readHeader(header []byte) ([]entry, error) {
	if !utf8.Valid(header) || !json.Valid(header) {
		return nil, damaged("its header is not JSON")
	}
	var entries []entry
	decoder, seen := json.NewDecoder(bytes.NewReader(header)), map[string]bool{}
	_, _ = decoder.Token() // the brace that Sniff saw
	for decoder.More() {
		var text json.RawMessage
		key, err := decoder.Token()
		if err = errors.Join(err, decoder.Decode(&text)); err != nil {
			return nil, damaged("%w", err)
		}
		e := entry{name: fmt.Sprint(key)}
		if seen[e.name] {
			return nil, damaged("it lists %q twice", e.name)
		}
		seen[e.name] = true
		if e.name == metadataKey {
			continue
		}
		if err := e.decode(text); err != nil {
			return nil, err
		}
		entries = append(entries, e)
	}
	return entries, nil
}

func (e *entry) decode(text []byte) error {
	if len(text) > maxEntry || json.Unmarshal(text, e) != nil || e.DType == "" || e.Shape == nil || len(e.Offsets) != 2 {
		return damaged("tensor %q needs a dtype, a shape and two data_offsets", e.name)
	}
	element, known := elements[e.DType]
	if !known {
		return fmt.Errorf("tensor %q has type %q, which dscc does not read; save it as F32 or I64", e.name, e.DType)
	}
	if err := e.Shape.Check(); err != nil {
		return damaged("tensor %q: %w", e.name, err)
	}
	begin, end, need := e.Offsets[0], e.Offsets[1], e.Shape.Size()*element.size
	if begin < 0 || end < begin || end-begin != need {
		return damaged("tensor %q is %s%v, which is %d bytes, but lies from byte %d to %d", e.name, e.DType, e.Shape, need, begin, end)
	}
	return nil
}

func checkCover(entries []entry, size int) error {
	slices.SortFunc(entries, func(a, b entry) int {
		return cmp.Or(slices.Compare(a.Offsets, b.Offsets), cmp.Compare(a.name, b.name))
	})
	covered := 0
	for i, e := range entries {
		switch begin, end := e.Offsets[0], e.Offsets[1]; {
		case begin < covered:
			return damaged("tensors %q and %q overlap", entries[i-1].name, e.name)
		case begin > covered:
			return damaged("%d bytes before tensor %q belong to no tensor", begin-covered, e.name)
		case end > size:
			return damaged("it is cut short, %d bytes before the end of tensor %q", end-size, e.name)
		}
		covered = e.Offsets[1]
	}
	if covered < size {
		return damaged("its last %d bytes belong to no tensor", size-covered)
	}
	return nil
}
