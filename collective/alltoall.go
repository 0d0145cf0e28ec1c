package collective

import (
	"encoding/binary"
	"fmt"
	"iter"
)

// Rows makes an all-to-all ragged. Its one input and one output then hold blocks of any number of rows, packed
// in rank order. The rest of the input is not read, and the rest of the output becomes zeros.
type Rows struct {
	RowBytes       int
	Sent, Received []byte // for each rank, an i32: how many rows go to it, and come from it
}

// Ragged reports whether the call is an all-to-all whose blocks have sizes of their own.
func (r *Rows) Ragged() bool { return r.Sent != nil }

// RowsTo is how many rows a ragged all-to-all sends to a rank.
func (r *Rows) RowsTo(rank int) int { return countOf(r.Sent, rank) }

// RowsFrom is how many rows a ragged all-to-all receives from a rank.
func (r *Rows) RowsFrom(rank int) int { return countOf(r.Received, rank) }

const countBytes = 4

func countOf(counts []byte, rank int) int {
	return int(int32(binary.LittleEndian.Uint32(counts[rank*countBytes:])))
}

// Block is the bytes of a buffer that go to one rank, or come from it.
type Block struct{ Begin, End int }

// Of is the block's part of a buffer.
func (b Block) Of(buffer []byte) []byte { return buffer[b.Begin:b.End] }

// Sends yields each rank, with the block of In[i] that an all-to-all gives it.
func (call *Call) Sends(i, ranks int) iter.Seq2[int, Block] {
	return call.blocks(len(call.In[i]), call.Sent, ranks)
}

// Receives yields each rank, with the block of Out[i] that an all-to-all fills from it.
func (call *Call) Receives(i, ranks int) iter.Seq2[int, Block] {
	return call.blocks(len(call.Out[i]), call.Received, ranks)
}

func (r *Rows) blocks(capacity int, counts []byte, ranks int) iter.Seq2[int, Block] {
	return func(yield func(int, Block) bool) {
		var b Block
		for rank := range ranks {
			size := capacity / ranks
			if r.Ragged() {
				size = countOf(counts, rank) * r.RowBytes
			}
			if b = (Block{b.End, b.End + size}); !yield(rank, b) {
				return
			}
		}
	}
}

// InUse is how many bytes of its input, and of its output, a ragged all-to-all moves.
func (r *Rows) InUse() (sent, received int) {
	for rank := range len(r.Sent) / countBytes {
		sent, received = sent+r.RowsTo(rank)*r.RowBytes, received+r.RowsFrom(rank)*r.RowBytes
	}
	return sent, received
}

// Unused is the end of a ragged all-to-all's output, which no rank fills. Any other call has none.
func (call *Call) Unused() []byte {
	if !call.Ragged() {
		return nil
	}
	_, received := call.InUse()
	return call.Out[0][received:]
}

func (call *Call) checkBlocks(i, ranks int) error {
	in, out := len(call.In[i]), len(call.Out[i])
	switch {
	case !call.Ragged() && (in != out || in%(ranks*call.DType.Size()) != 0):
		return fmt.Errorf("%w: %d bytes sent and %d received are not a block for each of %d ranks", ErrMismatch, in, out, ranks)
	case !call.Ragged():
		return nil
	case len(call.In) != 1 || len(call.Sent) != ranks*countBytes || len(call.Received) != ranks*countBytes || call.RowBytes <= 0:
		return fmt.Errorf("a ragged all-to-all needs one buffer, the size of a row, and two counts for each of %d ranks", ranks)
	}
	if err := checkCounts("sent", call.Sent, in/call.RowBytes); err != nil {
		return err
	}
	return checkCounts("received", call.Received, out/call.RowBytes)
}

func checkCounts(verb string, counts []byte, capacity int) error {
	total := 0
	for rank := range len(counts) / countBytes {
		rows := countOf(counts, rank)
		if rows < 0 {
			return fmt.Errorf("%d rows are %s, for rank %d", rows, verb, rank)
		}
		total += rows
	}
	if total > capacity {
		return fmt.Errorf("%d rows are %s, and the buffer holds %d", total, verb, capacity)
	}
	return nil
}
