package peft

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// Binding says which of a program's tensors are its adapter. A compiled folder stores it.
type Binding struct {
	Config   *Config            `json:"config"`
	Names    map[string]string  `json:"names"`    // PEFT's, for the program's
	Scales   map[string]float64 `json:"scales"`   // of each adapted module's update
	Supplied []string           `json:"supplied"` // the tensors whose first values are the adapter's, and not the model's

	Witness string  `json:"witness"`        // a weight of the model, by which to know it
	Base    *Sample `json:"base,omitempty"` // of the model that the adapter was trained on, if that is known
}

// Metadata describes the adapter in a file or a checkpoint, given the value of the model's witness.
func (b *Binding) Metadata(witness ir.Source) map[string]string {
	config, _ := json.Marshal(b.Config) // its numbers are finite
	metadata := map[string]string{configKey: string(config)}
	if sample, err := json.Marshal(Sample{b.Witness, firstValues(witness)}); err == nil {
		metadata[baseKey] = string(sample)
	}
	return metadata
}

// On is b for a model with another name.
func (b Binding) On(base string) *Binding {
	b.Config = new(*b.Config)
	b.Config.Base = &base
	return &b
}

// Resumed is b and its [Binding.Metadata] for a run that goes on from a checkpoint with some notes, which know best what lies beneath the adapter.
func (b *Binding) Resumed(metadata, notes map[string]string) (*Binding, map[string]string) {
	was, err := parseConfig([]byte(notes[configKey]))
	if err != nil || was.Base == nil || notes[baseKey] == metadata[baseKey] {
		return b, metadata
	}
	b, metadata = b.On(*was.Base), maps.Clone(metadata)
	maps.Copy(metadata, b.Metadata(nil))
	metadata[baseKey] = notes[baseKey]
	return b, metadata
}

// Summary gives the settings that a run cannot change once it has begun.
func (b *Binding) Summary() string {
	c := b.Config
	return fmt.Sprintf("r = %d, lora_alpha = %v, lora_dropout = %v and use_rslora = %v on %d layers", c.Rank, c.Alpha, c.Dropout, c.RSLoRA, len(b.Scales))
}

// Select narrows a load of weights to the tensors that the file is for, and gives those the program's names. A file may have
// the adapter alone, the model alone, or both, as a checkpoint does. It returns a test for the program's tensors that the file must have.
func (b *Binding) Select(file *weights.File) (expected func(name string) bool, err error) {
	renamed, hasFactors := map[string]ir.Source{}, false
	for stored, s := range file.Tensors {
		name := modelName(stored)
		renamed[name], hasFactors = s, hasFactors || b.Names[name] != "" && strings.Contains(name, ".lora_")
	}
	if !hasFactors && !Describes(file) {
		file.Tensors = maps.Clone(file.Tensors)
		maps.DeleteFunc(file.Tensors, func(name string, _ ir.Source) bool { return slices.Contains(b.Supplied, name) })
		return func(name string) bool { return !slices.Contains(b.Supplied, name) }, nil
	}
	if err := b.checkScales(file); err != nil {
		return nil, err
	}
	file.Tensors, b.Base = renamed, parseSample(file.Metadata[baseKey])
	return func(name string) bool { return b.Names[name] != "" || renamed[name] != nil || len(file.Frozen) > 0 }, nil
}

// checkScales refuses factors that were trained under another scale than the program applies.
func (b *Binding) checkScales(file *weights.File) error {
	if !Describes(file) {
		return nil
	}
	c, err := configFor(file)
	if err != nil {
		return err
	}
	match := newMatcher(c)
	for _, module := range slices.Sorted(maps.Keys(b.Scales)) {
		if _, scale := match.rankAndScale(module); scale != b.Scales[module] {
			return badinput.Errorf("%s scales its update of %q by %.4g, and this job by %.4g; compile the model with it as %v",
				file.Path, module, scale, b.Scales[module], option.Adapter)
		}
	}
	return nil
}

// File is a as weights for a program that has an adapter of the same form.
func (a *Adapter) File() *weights.File {
	metadata := map[string]string{}
	maps.Copy(metadata, a.Metadata)
	metadata[configKey] = string(a.Config.Text())
	return &weights.File{Path: a.Path, Tensors: a.Tensors, Metadata: metadata}
}

// baseKey is the entry of an adapter's metadata that holds a [Sample], as JSON.
const baseKey = "dscc.base"

// Sample is the first elements of one weight. It tells a model from another with the same shapes, such as a fine-tuned
// one, but unlike a hash not from a copy in 16 bits.
type Sample struct {
	Name   string    `json:"name"`
	Values []float32 `json:"values"`
}

func parseSample(text string) (s *Sample) {
	if json.Unmarshal([]byte(text), &s) != nil {
		return nil
	}
	return s
}

// firstValues is nil for a source that is nil or cannot be read.
func firstValues(s ir.Source) (values []float32) {
	if s == nil {
		return nil
	}
	const count = 64
	t := ir.NewTensor(ir.TypeOf(ir.F32, min(count, s.Stored().Size())))
	if weights.As(s, ir.F32).ReadAt(t.Data, 0) != nil {
		return nil
	}
	for i := range t.Size() {
		values = append(values, float32(t.Float(i)))
	}
	return values
}

// Check refuses a weight that differs from the sample by more than rounding to 16 bits.
func (s *Sample) Check(weight ir.Source, base *string) error {
	values := firstValues(weight)
	for i := range min(len(values), len(s.Values)) {
		if was := float64(s.Values[i]); math.Abs(float64(values[i])-was) > 0x1p-7*math.Abs(was)+0x1p-24 {
			return badinput.Errorf("the adapter was trained on other weights: %q is not as it was in %.200s; use that model, or go on with %v",
				s.Name, *cmp.Or(base, new("its model")), option.AllowMismatch.Taking("'*'"))
		}
	}
	return nil
}
