package weights

import (
	"sort"

	"github.com/dscc-dev/dscc/ir"
)

// This file makes one source of runs of others. A split along columns has a run for each row, so runs may be many and short.

// Run takes Len elements of a source, from From on, to position To.
type Run struct{ From, To, Len int }

func (r Run) end() int { return r.From + r.Len }

// Excerpt is some runs of one source, which rise in both From and To.
type Excerpt struct {
	source ir.Source
	series []series
}

// series is evenly spaced runs of one length, such as the rows of a block, which then take no more memory than one.
type series struct {
	first                       Run
	count, fromStride, toStride int
}

func (s series) at(i int) Run {
	return Run{s.first.From + i*s.fromStride, s.first.To + i*s.toStride, s.first.Len}
}

// ExcerptOf returns the excerpt that has some runs of a source.
func ExcerptOf(source ir.Source, runs ...Run) Excerpt {
	x := Excerpt{source: source}
	for len(runs) > 0 {
		s := series{first: runs[0], count: 1}
		if len(runs) > 1 {
			s.fromStride, s.toStride = runs[1].From-s.first.From, runs[1].To-s.first.To
		}
		for s.count < len(runs) && runs[s.count] == s.at(s.count) {
			s.count++
		}
		x.series, runs = append(x.series, s), runs[s.count:]
	}
	return x
}

// within lists what the runs take to the positions from first to end.
func (x *Excerpt) within(first, end int) (runs []Run) {
	reaches := func(r Run) bool { return r.To+r.Len > first }
	for _, s := range x.series[sort.Search(len(x.series), func(i int) bool { return reaches(x.series[i].at(x.series[i].count - 1)) }):] {
		for i := sort.Search(s.count, func(i int) bool { return reaches(s.at(i)) }); i < s.count; i++ {
			r := s.at(i)
			if r.To >= end {
				return runs
			}
			to := max(r.To, first)
			runs = append(runs, Run{r.From + to - r.To, to, min(r.To+r.Len, end) - to})
		}
	}
	return runs
}

// Join is a source of type t that is made of some excerpts, and is zero elsewhere. Those of another element type are converted.
func Join(t ir.Type, excerpts []Excerpt) ir.Source { return joined{t, excerpts} }

type joined struct {
	ir.Type
	excerpts []Excerpt
}

func (j joined) Stored() ir.Type { return j.Type }

func (j joined) ReadAt(dst []byte, first int) error {
	clear(dst)
	window := &ir.Tensor{Type: ir.TypeOf(j.DType, countIn(dst, j.DType)), Data: dst}
	for _, x := range j.excerpts {
		var err error
		if runs := x.within(first, first+window.Size()); len(runs) == 1 {
			err = As(x.source, j.DType).ReadAt(rangeOf(window, runs[0].To-first, runs[0].Len).Data, runs[0].From)
		} else {
			err = scanRuns(x.source, runs, func(to int, part *ir.Tensor) { put(window, to-first, part) })
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// maxGap is the most elements between two runs that are read along with them. A read has a price of its own: system calls
// and a block's checksum in a file, a replay from the last mark for a seed, and a round trip on a GPU.
const maxGap = 1 << 15

// scanRuns calls visit with the elements of some rising runs, and the positions that they go to. It reads neighbours together.
func scanRuns(s ir.Source, runs []Run, visit func(to int, part *ir.Tensor)) error {
	for len(runs) > 0 {
		n := 1
		for n < len(runs) && runs[n].From-runs[n-1].end() <= maxGap {
			n++
		}
		if err := scanRange(s, runs[0].From, runs[n-1].end(), cutter(runs[:n], visit)); err != nil {
			return err
		}
		runs = runs[n:]
	}
	return nil
}

// cutter returns a visitor for a scan, which hands visit what each chunk has of some rising runs.
func cutter(runs []Run, visit func(to int, part *ir.Tensor)) func(int, *ir.Tensor) error {
	return func(first int, part *ir.Tensor) error {
		for end := first + part.Size(); len(runs) > 0 && runs[0].From < end; runs = runs[1:] {
			r := runs[0]
			from := max(r.From, first)
			if visit(r.To+from-r.From, rangeOf(part, from-first, min(r.end(), end)-from)); r.end() > end {
				break // the next chunk has the rest of it
			}
		}
		return nil
	}
}

// rangeOf is count elements of a tensor, from first on, in its own memory.
func rangeOf(t *ir.Tensor, first, count int) *ir.Tensor {
	return &ir.Tensor{Type: ir.TypeOf(t.DType, count), Data: elements(t.Data, t.DType, first, count)}
}

// put writes the elements of src to dst from a position on, and converts them if they are of another type.
func put(dst *ir.Tensor, first int, src *ir.Tensor) {
	if to := rangeOf(dst, first, src.Size()); dst.DType == src.DType {
		copy(to.Data, src.Data)
	} else {
		to.SetElements(src)
	}
}
