// Package checkpoint is the stored form of training between two steps: a folder with a safetensors part
// from each rank, and a manifest that says where each tensor lies in them. It knows nothing of ranks
// or strategies; the engine's SaveCheckpoint and Resume drive it. docs/checkpoints.md gives the format.
package checkpoint

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"math"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
)

// Version is that of the checkpoints that this package writes. It reads every version up to it.
const Version = 1

// Revision counts the changes within a version, which older readers may ignore. Before revision 1, some buffers
// were taken for constants and not saved, and others were taken for parameters.
const Revision = 1

const (
	format       = "dscc checkpoint"
	manifestFile = "manifest.json"
)

// ErrDamaged means that a checkpoint is not as it was written.
var ErrDamaged = errors.New("damaged")

// Manifest is all of a checkpoint but its tensors' elements.
type Manifest struct {
	Revision int               `json:"revision,omitempty"`
	Progress Progress          `json:"progress"`
	Seed     uint64            `json:"seed,string"` // with the step, it decides every random number
	Data     *Position         `json:"data,omitempty"`
	Notes    map[string]string `json:"notes,omitempty"` // the caller's own
	Tensors  []Tensor          `json:"tensors"`
	Parts    []Part            `json:"parts"`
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

// Position is the place in the data of the next step.
type Position struct {
	Epoch   int  `json:"epoch"`   // those finished
	Sample  int  `json:"sample"`  // those taken in this epoch
	Samples int  `json:"samples"` // in the data
	Shuffle bool `json:"shuffle"`

	Digest string `json:"digest,omitempty"` // tells the data from other data of its size
}

// Tensor says where one lies. Its elements are cut into runs, of which the last may be short. Run r of
// copy c is in part First + c·Stride + r, flat, under the tensor's key.
type Tensor struct {
	Role ir.Role `json:"role"`
	Name string  `json:"name"`
	ir.Type
	Run    int `json:"run"`
	First  int `json:"first"`
	Copies int `json:"copies"` // more than 1 where ranks have values of their own
	Stride int `json:"stride"`

	Optional bool `json:"optional,omitempty"` // it belongs to a strategy, and a job under another does without it
}

// Key is the tensor's name in the parts.
func (t *Tensor) Key() string { return t.Role.String() + "/" + t.Name }

func (t *Tensor) runs() int { return (t.Size() + t.Run - 1) / t.Run }

// In returns the run of elements that a part holds, which may be none.
func (t *Tensor) In(part int) (first, count int) {
	if part < t.First || (part-t.First)/t.Stride >= t.Copies {
		return 0, 0
	}
	first = min((part-t.First)%t.Stride*t.Run, t.Size())
	return first, min(t.Run, t.Size()-first)
}

// Part describes the file that one rank wrote.
type Part struct {
	Bytes  int64  `json:"bytes"`
	SHA256 string `json:"sha256"`
}

func partFile(part int) string { return fmt.Sprintf("part-%05d.safetensors", part) }

// envelope is what no version may change.
type envelope struct {
	Format   string          `json:"format"`
	Version  int             `json:"version"`
	SHA256   string          `json:"sha256"` // of Contents, without white space
	Contents json.RawMessage `json:"contents"`
}

func checksum(content []byte) string { return fmt.Sprintf("%x", sha256.Sum256(content)) }

func (m *Manifest) encode() ([]byte, error) {
	contents, err := json.Marshal(m)
	if err != nil {
		return nil, err
	}
	text, err := json.MarshalIndent(envelope{format, Version, checksum(contents), contents}, "", " ")
	return append(text, '\n'), err
}

// decode reads the manifest of the checkpoint at path.
func decode(path string, text []byte) (*Manifest, error) {
	var e envelope
	var contents bytes.Buffer
	switch err := json.Unmarshal(text, &e); {
	case err != nil:
		return nil, damaged(path, "%s: %w", manifestFile, err)
	case e.Format != format || e.Version < 1:
		return nil, damaged(path, "%s is not that of a checkpoint", manifestFile)
	case e.Version > Version:
		return nil, badinput.Errorf("%s has format version %d, and this dscc reads up to %d; use a newer dscc", path, e.Version, Version)
	case json.Compact(&contents, e.Contents) != nil || checksum(contents.Bytes()) != e.SHA256:
		return nil, damaged(path, "%s does not match its checksum", manifestFile)
	}
	m := new(Manifest)
	err := json.Unmarshal(e.Contents, m)
	if err == nil {
		err = m.check()
	}
	if err != nil {
		return nil, damaged(path, "%s: %w", manifestFile, err)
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
		return fmt.Errorf("the place in the data is impossible: %+v", *d)
	}
	seen, parts := map[string]bool{}, len(m.Parts)
	for _, t := range m.Tensors {
		if err := t.Shape.Check(); err != nil {
			return fmt.Errorf("%q: %w", t.Key(), err)
		}
		if seen[t.Key()] || t.DType == ir.Void || min(t.Run, t.Copies, t.Stride) < 1 || t.First < 0 || t.Run > ir.MaxElements ||
			max(t.First, t.Copies, t.Stride) > parts || t.runs() > t.Stride || t.First+t.Copies*t.Stride > parts {
			return fmt.Errorf("%q has no place in the %d parts", t.Key(), parts)
		}
		seen[t.Key()] = true
	}
	return nil
}

func damaged(path, format string, args ...any) error {
	return badinput.Errorf("%s is %w: %w", path, ErrDamaged, fmt.Errorf(format, args...))
}
