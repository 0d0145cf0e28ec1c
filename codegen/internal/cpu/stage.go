package cpu

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A function such as tanh is a long chain of dependent steps. With more before and after it in the
// same loop, the processor cannot see far enough ahead to overlap iterations, and idles. So such a
// function, and its operand, each get a short loop of their own, which passes a run of elements on
// through the first-level cache. A softmax then also computes its exponentials once and not twice.
const maxStagedRun = 2048

type stage struct {
	value  *ir.Value
	buffer *loop.Buffer
}

// planStages chooses the values to stage, for runs of up to n elements.
func (k *kernel) planStages(n int) {
	if n > maxStagedRun || n < 2*k.width {
		return
	}
	inStep := element.InStep(k.Func)
	add := func(v *ir.Value) {
		if inStep[v] && v.Op.Class() == ir.Elementwise && !slices.ContainsFunc(k.stages, func(s stage) bool { return s.value == v }) {
			k.stages = append(k.stages, stage{v, k.Buffer(loop.Local, loop.F32, n)})
		}
	}
	for _, v := range k.Func.Values {
		if element.IsLong(v.Op) && inStep[v] {
			add(v.Args[0])
			add(v)
		}
	}
}

// stage computes the staged values for a run, and makes later code for that run load them.
func (k *kernel) stage(start index.Index, n int) {
	for _, s := range k.stages {
		k.Provide(s.value, nil)
	}
	for _, s := range k.stages {
		address := func(at index.Index) loop.Address { return at.Add(start.Times(-1)).In(k.Builder, s.buffer) }
		k.eachVector(start, n, false, func(at index.Index) { k.Store(address(at), k.Splat(k.At(s.value, at), at.Lanes())) })
		k.Provide(s.value, func(at index.Index) *loop.Value { return k.Load(address(at), at.Lanes()) })
	}
}
