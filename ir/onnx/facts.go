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
	Buffers    []string          `json:"buffers"`    // that change in training mode, of the modules that are not in it
	Cumulative map[string]int    `json:"cumulative"` // from a batch norm with no momentum to the batches that it has seen
	Float32    []string          `json:"float32"`    // modules whose own products stay float32 in mixed precision
	Sizes      map[string][2]int `json:"sizes"`      // the least and the most of a dimension that the model branches on

	EvaluationDraws []string `json:"evaluation_draws"` // the modules that draw in evaluation mode too; nil if that is not known
}

func parseFacts(text string) (f facts) {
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

// drawsInEvaluation reports whether the module of n is known to, and whether it is known not to.
func (f facts) drawsInEvaluation(n *node) (draws, rests bool) {
	draws = slices.Contains(f.EvaluationDraws, n.scope())
	return draws, !draws && f.EvaluationDraws != nil
}

// checkSizes refuses a size for which the model would have taken another branch than the one that was exported.
func (f facts) checkSizes(inputs []Input, types []ir.Type) {
	for i, in := range inputs {
		for axis, dim := range in.Dims {
			if span, ok := f.Sizes[dim.Name]; ok && (types[i].Shape[axis] < span[0] || types[i].Shape[axis] > span[1]) {
				ir.Fail("%q is %d, but the model branches on that size or limits it, and this export holds from %d to %d; export it with an example of the size that you need",
					dim.Name, types[i].Shape[axis], span[0], span[1])
			}
		}
	}
}

// ownOutputs lists the outputs of g, but for those that only keep the next value of a buffer in the file.
func (f facts) ownOutputs(g *graph) []*valueInfo {
	updates := slices.Collect(maps.Values(f.Updates))
	return slices.DeleteFunc(slices.Clone(g.outputs), func(v *valueInfo) bool { return slices.Contains(updates, v.name) })
}

// followFacts ties and freezes the parameters as they were in PyTorch, and keeps its buffers from being constants.
func (ws *weightSet) followFacts(f facts) {
	for _, names := range f.Tied {
		for _, name := range names {
			if w := ws.byName[name]; w != nil {
				w.aliases = slices.DeleteFunc(slices.Clone(names), func(other string) bool { return ws.byName[other] != nil })
			}
		}
	}
	for _, name := range f.Buffers {
		if w := ws.byName[name]; w != nil {
			w.buffer = true
		}
	}
	for _, name := range f.Frozen {
		if w := ws.byName[name]; w != nil {
			w.frozen = true
		}
	}
}
