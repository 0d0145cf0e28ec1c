package weights

import (
	"iter"
	"sort"

	"github.com/dscc-dev/dscc/ir"
)

// Run takes Len elements of a source, from From on, to position To.
type Run struct {
	Source        ir.Source
	From, To, Len int
}

// Join is a source of type t that is made of runs, which are in rising order of To, and that is zero between them.
// Runs of another element type are converted.
func Join(t ir.Type, runs []Run) ir.Source { return joined{t, runs} }

type joined struct {
	ir.Type
	runs []Run
}

func (j joined) Stored() ir.Type { return j.Type }

func (j joined) ReadAt(dst []byte, first int) error {
	clear(dst)
	end := first + countIn(dst, j.DType)
	for _, run := range j.runs[sort.Search(len(j.runs), func(i int) bool { return j.runs[i].To+j.runs[i].Len > first }):] {
		if run.To >= end {
			break
		}
		begin := max(run.To, first)
		part := elements(dst, j.DType, begin-first, min(run.To+run.Len, end)-begin)
		if err := As(run.Source, j.DType).ReadAt(part, run.From+begin-run.To); err != nil {
			return err
		}
	}
	return nil
}

// Shard is the shard, of type t, that holds some slices of a whole tensor. Reading it reads only those.
func Shard(whole ir.Source, t ir.Type, slices iter.Seq[ir.Slice]) ir.Source {
	var runs []Run
	for s := range slices {
		runs = append(runs, Run{whole, s.Whole, s.Local, s.Len})
	}
	return Join(t, runs)
}

// Unshard is the inverse of [Shard]: a whole tensor, of type t, that is zero wherever the shard has no elements.
func Unshard(shard ir.Source, t ir.Type, slices iter.Seq[ir.Slice]) ir.Source {
	var runs []Run
	for s := range slices {
		runs = append(runs, Run{shard, s.Local, s.Whole, s.Len})
	}
	return Join(t, runs)
}

// Paste writes the slices that a shard holds to their positions in a whole tensor of the same element type.
func Paste(whole *ir.Tensor, shard ir.Source, slices iter.Seq[ir.Slice]) error {
	for s := range slices {
		if err := shard.ReadAt(elements(whole.Data, whole.DType, s.Whole, s.Len), s.Local); err != nil {
			return err
		}
	}
	return nil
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
	next, stop := iter.Pull(slices)
	defer stop()
	s, more := next()
	return shard, Scan(whole, func(first int, part *ir.Tensor) error {
		for end := first + part.Size(); more && s.Whole < end; s, more = next() {
			begin := max(s.Whole, first)
			n := min(s.Whole+s.Len, end) - begin
			if copy(elements(shard.Data, shard.DType, s.Local+begin-s.Whole, n), elements(part.Data, part.DType, begin-first, n)); s.Whole+s.Len > end {
				break // the next chunk has the rest of it
			}
		}
		return nil
	})
}
