package data

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

func (s *Source) bindTensors(inputs []program.Tensor) (*Set, error) {
	feeds, err := s.match(inputs)
	if err != nil {
		return nil, err
	}
	// Values are read only once every shape and type is known to be right.
	for _, f := range feeds {
		if err := f.checkType(); err != nil {
			return nil, err
		}
		if first := feeds[0]; f.data.Shape[0] != first.data.Shape[0] {
			return nil, fmt.Errorf("tensor %q has %d samples, but %q has %d; every tensor needs one row for each sample",
				f.name, f.data.Shape[0], first.name, first.data.Shape[0])
		}
	}
	set := &Set{path: s.path, samples: feeds[0].data.Shape[0], unused: slices.Sorted(maps.Keys(s.tensors))}
	for _, f := range feeds {
		if err := f.checkValues(); err != nil {
			return nil, err
		}
		set.columns = append(set.columns, column{dtype: f.in.DType, width: f.in.Shape[1:].Size(), tensor: f.data})
		set.unused = slices.DeleteFunc(set.unused, func(name string) bool { return name == f.name })
	}
	return set, nil
}

// feed pairs an input with the tensor that is to fill it.
type feed struct {
	in   program.Tensor
	name string
	data *ir.Tensor
}

func (s *Source) match(inputs []program.Tensor) ([]feed, error) {
	var feeds []feed
	var missing []string
	for _, in := range inputs {
		name := in.Name
		if s.tensors[name] == nil && in.Default != "" {
			name = in.Default
		}
		feeds = append(feeds, feed{in, name, s.tensors[name]})
		first := slices.IndexFunc(feeds, func(f feed) bool { return f.name == name }) == len(feeds)-1
		if s.tensors[name] == nil && first {
			missing = append(missing, fmt.Sprintf("%q, %s", name, wanted(in)))
		}
	}
	if len(missing) > 0 {
		return nil, fmt.Errorf("there is no tensor %s; the file has %s; save one tensor for each input, under the input's name",
			strings.Join(missing, ", and no "), someNames(s.tensors))
	}
	return feeds, nil
}

func someNames(tensors map[string]*ir.Tensor) string {
	const limit = 10
	names := slices.Sorted(maps.Keys(tensors))
	if len(names) > limit {
		return fmt.Sprintf("%q and %d more", names[:limit], len(names)-limit)
	}
	return fmt.Sprintf("%q", names)
}

// wanted gives the type that an input's data must have, as in f32[samples,8,8].
func wanted(in program.Tensor) string {
	var extents strings.Builder
	for _, n := range in.Shape[1:] {
		fmt.Fprint(&extents, ",", n)
	}
	return fmt.Sprintf("%v[samples%s]", in.DType, &extents)
}

func (f feed) checkType() error {
	from, to := f.data.DType, f.in.DType
	mismatch := fmt.Sprintf("tensor %q is %v, but input %q needs %s", f.name, f.data.Type, f.in.Name, wanted(f.in))
	switch {
	case f.data.Rank() == 0 || !f.sampleShape(f.data.Shape).Equal(f.sampleShape(f.in.Shape)):
		return fmt.Errorf("%s; save it in that shape, or use a model that takes this one", mismatch)
	case from.IsFloat() != to.IsFloat() && from != ir.Bool:
		return fmt.Errorf("%s; integers and floats are not converted to each other, so save it as %v", mismatch, to)
	case f.data.Shape[0] == 0:
		return fmt.Errorf("tensor %q has no samples; save at least one", f.name)
	}
	return nil
}

// sampleShape drops the first axis, and the last axis of 1 that labels may or may not have.
func (f feed) sampleShape(shape ir.Shape) ir.Shape {
	shape = shape[1:]
	for (f.in.Labels || f.in.Name == "labels") && len(shape) > 0 && shape[len(shape)-1] == 1 {
		shape = shape[:len(shape)-1]
	}
	return shape
}

func (f feed) checkValues() error {
	if f.in.DType.IsFloat() {
		return f.checkFloats()
	}
	legal := rangeOf(f.in)
	for i := range f.data.Size() {
		if x := f.data.Int(i); !legal.has(x) {
			return fmt.Errorf("%s is %d, but %v", f.place(i), x, legal)
		}
	}
	return nil
}

// checkFloats lets -inf through, since additive masks hold it.
func (f feed) checkFloats() error {
	largest := math.MaxFloat32
	if f.in.DType == ir.F16 {
		largest = 65504
	}
	for i := range f.data.Size() {
		if x := f.data.Float(i); math.IsNaN(x) || math.Abs(x) > largest && !math.IsInf(x, -1) {
			return fmt.Errorf("%s is %g, but input %q needs a finite %v; replace the value, or drop the sample", f.place(i), x, f.in.Name, f.in.DType)
		}
	}
	return nil
}

// place names element i.
func (f feed) place(i int) string {
	at := make(ir.Shape, f.data.Rank())
	for axis, stride := range f.data.Shape.Strides() {
		at[axis], i = i/stride, i%stride
	}
	place := fmt.Sprintf("tensor %q, sample %d", f.name, at[0])
	switch len(at) {
	case 1:
		return place
	case 2:
		return fmt.Sprint(place, ", position ", at[1])
	}
	return fmt.Sprint(place, ", position ", at[1:])
}

// intRange is the values that an input of integers or booleans may take.
type intRange struct {
	in     program.Tensor
	lo, hi int64
}

func rangeOf(in program.Tensor) *intRange {
	r := &intRange{in, math.MinInt64, math.MaxInt64}
	switch in.DType {
	case ir.Bool:
		r.lo, r.hi = 0, 1
	case ir.I32:
		r.lo, r.hi = math.MinInt32, math.MaxInt32
	}
	if in.Limit > 0 {
		r.lo, r.hi = 0, min(r.hi, int64(in.Limit)-1)
	}
	return r
}

func (r *intRange) has(x int64) bool {
	return r.lo <= x && x <= r.hi || r.in.Labels && x == ir.IgnoreLabel
}

// String states the range and the fix.
func (r *intRange) String() string {
	rule := fmt.Sprintf("input %q takes %d to %d", r.in.Name, r.lo, r.hi)
	switch {
	case r.in.Labels:
		return fmt.Sprintf("%s, or %d for a label to ignore; correct it, or use a model with more classes", rule, ir.IgnoreLabel)
	case r.in.Limit > 0:
		return rule + "; correct it, or use a model with a larger vocabulary"
	}
	return fmt.Sprintf("%s, being %v; correct it", rule, r.in.DType)
}
