package data

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// feed pairs an input with the data that is to fill it.
type feed struct {
	in       program.Tensor
	name     string // of the data, for messages
	data     *array
	constant bool   // the data has one row, which every sample gets
	mask     *array // of labels: where it is 0 the input gets ir.IgnoreLabel, whatever the data has

	write func(out ir.Tensor, sample int) // takes the place of all those, for tokenized text

	locate func(i int) string // says where element i is in the file, if not by its sample and position
	advice string             // for a value out of range, if there is any beside the usual
}

func constantFeed(in program.Tensor, value func(position int) int) feed {
	row := ir.NewTensor(ir.Type{DType: ir.I64, Shape: in.Shape.With(0, 1)})
	for i := range row.Size() {
		row.SetInt(i, int64(value(i)))
	}
	return feed{in: in, data: newArray(element{kind: signed, size: 8}, row.Shape, row.Data), constant: true}
}

// fills reports whether in is the input that f was bound to, at its full length or a shorter one.
func (f feed) fills(in program.Tensor) bool {
	return in.Name == f.in.Name && in.DType == f.in.DType && in.Rank() == f.in.Rank() &&
		in.Shape[0] == f.in.Shape[0] && in.Size() <= f.in.Size()
}

// first is the index of a sample's first element.
func (f *feed) first(sample int) int {
	if f.constant {
		return 0
	}
	return sample * f.in.Shape[1:].Size()
}

// whole returns what the input gets for element i, and whether an int64 holds that exactly.
func (f *feed) whole(i int) (int64, bool) {
	if f.mask != nil && f.mask.float(i) == 0 {
		return ir.IgnoreLabel, true
	}
	return f.data.whole(i)
}

// copySample converts as much of a sample as fills row.
func (f *feed) copySample(row []byte, sample int) {
	out := ir.Tensor{Type: ir.Type{DType: f.in.DType}, Data: row}
	if f.write != nil {
		f.write(out, sample)
		return
	}
	a, first := f.data, f.first(sample)
	if len(row) == 0 || verbatim[a.element] == f.in.DType && !a.columnMajor && f.mask == nil && copy(row, a.from(first)) == len(row) {
		return
	}
	for i := range len(row) / out.DType.Size() {
		if out.DType.IsFloat() {
			out.SetFloat(i, a.float(first+i))
		} else {
			n, _ := f.whole(first + i)
			out.SetInt(i, n)
		}
	}
}

// wanted gives the type that an input's data must have, as in f32[samples,8,8].
func wanted(in program.Tensor) string {
	var extents strings.Builder
	for _, n := range in.Shape[1:] {
		fmt.Fprint(&extents, ",", n)
	}
	return fmt.Sprintf("%v[samples%s]", in.DType, &extents)
}

// needs lists what some inputs must be given.
func needs(inputs []program.Tensor) string {
	var each []string
	for _, in := range inputs {
		each = append(each, fmt.Sprintf("%q as %s", in.Name, wanted(in)))
	}
	return strings.Join(each, " and ")
}

const labelsInput = "labels"

func isLabels(in program.Tensor) bool { return in.Labels || in.Name == labelsInput }

func (f *feed) checkShape() error {
	switch shape := f.data.shape; {
	case len(shape) == 0 || !f.sampleShape(shape).Equal(f.sampleShape(f.in.Shape)):
		return fmt.Errorf("%s is %v, but input %q needs %s; save it in that shape, or use a model that takes this one", f.name, f.data, f.in.Name, wanted(f.in))
	case shape[0] == 0:
		return fmt.Errorf("%s has no samples; save at least one", f.name)
	}
	return nil
}

// sampleShape drops the first axis, and the last axis of 1 that labels may or may not have.
func (f *feed) sampleShape(shape ir.Shape) ir.Shape {
	shape = shape[1:]
	for isLabels(f.in) && len(shape) > 0 && shape[len(shape)-1] == 1 {
		shape = shape[:len(shape)-1]
	}
	return shape
}

func (f *feed) checkValues() error {
	switch a := f.data; {
	case !f.in.DType.IsFloat():
		return f.checkIntegers()
	case f.in.Limit > 0:
		return f.checkProbabilities()
	case a.isFloat():
		return f.checkFloats()
	case a.size == 1:
		return nil
	}
	held := ir.NewTensor(ir.TypeOf(f.in.DType))
	for i := range f.data.shape.Size() {
		n, whole := f.data.whole(i)
		if held.SetInt(0, n); !whole || held.Int(0) != n {
			return fmt.Errorf("%s is %s, which input %q, being %v, cannot hold exactly; scale the values, and save them as floats", f.where(i), f.show(i), f.in.Name, f.in.DType)
		}
	}
	return nil
}

func (f *feed) checkIntegers() error {
	legal := rangeOf(f.in)
	if f.data.allBelow(uint64(legal.hi) + 1) {
		return nil
	}
	for i := range f.data.shape.Size() {
		if n, whole := f.whole(i); !whole && f.data.isFloat() {
			return fmt.Errorf("%s is %s, but input %q takes whole numbers; correct it, or if it is a quantity to predict, use %v mse",
				f.where(i), f.show(i), f.in.Name, option.Loss)
		} else if !whole || !legal.has(n) {
			return fmt.Errorf("%s is %s, but %v%s", f.where(i), f.show(i), legal, f.advice)
		}
	}
	return nil
}

// checkProbabilities is for the labels of bce, which are the only floats with a limit.
func (f *feed) checkProbabilities() error {
	for i := range f.data.shape.Size() {
		if x := f.data.float(i); !(0 <= x && x <= float64(f.in.Limit-1)) {
			return fmt.Errorf("%s is %s, but input %q takes 0 to %d; correct it%s", f.where(i), f.show(i), f.in.Name, f.in.Limit-1, f.advice)
		}
	}
	return nil
}

// checkFloats lets -inf through to the model, since additive masks hold it, but not to a loss.
func (f *feed) checkFloats() error {
	largest := min(f.in.DType.Max(), math.MaxFloat32)
	for i := range f.data.shape.Size() {
		if x := f.data.float(i); math.IsNaN(x) || math.Abs(x) > largest && (f.in.LossOnly || !math.IsInf(x, -1)) {
			return fmt.Errorf("%s is %g, but input %q needs a finite %v; replace the value, or drop the sample", f.where(i), x, f.in.Name, f.in.DType)
		}
	}
	return nil
}

func (f *feed) show(i int) string {
	if n, whole := f.data.whole(i); whole {
		return strconv.FormatInt(n, 10)
	}
	return fmt.Sprint(f.data.float(i))
}

// where says where element i is in the file.
func (f *feed) where(i int) string {
	if f.locate != nil {
		return f.locate(i)
	}
	at := make(ir.Shape, len(f.data.shape))
	for axis, stride := range f.data.shape.Strides() {
		at[axis], i = i/stride, i%stride
	}
	sample := fmt.Sprintf("%s, sample %d", f.name, at[0])
	switch len(at) {
	case 1:
		return sample
	case 2:
		return fmt.Sprint(sample, ", position ", at[1])
	}
	return fmt.Sprint(sample, ", position ", at[1:])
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
