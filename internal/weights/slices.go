package weights

import (
	"iter"

	"github.com/dscc-dev/dscc/ir"
)

// Shard is the shard, of type t, that holds some slices of a whole tensor. Reading it reads only those, and short gaps between them.
func Shard(whole ir.Source, t ir.Type, slices iter.Seq[ir.Slice]) ir.Source {
	return Join(t, []Excerpt{ExcerptOf(whole, runsOf(slices, toShard)...)})
}

// Unshard is the inverse of [Shard]: a whole tensor, of type t, that is zero wherever the shard has no elements.
func Unshard(shard ir.Source, t ir.Type, slices iter.Seq[ir.Slice]) ir.Source {
	return Join(t, []Excerpt{ExcerptOf(shard, runsOf(slices, toWhole)...)})
}

// Paste writes the slices that a shard holds to their positions in a whole tensor.
func Paste(whole *ir.Tensor, shard ir.Source, slices iter.Seq[ir.Slice]) error {
	return scanRuns(shard, runsOf(slices, toWhole), func(to int, part *ir.Tensor) { put(whole, to, part) })
}

func toShard(s ir.Slice) Run { return Run{s.Whole, s.Local, s.Len} }
func toWhole(s ir.Slice) Run { return Run{s.Local, s.Whole, s.Len} }

func runsOf(slices iter.Seq[ir.Slice], direction func(ir.Slice) Run) (runs []Run) {
	for s := range slices {
		runs = append(runs, direction(s))
	}
	return runs
}

// Start tells apart the shards of one tensor: two that start at the same element are the same. It is -1 for an empty one.
func Start(slices iter.Seq[ir.Slice]) int {
	for s := range slices {
		return s.Whole
	}
	return -1
}

// Distinct yields the first of the ranks [first, end) that holds each shard of a tensor, and what it holds.
func Distinct(first, end int, slicesOf func(rank int) iter.Seq[ir.Slice]) iter.Seq2[int, iter.Seq[ir.Slice]] {
	return func(yield func(int, iter.Seq[ir.Slice]) bool) {
		seen := map[int]bool{-1: true}
		for rank := first; rank < end; rank++ {
			slices := slicesOf(rank)
			if start := Start(slices); !seen[start] {
				if seen[start] = true; !yield(rank, slices) {
					return
				}
			}
		}
	}
}

// All is the one slice of a tensor that is not sharded.
func All(t ir.Type) iter.Seq[ir.Slice] { return new(ir.Mesh).Slices(ir.Sharding{}, t.Shape, 0) }

// Sift is [Shard] for a source that can only be read once, in order and in full, such as a broadcast. The shard is in memory.
func Sift(whole ir.Source, shape ir.Shape, slices iter.Seq[ir.Slice]) (*ir.Tensor, error) {
	shard := ir.NewTensor(ir.Type{DType: whole.Stored().DType, Shape: shape})
	return shard, Scan(whole, cutter(runsOf(slices, toShard), func(to int, part *ir.Tensor) { put(shard, to, part) }))
}
