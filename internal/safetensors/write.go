package safetensors

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"unicode/utf8"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// Write writes tensors as one file. The same tensors always give the same bytes.
func Write(w io.Writer, tensors map[string]*ir.Tensor) error { return WriteWith(w, tensors, nil) }

// WriteWith is [Write] with some entries for the file's metadata.
func WriteWith(w io.Writer, tensors map[string]*ir.Tensor, metadata map[string]string) error {
	sources := make(map[string]ir.Source, len(tensors))
	for name, t := range tensors {
		if sources[name] = t; len(t.Data) != t.Bytes() {
			return fmt.Errorf("tensor %q: %d bytes are not a %v", name, len(t.Data), t.Type)
		}
	}
	return WriteSources(w, sources, metadata)
}

// WriteSources is [WriteWith] for tensors that need not be in memory. It reads them a chunk at a time, in an order
// that their names and types decide.
func WriteSources(w io.Writer, sources map[string]ir.Source, metadata map[string]string) error {
	types := make(map[string]ir.Type, len(sources))
	for name, s := range sources {
		types[name] = s.Stored()
	}
	names, err := writeHeader(w, types, metadata)
	for i := 0; i < len(names) && err == nil; i++ {
		err = weights.Write(w, sources[names[i]])
	}
	return err
}

// writeHeader returns the order in which the tensors must follow.
func writeHeader(w io.Writer, types map[string]ir.Type, metadata map[string]string) ([]string, error) {
	// With the widest elements first, every tensor is aligned and no padding is needed.
	names := slices.SortedFunc(maps.Keys(types), func(a, b string) int {
		return cmp.Or(types[b].DType.Size()-types[a].DType.Size(), cmp.Compare(a, b))
	})
	header, err := encodeHeader(names, types, metadata)
	if err == nil {
		_, err = w.Write(append(le.AppendUint64(nil, uint64(len(header))), header...))
	}
	return names, err
}

func encodeHeader(names []string, types map[string]ir.Type, metadata map[string]string) ([]byte, error) {
	marked := map[string]string{"format": "pt"} // transformers looks for this
	maps.Copy(marked, metadata)
	entries, offset := map[string]any{metadataKey: marked}, 0
	for _, name := range names {
		t := types[name]
		if name == metadataKey || !utf8.ValidString(name) {
			return nil, badinput.Errorf("safetensors cannot hold a tensor named %q; rename it", name)
		}
		dtype := typeName(t.DType)
		if dtype == "" {
			return nil, fmt.Errorf("tensor %q: safetensors has no type for %v", name, t)
		}
		// A scalar's shape must be [], never null.
		entries[name] = entry{DType: dtype, Shape: append(ir.Shape{}, t.Shape...), Offsets: []int{offset, offset + t.Bytes()}}
		offset += t.Bytes()
	}
	header, err := json.Marshal(entries)
	for len(header)%8 != 0 {
		header = append(header, ' ')
	}
	return header, err
}
