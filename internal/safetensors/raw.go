package safetensors

import (
	"encoding/json"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
)

// Raw is a tensor as the file stores it.
type Raw struct {
	DType string // the format's name for it, such as U8 or BF16
	Shape ir.Shape
	Data  []byte
}

// ParseRaw is [Parse], but it copies nothing.
func ParseRaw(name string, content []byte) (map[string]Raw, error) {
	entries, body, err := readLayout(content)
	if err != nil {
		return nil, badinput.Errorf("%s: %w", name, err)
	}
	tensors := make(map[string]Raw, len(entries))
	for _, e := range entries {
		tensors[e.name] = Raw{e.DType, e.Shape, body[e.Offsets[0]:e.Offsets[1]]}
	}
	return tensors, nil
}

// Metadata returns a file's free-form entries, or nil if it has none or is damaged.
func Metadata(content []byte) map[string]string {
	var header struct {
		Metadata map[string]string `json:"__metadata__"`
	}
	if Sniff(content) && le.Uint64(content) <= uint64(min(len(content)-lengthBytes, maxHeader)) {
		_ = json.Unmarshal(content[lengthBytes:][:le.Uint64(content)], &header)
	}
	return header.Metadata
}
