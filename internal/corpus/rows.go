package corpus

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/dscc-dev/dscc/internal/option"
)

// Rows is some of a corpus's samples, as a model takes them: one to a row, or packed.
type Rows struct {
	corpus  *Corpus
	samples []int32
	starts  []int32 // of each row among the samples, and of the end; nil unless they are packed
	lengths []int
}

func (c *Corpus) newRows(samples []int32, packed, sorted bool) *Rows {
	r := &Rows{corpus: c, samples: samples}
	length := func(sample int32) int { return len(c.Sample(sample)) }
	if packed {
		r.samples, r.starts = pack(samples, length, c.limit)
	} else if sorted {
		slices.SortStableFunc(samples, func(a, b int32) int { return cmp.Compare(length(b), length(a)) })
	}
	rows := map[int]int{}
	for i := range r.Len() {
		rows[min(roundUp(r.Length(i)), c.limit)]++
	}
	r.lengths = chooseLengths(rows)
	return r
}

// Len is the number of rows.
func (r *Rows) Len() int {
	if r.Packed() {
		return len(r.starts) - 1
	}
	return len(r.samples)
}

// Packed reports whether a row may have several samples.
func (r *Rows) Packed() bool { return r.starts != nil }

// SamplesBefore counts the samples in the rows before one.
func (r *Rows) SamplesBefore(row int) int {
	if r.Packed() {
		return int(r.starts[row])
	}
	return row
}

// Row lists the samples of a row.
func (r *Rows) Row(i int) []int32 { return r.samples[r.SamplesBefore(i):r.SamplesBefore(i+1)] }

// Length counts the tokens of a row.
func (r *Rows) Length(i int) (n int) {
	for _, sample := range r.Row(i) {
		n += len(r.corpus.Sample(sample))
	}
	return n
}

// Lengths are the few sequence lengths that leave the least padding, from the shortest. The last holds every row.
func (r *Rows) Lengths() []int { return r.lengths }

// FullLength holds every row.
func (r *Rows) FullLength() int { return r.lengths[len(r.lengths)-1] }

func (r *Rows) density() float64 {
	tokens := 0
	for i := range r.Len() {
		tokens += r.Length(i)
	}
	return float64(tokens) / float64(r.Len()*r.FullLength())
}

// Digest covers what a model gets, so it changes with the text, the tokenizer, the template and the options alike.
// Checkpoints store it, so it must not change from one release to the next.
func (r *Rows) Digest() string {
	c, tokens := r.corpus, 0
	sum, text := c.checksum, fmt.Appendf(nil, "%q", c.Classes)
	for i := range r.Len() {
		for _, sample := range r.Row(i) {
			text = binary.AppendUvarint(binary.AppendUvarint(text, uint64(c.starts[sample])), uint64(c.starts[sample+1]))
			if c.Labelled() {
				text = binary.AppendUvarint(text, uint64(c.Class(sample)))
			}
		}
		tokens += r.Length(i)
		sum, text = crc32.Update(sum, castagnoli, append(text, 0)), text[:0]
	}
	return fmt.Sprintf("%d tokens with checksum %08x", tokens, sum)
}

// AFew is the [Options.HoldOut] that takes 5% of the samples, up to 500, and none of fewer than 100.
const AFew = -1

// split draws the samples to hold out. Its seed is fixed, so that runs with any seeds are scored on the same ones.
func split(n int, share float64) (kept, held []int32, err error) {
	const usualShare, mostSamples, leastSamples = 0.05, 500, 100
	wanted := 0
	if share > 0 {
		wanted = max(int(math.Round(share*float64(n))), 1)
	} else if share == AFew && n >= leastSamples {
		wanted = min(int(math.Round(usualShare*float64(n))), mostSamples)
	}
	if wanted >= n {
		return nil, nil, fmt.Errorf("%v %g leaves none of the %s to train on; give a smaller share, or 0", option.EvalSplit, share, plural(n, "sample"))
	}
	random := rand.NewPCG(0x64736363, 0x73706c6974) // unlike a Rand's methods, its sequence is fixed
	kept = make([]int32, 0, n-wanted)
	for i := range n { // Knuth's selection sampling
		if random.Uint64()%uint64(n-i) < uint64(wanted-len(held)) {
			held = append(held, int32(i))
		} else {
			kept = append(kept, int32(i))
		}
	}
	return kept, held, nil
}
