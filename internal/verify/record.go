// Package verify compares one step of a model with the record that python/dscc_export.py made of it in PyTorch.
// docs/export.md gives the record's format and the tolerances.
package verify

import (
	"encoding/json"
	"errors"
	"math"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/ir"
)

const (
	metadataKey = "dscc.record"
	version     = 1
)

// The kinds of entry.
const (
	kindState    = "state"    // a parameter or a buffer, before the step
	kindOutput   = "output"   // a tensor that a module returned
	kindLoss     = "loss"     // of the batch
	kindUpdate   = "update"   // what the forward pass added to a buffer
	kindGradient = "gradient" // of a parameter that has one

	kindEvaluation = "evaluation" // the loss in evaluation mode, if the mode matters
)

// Record is a batch, and sketches of what PyTorch computed from it.
type Record struct {
	Batch   map[string]*ir.Tensor
	Samples int
	Loss    string // that was attached, if any

	entries []entry    // in the order that PyTorch computed them
	tied    [][]string // the names of each parameter that has several
}

type entry struct {
	Kind  string   `json:"kind"`
	Name  string   `json:"name"`
	Shape ir.Shape `json:"shape"`
	Noise float64  `json:"noise"` // how far the sketch moves when the parameters are nudged

	sketch sketch
}

// Read reads a record's file.
func Read(path string) (r *Record, err error) {
	file, err := mapfile.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	return parse(path, slices.Clone(file.Bytes))
}

func parse(path string, content []byte) (*Record, error) {
	const fix = "give the .record file that python/dscc_export.py wrote beside the model"
	var header struct {
		Version int        `json:"version"`
		Loss    string     `json:"loss"`
		Tied    [][]string `json:"tied"`
		Entries []entry    `json:"entries"`
	}
	err := json.Unmarshal([]byte(safetensors.Metadata(content)[metadataKey]), &header)
	if header.Version > version {
		return nil, badinput.Errorf("%s was recorded for a newer dscc; upgrade this one, or export with its own python/dscc_export.py", path)
	} else if err != nil || header.Version < 1 {
		return nil, badinput.Errorf("%s is no record, or is damaged; %s", path, fix)
	}
	tensors, err := safetensors.Parse(path, content)
	if err != nil {
		return nil, err
	}
	r, sketches := &Record{Batch: map[string]*ir.Tensor{}, Loss: header.Loss, entries: header.Entries, tied: header.Tied}, tensors["sketches"]
	sound := sketches != nil && sketches.Type.Equal(ir.TypeOf(ir.F64, len(r.entries), buckets)) && len(r.ofKind(kindLoss)) == 1
	for i := 0; sound && i < len(r.entries); i++ {
		e := &r.entries[i]
		for j := range e.sketch {
			e.sketch[j] = sketches.Float(i*buckets + j)
		}
		sound = e.Noise >= 0 && e.sketch.norm() < math.Inf(1)
	}
	for name, t := range tensors {
		if input, ok := strings.CutPrefix(name, "batch/"); ok && t.Rank() > 0 {
			sound = sound && (r.Samples == 0 || r.Samples == t.Shape[0])
			r.Batch[input], r.Samples = t, t.Shape[0]
		}
	}
	if !sound || r.Samples == 0 {
		return nil, badinput.Errorf("%s is damaged; %s", path, fix)
	}
	return r, nil
}

// HasEvaluation reports whether there is a loss in evaluation mode to compare.
func (r *Record) HasEvaluation() bool { return len(r.ofKind(kindEvaluation)) > 0 }

func (r *Record) ofKind(kind string) []entry {
	return slices.DeleteFunc(slices.Clone(r.entries), func(e entry) bool { return e.Kind != kind })
}
