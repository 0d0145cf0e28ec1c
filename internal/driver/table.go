package driver

import (
	"cmp"
	"encoding/json"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/store/folder"
	"github.com/dscc-dev/dscc/internal/store/weightfile"
	"github.com/dscc-dev/dscc/ir/onnx"
	"github.com/dscc-dev/dscc/runtime/data"
)

// layoutKey is the entry of the metadata of weights or an ONNX model, or of a checkpoint's notes, that holds a [data.Layout], as JSON.
const layoutKey = "dscc.table"

// TableMetadata records a table's columns and classes, which a model knows only by their positions; and the date in some chats.
func TableMetadata(source *data.Source) map[string]string {
	layout := source.Layout()
	if layout.Columns == nil && layout.Classes == nil && layout.Date == "" {
		return nil
	}
	text, _ := json.Marshal(layout) // strings cannot fail
	return map[string]string{layoutKey: string(text)}
}

// layoutIn drops all of some metadata but the layout.
func layoutIn(metadata map[string]string) map[string]string {
	if text, ok := metadata[layoutKey]; ok {
		return map[string]string{layoutKey: text}
	}
	return nil
}

// SavedLayout returns that of the table on which some weights were trained, for [data.Options].
// They may be in a file, a checkpoint, a compiled folder or a model that [Export] wrote.
// It is zero if there is none, or if they cannot be read, which [Program.LoadWeights] reports.
func SavedLayout(path string) data.Layout {
	if folder.Files(path) != nil {
		path = filepath.Join(path, folder.WeightsFile)
	}
	return parseLayout(cmp.Or(weightfile.Metadata(path)[layoutKey], onnx.Metadata(path, layoutKey)))
}

func parseLayout(text string) (layout data.Layout) {
	_ = json.Unmarshal([]byte(text), &layout)
	return layout
}
