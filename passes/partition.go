package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/internal/spmd"
)

// partitionModel turns the model into one rank's part of it, along the tensor axis and then along the sequence axis. The second sees
// the first's collectives as ordinary ops. Afterwards the objective is the sum of the ranks' own, and all else that they store is whole.
//
//	matmul(gelu(matmul(x, w1)), w2)  →  reduce_scatter(matmul(gelu(matmul(all_gather(x), w1 by column)), w2 by row))
func partitionModel(c *compilation) {
	splits := c.Strategy.Splits
	if splits.Ranks() == 1 {
		return
	}
	funcs := slices.DeleteFunc(slices.Clone(c.Funcs), func(f *ir.Func) bool { return f.Name == countFunc })
	for _, f := range funcs {
		c.prepareToPartition(f)
	}
	eachEntry(recomputeSplitLogits)(c) // after the merging, which would make its chunks share a view
	length, goal := spmd.Length(c.Func(ir.Model)), c.Global(ir.Control, objective)
	request := spmd.Request{Periods: 1, Objective: goal}
	if splits.Tensor > 1 {
		request.Axis, request.Weights = spmd.Axis{Mesh: c.mesh, Name: ir.TensorAxis, Group: c.tensorGroup()}, true
		request.Tokens = c.tokensBetweenRegions(length)
		spmd.Partition(c.Module, funcs, request)
		if !slices.ContainsFunc(c.WithRole(ir.Param), func(p *ir.Global) bool { return p.Split != nil }) {
			c.warn("tensor_parallel.autotp_size is %d, but the model has no pair of layers or vocabulary to split, so each rank holds all its weights", splits.Tensor)
		}
		if request.Tokens == spmd.ByPosition {
			request.Periods = splits.Tensor
		}
	}
	if splits.Sequence > 1 {
		request.Axis, request.Weights = spmd.Axis{Mesh: c.mesh, Name: ir.SequenceAxis, Group: c.sequenceGroup()}, false
		if request.Tokens = spmd.ByPosition; length == 0 {
			request.Tokens = spmd.BySample
			c.warn("sequence_parallel_size is %d, but the model has no sequence, so those ranks share out each micro-batch's samples", splits.Sequence)
		}
		spmd.Partition(c.Module, funcs, request)
	}
	goal.Partial = request.Group
}

// tokensBetweenRegions chooses how the tensor axis splits norms and residuals. Whole samples lie together, so they need no
// transposition around a collective. The sequence axis cannot see through an uneven split, so there is none beside it.
func (c *compilation) tokensBetweenRegions(length int) spmd.Tokens {
	switch splits := c.Strategy.Splits; {
	case c.Strategy.MicroBatch%splits.Tensor == 0 && (length > 0 || splits.Sequence <= 1):
		return spmd.BySample
	case splits.Sequence > 1 && (length == 0 || length%splits.Tensor != 0):
		return spmd.NoTokens
	case length > 0:
		return spmd.ByPosition
	}
	return spmd.BySample
}

// prepareToPartition spells out what depends on a whole shape, and merges repeats so that they share their collectives.
func (c *compilation) prepareToPartition(f *ir.Func) {
	f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		switch {
		case v.Op == ir.OpExtent || v.Op == ir.OpRowsLike:
			return b.Decompose(v)
		case v.Op == ir.OpSlice && isWidening(beneathViews(v)): // so that a fused projection's pieces are all cut from one value
			return b.Cast(narrow(b, v, beneathViews(v).Args[0].DType), v.DType)
		case v.Op.IsCollective() && v.Group == ir.World: // a model's own sums are over samples
			v.Group = c.ownReplicas()
		}
		return b.ExplicitDraws(v)
	})
	simplifyFunc(c.Module, f)
}

// checkPartials verifies the marks of partial sums, in every compilation, and removes them. They would not cross between
// stages, nor hold of a backward pass, in which every cotangent is such a sum.
//
//	matmul(x, w) {partial "tensor"}  →  matmul(x, w)
func checkPartials(c *compilation) {
	if c.Strategy.Splits.Ranks() == 1 {
		return
	} else if err := c.Verify(); err != nil {
		ir.Fail("%w", err)
	}
	for _, f := range c.Funcs {
		for _, v := range f.Values {
			if v.Sharding != nil && v.Sharding.Partial != "" {
				v.Sharding = nil
			}
		}
	}
}
