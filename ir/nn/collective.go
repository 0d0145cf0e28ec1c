package nn

import "github.com/dscc-dev/dscc/ir"

// Sum is a sum over the ranks that has been started.
type Sum struct {
	b     *Builder
	start *ir.Value
	value *ir.Value
}

// StartAllReduce starts summing x over all ranks. The layers that do not need the sum run meanwhile.
// Its gradient is the sum, over the ranks, of the gradients of the result.
func (b *Builder) StartAllReduce(x *ir.Value) *Sum {
	return &Sum{b: b, start: b.Start(ir.OpAllReduce, ir.World, x)}
}

// Untracked hides the sum from the backward pass, as torch.distributed.all_reduce does: x gets
// the result's gradient unchanged.
func (s *Sum) Untracked() *Sum {
	s.start.Untracked = true
	return s
}

// Wait returns the sum.
func (s *Sum) Wait() *ir.Value {
	if s.value == nil {
		s.value = s.b.Await(s.start)[0]
	}
	return s.value
}

// Unshard starts gathering the weights of a submodule here, if they are sharded, and does not wait
// for them. Without it, each gather starts when the one before it has arrived.
func (b *Builder) Unshard(name string) { b.Emit(ir.Value{Op: ir.OpUnshard, Scope: b.path(name)}) }
