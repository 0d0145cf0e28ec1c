package frontend

import (
	"cmp"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/ir"
)

// Shape is in's shape under some dimensions. An extent that is still symbolic is 0.
func (in Input) Shape(dims map[string]int) (shape ir.Shape) {
	for _, d := range in.Dims {
		shape = append(shape, cmp.Or(d.Size, dims[d.Name]))
	}
	return shape
}

// FixedBatch is the first dimension of the inputs, if the model or dims fixes it, and otherwise 0.
func FixedBatch(model Model, dims map[string]int) int {
	for _, in := range model.Inputs() {
		if shape := in.Shape(dims); len(shape) > 0 && shape[0] > 0 {
			return shape[0]
		}
	}
	return 0
}

// ResolvedDims returns dims, and the symbolic dimensions that the config or the data fixed when m was built.
func ResolvedDims(model Model, m *ir.Module, dims map[string]int) map[string]int {
	resolved := map[string]int{}
	maps.Copy(resolved, dims)
	for _, in := range model.Inputs() {
		g := m.Global(ir.Input, in.Name)
		for axis, d := range in.Dims {
			if g != nil && axis < g.Rank() && d.Size == 0 && d.Name != "" {
				resolved[d.Name] = g.Shape[axis]
			}
		}
	}
	return resolved
}

// AtLengths specializes a model to each of some sequence lengths, from the shortest. The sequence length is the
// first symbolic second axis of an input, and dims has its full value, which is left out.
func AtLengths(model Model, dims map[string]int, lengths []int) (shorter []Model, err error) {
	if len(lengths) == 0 {
		return nil, nil
	}
	inputs := model.Inputs()
	i := slices.IndexFunc(inputs, func(in Input) bool { return len(in.Dims) > 1 && in.Dims[1].Size == 0 })
	if i < 0 {
		return nil, badinput.Errorf("%s has a fixed sequence length; export it with a dynamic second axis, or leave out %v", model.Name(), option.Lengths)
	}
	sequence := inputs[i].Dims[1].Name
	for _, length := range slices.Compact(slices.Sorted(slices.Values(lengths))) {
		if full := dims[sequence]; length > full {
			return nil, badinput.Errorf("%v has %d, and the full length is %d; give only shorter ones", option.Lengths, length, full)
		} else if length < full {
			s := specialized{model, maps.Clone(dims)}
			s.dims[sequence] = length
			shorter = append(shorter, s)
		}
	}
	return shorter, nil
}

// specialized is a model with all its dimensions chosen.
type specialized struct {
	Model
	dims map[string]int
}

func (s specialized) Build(o Options) (*ir.Module, error) {
	o.Dims, o.InputShapes, o.Warn = s.dims, nil, nil // the full model has given the warnings
	return s.Model.Build(o)
}

// BuildAnyShape builds a model for the sake of its weights, whose shapes no input decides. Symbolic dimensions
// get a length that suits a short sequence, or else an image.
func BuildAnyShape(model Model) (m *ir.Module, err error) {
	for _, extent := range []int{8, 224, 256} {
		o := Options{MicroBatch: cmp.Or(FixedBatch(model, nil), 2), InputShapes: map[string]ir.Shape{}, Inference: true}
		for _, in := range model.Inputs() {
			for _, d := range in.Dims {
				o.InputShapes[in.Name] = append(o.InputShapes[in.Name], cmp.Or(d.Size, extent))
			}
		}
		if m, err = model.Build(o); err == nil {
			break
		}
	}
	return m, err
}
