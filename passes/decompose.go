package passes

import "github.com/dscc-dev/dscc/ir"

// decompose leaves only ops that kernels can hold. It expands each composite, whose parts fusion
// then gathers into one loop nest.
//
//	softmax(x)  →  e = exp(sub(x, reduce_max(x))); mul(e, div(1, reduce_sum(e)))
func decompose(c *compilation) {
	for _, f := range c.Funcs {
		f.Expand(c.Module, func(*ir.Value) bool { return true })
	}
}
