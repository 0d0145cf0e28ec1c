package onnx

import (
	"fmt"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// declaredInputs lists the inputs of g that are not initializers. A symbolic dimension that has no
// name is given one, such as x.1 for axis 1 of x.
func declaredInputs(g *graph) []Input {
	initialized := map[string]bool{}
	for _, t := range g.initializers {
		initialized[t.name] = true
	}
	var inputs []Input
	for _, v := range g.inputs {
		if initialized[v.name] {
			continue
		}
		switch {
		case v.element == 0 || !v.ranked:
			ir.Fail("input %q is not a tensor with a known number of axes; export the model with tensors as its example inputs", v.name)
		case elementTypes[v.element].dtype == ir.Void:
			ir.Fail("input %q has element type %v; export the model with inputs of floats, integers or booleans", v.name, v.element)
		case len(v.dims) == 0:
			ir.Fail("input %q is a scalar, but every input's first axis counts samples; give it that axis, or make it a constant of the model", v.name)
		}
		dims := slices.Clone(v.dims)
		for axis, dim := range dims {
			if dim == (Dim{}) {
				dims[axis].Name = fmt.Sprintf("%s.%d", v.name, axis)
			}
		}
		inputs = append(inputs, Input{v.name, v.element.dtype(), dims})
	}
	return inputs
}

// inputTypes gives every axis of the inputs an extent.
func inputTypes(inputs []Input, o Options) []ir.Type {
	sizes := givenDims(inputs, o)
	addMicroBatch(sizes, inputs, o.MicroBatch)
	addDataDims(sizes, inputs, o.InputShapes)
	types := make([]ir.Type, len(inputs))
	for i, in := range inputs {
		types[i].DType = in.DType
		for axis, dim := range in.Dims {
			if dim.Size == 0 {
				if dim.Size = sizes[dim.Name]; dim.Size == 0 {
					ir.Fail("axis %d of input %q has the symbolic size %q; fix it with %v %q", axis, in.Name, dim.Name, option.Dims, dim.Name+"=N")
				}
			}
			types[i].Shape = append(types[i].Shape, dim.Size)
		}
	}
	return types
}

func givenDims(inputs []Input, o Options) map[string]int {
	symbolic := map[string]bool{}
	for _, in := range inputs {
		for _, dim := range in.Dims {
			if dim.Size == 0 {
				symbolic[dim.Name] = true
			}
		}
	}
	sizes := map[string]int{}
	for _, name := range slices.Sorted(maps.Keys(o.Dims)) {
		switch sizes[name] = o.Dims[name]; {
		case len(symbolic) == 0:
			ir.Fail("%v %q names no dimension: the model's inputs have fixed shapes; leave it out, or export with dynamic_shapes", option.Dims, name)
		case !symbolic[name]:
			ir.Fail("%v %q names no dimension of the model's inputs, which have %s", option.Dims, name, show.Names(slices.Sorted(maps.Keys(symbolic))))
		case sizes[name] < 1:
			ir.Fail("%v %q is %d; it must be at least 1", option.Dims, name, sizes[name])
		}
	}
	return sizes
}

func addMicroBatch(sizes map[string]int, inputs []Input, microBatch int) {
	if microBatch < 1 {
		ir.Fail("the micro-batch is %d; it must be at least 1", microBatch)
	}
	for _, in := range inputs {
		switch batch := in.Dims[0]; {
		case batch.Size == microBatch:
		case batch.Size != 0:
			ir.Fail("input %q was exported with a fixed batch of %d, but the micro-batch is %d; set train_micro_batch_size_per_gpu to %[2]d, "+
				"or export again with a dynamic first axis (dynamic_shapes, or dynamic_axes with dynamo=False)", in.Name, batch.Size, microBatch)
		case sizes[batch.Name] != 0 && sizes[batch.Name] != microBatch:
			ir.Fail("%v %q is %d, but that axis is the micro-batch, which is %d; leave it out and set train_micro_batch_size_per_gpu",
				option.Dims, batch.Name, sizes[batch.Name], microBatch)
		default:
			sizes[batch.Name] = microBatch
		}
	}
}

// addDataDims takes the sizes still unknown from the first input whose data has them. Whether all
// the data then fits is for the data loader to say.
func addDataDims(sizes map[string]int, inputs []Input, shapes map[string]ir.Shape) {
	for _, in := range inputs {
		shape, ok := shapes[in.Name]
		for axis, dim := range in.Dims {
			if !ok || dim.Size != 0 || sizes[dim.Name] != 0 {
				continue
			}
			if len(shape) != len(in.Dims) || shape[axis] < 1 {
				ir.Fail("input %q needs data with %d axes, none of them empty, but the data's shape is %v", in.Name, len(in.Dims), shape)
			}
			sizes[dim.Name] = shape[axis]
		}
	}
}
