package local

import (
	"fmt"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// chunkBytes keeps a partial sum in the second-level cache from its first addition to its last copy.
const chunkBytes = 64 << 10

// reduction is one all-reduce.
type reduction struct {
	handle   collective.Handle
	dtype    ir.DType
	segments [][][]byte // by rank
	pending  []bool     // by rank: it has started, and its Wait has not returned
	first    int        // the rank that started first, whose segments the others must match
	joined   int

	segment, offset int // where the unclaimed bytes begin
	remaining       int // bytes not yet reduced, claimed or not
}

// chunk is the same run of bytes in every rank's copy of a segment.
type chunk struct{ segment, begin, end int }

func (r *reduction) ready() bool    { return r.joined == len(r.segments) }
func (r *reduction) finished() bool { return r.ready() && r.remaining == 0 }

func (r *reduction) join(rank int, dtype ir.DType, segments [][]byte) error {
	if r.joined == 0 {
		r.first, r.dtype = rank, dtype
		for _, s := range segments {
			if dtype == ir.Void || len(s)%dtype.Size() != 0 {
				return fmt.Errorf("rank %d: %d bytes are not a whole number of %v elements", rank, len(s), dtype)
			}
			r.remaining += len(s)
		}
	} else if err := r.match(rank, dtype, segments); err != nil {
		return err
	}
	r.segments[rank], r.pending[rank] = segments, true
	r.joined++
	return nil
}

func (r *reduction) match(rank int, dtype ir.DType, segments [][]byte) error {
	differ := func(what string, theirs, ours any) error {
		return fmt.Errorf("%w: in all-reduce %d, %s is %v on rank %d and %v on rank %d",
			collective.ErrMismatch, r.handle, what, theirs, r.first, ours, rank)
	}
	want := r.segments[r.first]
	if dtype != r.dtype {
		return differ("the element type", r.dtype, dtype)
	}
	if len(segments) != len(want) {
		return differ("the number of segments", len(want), len(segments))
	}
	for i, s := range segments {
		if len(s) != len(want[i]) {
			return differ(fmt.Sprintf("the size of segment %d", i), len(want[i]), len(s))
		}
	}
	return nil
}

func (r *reduction) claim() (chunk, bool) {
	if !r.ready() {
		return chunk{}, false
	}
	for list := r.segments[0]; r.segment < len(list); r.segment, r.offset = r.segment+1, 0 {
		if size := len(list[r.segment]); r.offset < size {
			c := chunk{r.segment, r.offset, min(r.offset+chunkBytes, size)}
			r.offset = c.end
			return c, true
		}
	}
	return chunk{}, false
}

// reduce needs no lock: chunks are disjoint, and what else it reads is fixed once r is ready.
func (r *reduction) reduce(c chunk, add collective.Adder) {
	sum, others := r.segments[0][c.segment][c.begin:c.end], r.segments[1:]
	for _, list := range others {
		add(r.dtype, sum, list[c.segment][c.begin:c.end])
	}
	for _, list := range others {
		copy(list[c.segment][c.begin:c.end], sum)
	}
}

// absentees is a clause that names the ranks which have not started r, if any.
func (r *reduction) absentees() string {
	var ranks []int
	for rank, pending := range r.pending {
		if !pending {
			ranks = append(ranks, rank)
		}
	}
	if len(ranks) == 0 {
		return ""
	}
	return fmt.Sprintf(", which ranks %v had not started", ranks)
}
