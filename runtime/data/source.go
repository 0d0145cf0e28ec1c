// Package data feeds a program from a safetensors file, or from text read as bytes.
//
// [Open] gives a [Source]. Binding it to a program's inputs checks every value once and gives a
// [Set], from which each rank takes a [Loader].
package data

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

// Source is an open data file.
type Source struct {
	path    string
	file    *mapfile.File
	tensors map[string]*ir.Tensor // nil for text
}

// Open maps a safetensors file, or any text file.
func Open(path string) (*Source, error) {
	file, err := mapfile.Open(path)
	if err != nil {
		return nil, err
	}
	s := &Source{path: path, file: file}
	if safetensors.Sniff(file.Bytes) || strings.EqualFold(filepath.Ext(path), ".safetensors") {
		s.tensors, err = safetensors.Parse(path, file.Bytes)
	} else if err = checkIsText(file.Bytes); err != nil {
		err = badinput.Errorf("%s: %w", path, err)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return s, nil
}

// Name is the path that s was opened with.
func (s *Source) Name() string { return s.path }

// Close releases the file. No [Set] or [Loader] made from s may be used after it.
func (s *Source) Close() error { return s.file.Close() }

// Shapes gives the shape of each tensor, whose first axis counts samples. It is empty for text.
func (s *Source) Shapes() map[string]ir.Shape {
	shapes := make(map[string]ir.Shape, len(s.tensors))
	for name, t := range s.tensors {
		shapes[name] = t.Shape
	}
	return shapes
}

// Bind finds the data for each input, and checks that all of it can be fed to that input.
func (s *Source) Bind(inputs []program.Tensor) (*Set, error) {
	if len(inputs) == 0 {
		return nil, badinput.Errorf("%s: the model has no input to feed; give it one", s.path)
	}
	for _, in := range inputs {
		if in.Rank() == 0 {
			return nil, badinput.Errorf("%s: the model's input %q is a scalar; give it a first axis that counts samples", s.path, in.Name)
		}
	}
	bind := s.bindTensors
	if s.tensors == nil {
		bind = s.bindText
	}
	set, err := bind(inputs)
	if err != nil {
		return nil, badinput.Errorf("%s: %w", s.path, err)
	}
	return set, nil
}

// BindWithoutLabels is [Source.Bind] for predicting. An input that only the loss reads gets zeros.
func (s *Source) BindWithoutLabels(inputs []program.Tensor) (*Set, error) {
	set, err := s.Bind(slices.DeleteFunc(slices.Clone(inputs), func(in program.Tensor) bool { return in.LossOnly }))
	for i, in := range inputs {
		if err == nil && in.LossOnly {
			set.columns = slices.Insert(set.columns, i, column{dtype: in.DType, width: in.Shape[1:].Size()})
		}
	}
	return set, err
}

// Set is samples that are known to fit a program's inputs. Ranks may share one.
type Set struct {
	path    string
	samples int
	columns []column
	unused  []string
}

// Name is that of the source.
func (s *Set) Name() string { return s.path }

// Len is the number of samples.
func (s *Set) Len() int { return s.samples }

// Unused names the tensors of the file that no input reads, which the user should hear of.
func (s *Set) Unused() []string { return s.unused }

// column is the data for one input.
type column struct {
	dtype ir.DType // the input's
	width int      // elements in a sample

	tensor *ir.Tensor
	text   []byte // if tensor is nil
}

// copySample converts one sample into a row of dst.
func (c *column) copySample(dst []byte, row, sample int) {
	rowBytes, first := c.width*c.dtype.Size(), sample*c.width
	out := ir.Tensor{Type: ir.Type{DType: c.dtype}, Data: dst[row*rowBytes:][:rowBytes]}
	switch {
	case c.tensor == nil && c.text == nil:
		clear(out.Data)
	case c.tensor == nil:
		for i, b := range c.text[first:][:c.width] {
			out.SetInt(i, int64(b))
		}
	case c.tensor.DType == c.dtype && c.dtype != ir.Bool: // kernels need a bool to be 0 or 1
		copy(out.Data, c.tensor.Data[sample*rowBytes:])
	case c.dtype.IsFloat():
		for i := range c.width {
			out.SetFloat(i, c.tensor.Float(first+i))
		}
	default:
		for i := range c.width {
			out.SetInt(i, c.tensor.Int(first+i))
		}
	}
}
