package dscc

import (
	"encoding/json"
	"os"

	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/runtime/data"
)

// layoutKey is the entry of a weights file's metadata that holds a [data.Layout], as JSON.
const layoutKey = "dscc.table"

// metadataOf records a table's columns and classes, which a model knows only by their places.
func metadataOf(source *data.Source) map[string]string {
	layout := source.Layout()
	if layout.Columns == nil && layout.Classes == nil {
		return nil
	}
	text, _ := json.Marshal(layout) // strings cannot fail
	return map[string]string{layoutKey: string(text)}
}

// SavedLayout returns that of the table on which [Program.Train] trained some weights, for [data.Options]. It is zero if there is
// none, or if the file cannot be read, which [Program.LoadWeights] reports.
func SavedLayout(path string) (layout data.Layout) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() { // a pipe can be read only once
		return layout
	}
	if file, err := mapfile.Open(path); err == nil {
		defer file.Close()
		_ = json.Unmarshal([]byte(safetensors.Metadata(file.Bytes)[layoutKey]), &layout)
	}
	return layout
}
