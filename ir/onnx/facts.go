package onnx

import (
	"encoding/json"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// keyFacts is the entry of a model's metadata in which python/dscc_export.py says what tracing cannot show.
const (
	keyFacts     = "dscc.training"
	factsVersion = 1
	helperHint   = "export with python/dscc_export.py (see docs/export.md)"
)

// facts is that entry. A plain export has the zero value.
type facts struct {
	Version    int               `json:"version"`
	Record     string            `json:"record"`     // the file beside the model that has a batch and PyTorch's results for it
	Frozen     []string          `json:"frozen"`     // parameters whose requires_grad is false
	Tied       [][]string        `json:"tied"`       // the names of each parameter that has several
	Updates    map[string]string `json:"updates"`    // from a buffer to the output that is its next value
	Cumulative map[string]int    `json:"cumulative"` // from a batch norm with no momentum to the batches that it has seen
	Float32    []string          `json:"float32"`    // modules whose own products stay float32 in mixed precision

	DeterministicEvaluation bool `json:"deterministic_evaluation"` // the model draws random numbers in training alone
}

func readFacts(m *model) (f facts) {
	text := m.metadata.get(keyFacts)
	if text == "" {
		return f
	}
	if err := json.Unmarshal([]byte(text), &f); f.Version > factsVersion {
		ir.Fail("it was exported for a newer dscc; upgrade this one, or %s", helperHint)
	} else if err != nil || f.Version < 1 {
		ir.Fail("its metadata %q is damaged; export the model again", keyFacts)
	}
	return f
}

func (f facts) recorded() bool { return f.Version > 0 }

// ownOutputs lists the outputs of g, but for those that only keep the next value of a buffer in the file.
func (f facts) ownOutputs(g *graph) []*valueInfo {
	updates := slices.Collect(maps.Values(f.Updates))
	return slices.DeleteFunc(slices.Clone(g.outputs), func(v *valueInfo) bool { return slices.Contains(updates, v.name) })
}

// followFacts ties and freezes the parameters as they were in PyTorch.
func (ws *weights) followFacts(f facts) {
	for _, names := range f.Tied {
		for _, name := range names {
			if w := ws.byName[name]; w != nil {
				w.aliases = slices.DeleteFunc(slices.Clone(names), func(other string) bool { return ws.byName[other] != nil })
			}
		}
	}
	for _, name := range f.Frozen {
		if w := ws.byName[name]; w != nil {
			w.frozen = true
		}
	}
}
