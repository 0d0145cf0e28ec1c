// Package checkpoint is the stored form of training between two steps: a folder with a safetensors part
// from each rank, and a manifest that says where each tensor lies in them. It knows nothing of
// strategies; the engine's SaveCheckpoint and Resume drive it. docs/checkpoints.md gives the format.
package checkpoint

import (
	"errors"
	"fmt"
	"iter"
	"math"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/store/manifest"
	"github.com/dscc-dev/dscc/internal/store/migrate"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// Version is that of the checkpoints that this package writes. It reads every version up to it.
const Version = 3

var format = manifest.Format{Name: "dscc checkpoint", Version: Version, Migrate: migrate.Checkpoint}

// ErrDamaged means that a checkpoint is not as it was written.
var ErrDamaged = errors.New("damaged")

// Manifest is all of a checkpoint but its tensors' elements.
type Manifest struct {
	Progress Progress            `json:"progress"`
	Seed     uint64              `json:"seed,string"` // with the step, it decides every random number
	Data     *Position           `json:"data,omitempty"`
	Notes    map[string]string   `json:"notes,omitempty"` // the caller's own
	Mesh     ir.Mesh             `json:"mesh,omitzero"`   // of the ranks that wrote the parts
	Tensors  []Tensor            `json:"tensors"`
	Frozen   []weights.Reference `json:"frozen,omitempty"` // the parameters that it names and does not hold
	Parts    []Part              `json:"parts"`

	// Early says that the first release wrote it; see [migrate.Early].
	Early bool `json:"early,omitempty"`
}

// Progress is the step counts, and the state of the schedule and the loss scale.
type Progress struct {
	Steps      int     `json:"steps"`
	Updates    int     `json:"updates"`
	Skips      int     `json:"skips"` // in a row
	LR         float64 `json:"lr"`    // of the next update
	FixedLR    bool    `json:"fixed_lr,omitempty"`
	LossScale  float64 `json:"loss_scale"`
	CleanSteps int     `json:"clean_steps"`
	Hysteresis int     `json:"hysteresis"` // what is left of it
}

// Position is the position in the data of the next step.
type Position struct {
	Epoch   int  `json:"epoch"`   // those finished
	Sample  int  `json:"sample"`  // those taken in this epoch
	Samples int  `json:"samples"` // in the data
	Shuffle bool `json:"shuffle"`

	Digest string `json:"digest,omitempty"` // tells the data from other data of its size
}

// Tensor says where one lies. Copy c is spread over the Stride parts from First + c·Stride on. Each of those has its
// slices of it end to end, under the tensor's key.
type Tensor struct {
	Role ir.Role `json:"role"`
	Name string  `json:"name"`
	Of   string  `json:"of,omitempty"` // the parameter that optimizer state belongs to
	// Layers, if not 0, stands for the layers whose matmuls a history was numbered among.
	Layers uint32 `json:"layers,omitempty"`
	ir.Type
	First  int `json:"first"`
	Copies int `json:"copies"` // more than 1 where ranks have values of their own
	Stride int `json:"stride"`

	// Each shard of a sharded tensor is in the part of the first rank that held it.
	Sharding ir.Sharding `json:"sharding,omitzero"`
	Shard    ir.Shape    `json:"shard,omitempty"`
	// Any other tensor is cut into runs of this many elements, one for each part, of which the last may be short.
	Run int `json:"run,omitempty"`

	Optional bool `json:"optional,omitempty"` // it belongs to a strategy, and a job under another does without it
}

// Key is the tensor's name in the parts.
func (t *Tensor) Key() string { return t.Role.String() + "/" + t.Name }

// shares yields each part that has some of one copy of a tensor, and which slices.
func (m *Manifest) shares(t *Tensor, whichCopy int) iter.Seq2[int, iter.Seq[ir.Slice]] {
	first := t.First + whichCopy*t.Stride
	runs := &ir.Mesh{Axes: []ir.MeshAxis{{Size: t.Stride}}}
	return weights.Distinct(first, first+t.Stride, func(part int) iter.Seq[ir.Slice] {
		if t.Sharding.Sharded() {
			return m.Mesh.Slices(t.Sharding, t.Shard, part)
		}
		return runs.Slices(ir.Sharding{Whole: t.Shape, Group: ir.World}, ir.Shape{t.Run}, part-first)
	})
}

// packed returns slices with Local counting their elements end to end, as a part stores them, and how many elements that is.
func packed(slices iter.Seq[ir.Slice]) (all []ir.Slice, count int) {
	for s := range slices {
		all, count = append(all, ir.Slice{Whole: s.Whole, Local: count, Len: s.Len}), count+s.Len
	}
	return all, count
}

// Part describes the file that one rank wrote.
type Part struct {
	Bytes  int64  `json:"bytes"`
	SHA256 string `json:"sha256"`
}

func partFile(part int) string { return fmt.Sprintf("part-%05d.safetensors", part) }

// decode reads the manifest of the checkpoint at path.
func decode(path string, text []byte) (*Manifest, error) {
	m := new(Manifest)
	err := format.Decode(text, m)
	switch _, newer := errors.AsType[manifest.NewerError](err); {
	case newer:
		return nil, badinput.Errorf("%s %w", path, err)
	case errors.Is(err, manifest.ErrForeign):
		return nil, damaged(path, "%s is not that of a checkpoint", manifest.File)
	case err != nil:
		return nil, damaged(path, "%w", err)
	}
	if err := m.check(); err != nil {
		return nil, damaged(path, "%s: %w", manifest.File, err)
	}
	return m, nil
}

// check refuses what no engine wrote, so that a reader can trust its arithmetic.
func (m *Manifest) check() error {
	const most = 1 << 52
	if p := m.Progress; min(p.Updates, p.Skips, p.CleanSteps, p.Hysteresis) < 0 || p.Steps < p.Updates || p.Steps > most ||
		p.LR < 0 || p.LR > math.MaxFloat32 || p.LossScale <= 0 {
		return fmt.Errorf("the progress is impossible: %+v", p)
	}
	if d := m.Data; d != nil && (min(d.Epoch, d.Sample) < 0 || d.Epoch > most || d.Sample > d.Samples) {
		return fmt.Errorf("the position in the data is impossible: %+v", *d)
	}
	if err := m.Mesh.Check(); err != nil {
		return err
	}
	seen := map[string]bool{}
	for i := range m.Tensors {
		t := &m.Tensors[i]
		if err := t.Shape.Check(); err != nil {
			return fmt.Errorf("%q: %w", t.Key(), err)
		}
		if seen[t.Key()] || t.DType == ir.Void || !m.covers(t) {
			return fmt.Errorf("%q has no place in the %d parts", t.Key(), len(m.Parts))
		}
		seen[t.Key()] = true
	}
	for _, f := range m.Frozen {
		key := (&Tensor{Role: ir.Param, Name: f.Name}).Key()
		if seen[key] || f.Shape.Check() != nil {
			return fmt.Errorf("frozen parameter %q is listed twice, or has an impossible shape", f.Name)
		}
		seen[key] = true
	}
	return nil
}

// covers reports whether the parts that a tensor names exist, and have every element of each of its copies.
func (m *Manifest) covers(t *Tensor) bool {
	parts := len(m.Parts)
	if min(t.Copies, t.Stride) < 1 || t.First < 0 || max(t.First, t.Copies, t.Stride) > parts || t.First+t.Copies*t.Stride > parts {
		return false
	} else if !t.Sharding.Sharded() {
		return 1 <= t.Run && t.Run <= ir.MaxElements && (t.Size()+t.Run-1)/t.Run <= t.Stride
	} else if m.Mesh.Ranks() != parts || !t.Sharding.Whole.Equal(t.Shape) || t.Shard.Check() != nil || m.Mesh.CheckSharding(t.Sharding, t.Shard) != nil {
		return false
	}
	for c := range t.Copies {
		missing := t.Size()
		for _, slices := range m.shares(t, c) {
			for s := range slices {
				missing -= s.Len
			}
		}
		if missing != 0 {
			return false
		}
	}
	return true
}

func damaged(path, format string, args ...any) error {
	return badinput.Errorf("%s is %w: %w", path, ErrDamaged, fmt.Errorf(format, args...))
}
