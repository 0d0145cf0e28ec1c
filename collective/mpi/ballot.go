package mpi

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// questions are all about a call that the ranks must agree on.
var questions = [...]struct {
	what   string
	answer func(call *collective.Call, orderedRanks int) int
	show   func(answer int) any
}{
	{"the kind", func(c *collective.Call, _ int) int { return max(slices.Index(kinds, c.Kind), 0) }, func(i int) any { return nameOf(kinds[i]) }},
	{"the element type", func(c *collective.Call, _ int) int { return int(c.DType) }, func(i int) any { return ir.DType(i) }},
	{"the distance", func(c *collective.Call, _ int) int { return c.Distance }, number},
	{"the root", func(c *collective.Call, _ int) int { return c.Root }, number},
	{"the size in bytes of a row", func(c *collective.Call, _ int) int { return c.RowBytes }, number},
	{"the size in bytes", func(c *collective.Call, _ int) int { return foldSizes(c, 1) }, number},
	{"the hash of the buffers' sizes", func(c *collective.Call, _ int) int { return foldSizes(c, 0x100000001b3) }, number},
	{OrderedRanksVariable, func(_ *collective.Call, orderedRanks int) int { return orderedRanks }, number},
}

var kinds = []collective.Kind{
	"", collective.AllReduce, collective.AllMax, collective.Broadcast, collective.ReduceScatter, collective.AllGather, collective.Shift, collective.AllToAll,
	resignation.Kind,
}

// resignation is the last call in a group that did not end well.
var resignation = collective.Call{Kind: "resignation"}

func nameOf(kind collective.Kind) string { return cmp.Or(string(kind), "a barrier") }

func number(n int) any { return n }

func foldSizes(call *collective.Call, factor int) (folded int) {
	for _, buffers := range [...][][]byte{call.In, call.Out} {
		for _, b := range buffers {
			folded = (folded + len(b)) * factor
		}
	}
	return folded
}

// ballot is 64-bit words, whose maximum over the ranks shows them all whether they have started the same collective.
// Each question has two: its answer, and the complement of that, each above the name of the rank.
// So the maximum has the greatest answer and the least, and who gave them. The last word is the longest block of a ragged all-to-all.
type ballot [(2*len(questions) + 1) * widest]byte

const nameBits = 20

func (b *ballot) set(i, word int) { binary.LittleEndian.PutUint64(b[i*widest:], uint64(word)) }
func (b *ballot) word(i int) int  { return int(binary.LittleEndian.Uint64(b[i*widest:])) }

func (b *ballot) cast(call *collective.Call, orderedRanks, name int) {
	for i, q := range questions {
		answer := q.answer(call, orderedRanks)
		b.set(2*i, answer<<nameBits|name)
		b.set(2*i+1, ^answer<<nameBits|name)
	}
	rows := 0
	for rank := range len(call.Sent) / ir.I32.Size() {
		rows = max(rows, call.RowsTo(rank))
	}
	b.set(2*len(questions), rows*call.RowBytes)
}

func (b *ballot) longestBlock() int { return b.word(2 * len(questions)) }

// dissent names the first thing on which two ranks disagree, if there is any.
func (b *ballot) dissent() error {
	const name = 1<<nameBits - 1
	for i, q := range questions {
		high, low := b.word(2*i), b.word(2*i+1)
		if greatest, least := high>>nameBits, ^(low >> nameBits); greatest != least {
			return fmt.Errorf("%s is %v on rank %d and %v on rank %d", q.what, q.show(least), low&name, q.show(greatest), high&name)
		}
	}
	return nil
}

// checksumOfCounts is a rank's term of a sum that is zero if each rank of a ragged all-to-all expects as many rows as it is sent.
func checksumOfCounts(call *collective.Call, self, ranks int) (sum uint64) {
	weight := func(from, to int) uint64 { return rand.NewPCG(uint64(from), uint64(to)).Uint64() | 1 }
	for rank := range ranks {
		sum += uint64(call.RowsTo(rank))*weight(self, rank) - uint64(call.RowsFrom(rank))*weight(rank, self)
	}
	return sum
}
