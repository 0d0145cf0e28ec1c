package roofline

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// Arithmetic counts the operations of a kernel's matmuls, less the half that a triangle spares.
func Arithmetic(kernel *ir.Func) (operations float64) {
	causal := slices.ContainsFunc(kernel.Values, func(v *ir.Value) bool {
		return (v.Op == ir.OpMatMul || v.Op.Class() == ir.Reduction) && v.Ignores() != ir.Whole
	})
	for _, v := range kernel.Values {
		if v.Op != ir.OpMatMul {
			continue
		}
		own := float64(2 * v.MultiplyAdds())
		if v.Triangle != ir.Whole || v.Transient && causal {
			own /= 2
		}
		operations += own
	}
	return operations
}

// Traffic counts the bytes that a kernel must read and write, each once. Of an argument that it only slices, or
// looks up in, it counts that part, and of a scatter's table the rows that are updated.
func Traffic(kernel *ir.Func) (bytes float64) {
	touched := map[*ir.Value]int{} // elements
	for _, v := range kernel.Results {
		touched[v] = v.Size()
		if v.Op == ir.OpScatterAdd {
			touched[v] = min(v.Size(), v.Args[2].Size())
		}
		bytes += bytesOf(v.DType, touched[v])
	}
	for _, v := range slices.Backward(kernel.Values) {
		if v.Op == ir.OpArg {
			bytes += bytesOf(v.DType, touched[v])
		}
		for i, arg := range v.Args {
			needed := arg.Size()
			if class := v.Op.Class(); class == ir.View || class == ir.Elementwise || v.Op == ir.OpScatterAdd && i == 0 {
				needed = touched[v]
			}
			touched[arg] = min(touched[arg]+needed, arg.Size())
		}
	}
	return bytes
}

func bytesOf(dtype ir.DType, elements int) float64 {
	return float64(elements) * float64(dtype.Bits()) / 8
}
