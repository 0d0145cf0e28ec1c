package interp

import "github.com/dscc-dev/dscc/ir"

// elementwise broadcasts the operands. The op's entry in package ir defines the rest.
func elementwise(v *ir.Value, args []*ir.Tensor) *ir.Tensor {
	operands := make([]*ir.Tensor, len(args))
	for i, arg := range args {
		operands[i] = stretch(arg, v.Shape)
	}
	return v.Op.Evaluate(v.Type, operands...)
}
