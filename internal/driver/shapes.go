package driver

import (
	"cmp"
	"maps"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
	"github.com/dscc-dev/dscc/runtime/data"
)

// nameShape gives the shape of data that has no name to the model's first input, whose extents are 0
// where they are symbolic. A stream of tokens is cut into samples of that input's length.
func (j *Job) nameShape(input string, extents ir.Shape) {
	shape, ok := j.InputShapes[data.Unnamed]
	if !ok {
		return
	}
	j.InputShapes = maps.Clone(j.InputShapes)
	delete(j.InputShapes, data.Unnamed)
	if len(shape) != 1 || len(extents) != 2 {
		j.InputShapes[input] = shape
	} else if length := extents[1]; length > 0 {
		j.InputShapes[input] = ir.Shape{shape[0] / length, length}
	}
}

func (j *Job) nameONNXShape(inputs []onnx.Input) {
	if len(inputs) > 0 {
		var extents ir.Shape
		for _, d := range inputs[0].Dims {
			extents = append(extents, cmp.Or(d.Size, j.Dims[d.Name]))
		}
		j.nameShape(inputs[0].Name, extents)
	}
}
