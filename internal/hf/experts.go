package hf

import "github.com/dscc-dev/dscc/ir"

// experts is a layer's mixture of experts.
func (g *graph) experts(*ir.Value) *ir.Value {
	ir.Fail("num_local_experts is not built; %s", exportIt)
	return nil
}
