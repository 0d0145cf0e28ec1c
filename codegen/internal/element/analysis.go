package element

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// Run is the length of the runs in a kernel's domain within which no view or broadcast jumps.
// A vector that stays inside one run reads neighbours, or one element, from most operands.
func Run(kernel *ir.Func) int {
	size := kernel.Domain.Size()
	run := size
	for _, v := range kernel.Values {
		jumps := v.Op == ir.OpIota || v.Op.Class() == ir.View && v.Op != ir.OpReshape && v.Args[0].Size() > 1 ||
			v.Op.Class() == ir.Reduction && v.RowLength() == 0 ||
			slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return arg.Size() != 1 && arg.Size() != v.Size() })
		for _, n := range slices.Backward(v.Shape) {
			if jumps && n > 1 && v.Size() == size {
				run = min(run, n)
				break
			}
		}
	}
	return run
}

// InStep finds the values of a kernel that are only ever needed at its own points, by results or by
// reductions along its rows.
func InStep(kernel *ir.Func) map[*ir.Value]bool {
	inStep, users := map[*ir.Value]bool{}, kernel.Users()
	strays := func(user *ir.Value) bool {
		if user.Op.Class() == ir.Reduction {
			return kernel.Nest != ir.NestRows || user.Size() != kernel.Domain[0] || user.RowLength() == 0
		}
		return !inStep[user] || user.Op != ir.OpReshape && user.Op.Class() != ir.Elementwise
	}
	for _, v := range slices.Backward(kernel.Values) {
		inStep[v] = v.Size() == kernel.Domain.Size() && !slices.ContainsFunc(users[v], strays)
	}
	return inStep
}

// IsLong reports whether op takes dozens of instructions.
func IsLong(op ir.Op) bool { return functions[op] != nil }

// Work estimates the arithmetic operations of a kernel.
func Work(kernel *ir.Func) int {
	work := kernel.Domain.Size()
	if kernel.Nest == ir.NestScatter {
		work = 0
	}
	for _, v := range kernel.Values {
		switch class := v.Op.Class(); {
		case v.Op == ir.OpMatMul:
			work += 2 * v.MultiplyAdds()
		case class == ir.Reduction || class == ir.Contraction:
			work += v.Args[len(v.Args)-1].Size()
		case class == ir.Elementwise:
			work += v.Size()
		}
	}
	return work
}
