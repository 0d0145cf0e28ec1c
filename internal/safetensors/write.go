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
	"github.com/dscc-dev/dscc/ir"
)

// Write writes tensors as one file. The same tensors always give the same bytes.
func Write(w io.Writer, tensors map[string]*ir.Tensor) error {
	// With the widest elements first, every tensor is aligned and no padding is needed.
	names := slices.SortedFunc(maps.Keys(tensors), func(a, b string) int {
		return cmp.Or(tensors[b].DType.Size()-tensors[a].DType.Size(), cmp.Compare(a, b))
	})
	header, err := encodeHeader(names, tensors)
	if err != nil {
		return err
	}
	if _, err := w.Write(append(le.AppendUint64(nil, uint64(len(header))), header...)); err != nil {
		return err
	}
	for _, name := range names {
		if _, err := w.Write(tensors[name].Data); err != nil {
			return err
		}
	}
	return nil
}

func encodeHeader(names []string, tensors map[string]*ir.Tensor) ([]byte, error) {
	// Transformers looks for this mark.
	entries, offset := map[string]any{metadataKey: map[string]string{"format": "pt"}}, 0
	for _, name := range names {
		t := tensors[name]
		if name == metadataKey || !utf8.ValidString(name) {
			return nil, badinput.Errorf("safetensors cannot hold a tensor named %q; rename it", name)
		}
		dtype := typeName(t.DType)
		if dtype == "" || len(t.Data) != t.Bytes() {
			return nil, fmt.Errorf("tensor %q: %d bytes are not a %v", name, len(t.Data), t.Type)
		}
		// A scalar's shape must be [], never null.
		entries[name] = entry{DType: dtype, Shape: append(ir.Shape{}, t.Shape...), Offsets: []int{offset, offset + len(t.Data)}}
		offset += len(t.Data)
	}
	header, err := json.Marshal(entries)
	for len(header)%8 != 0 {
		header = append(header, ' ')
	}
	return header, err
}
