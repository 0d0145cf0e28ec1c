//go:build cuda

package nccl

import (
	"context"

	"github.com/dscc-dev/dscc/collective"
)

// Adder is a kernel that sums 8-bit floats as [ir.Headroom] says. NCCL's own sum would round at each rank.
type Adder struct {
	Terms  []byte                      // GPU memory, with a row for each rank
	Sums   []byte                      // and one more row
	Launch func(context.Context) error // queues the kernel on the communicator's stream
}

// piece is the same run of bytes in every rank's shard of a buffer, and its columns in an adder.
type piece struct {
	whole, out []byte
	shard      int // the length of one
	begin, end int
	column     int
}

// of is the piece in a rank's shard, less whatever is past the end of the whole.
func (p piece) of(rank int) []byte { return cut(within(p.whole, p.shard, rank), p.begin, p.end) }

// in is where a rank keeps its piece in a row of an adder.
func (p piece) in(row []byte, rank int) []byte { return row[p.column:][:len(p.of(rank))] }

// sumNarrow sends every rank the terms of its own shard, in 8 bits, for it to add in float32. An all-reduce
// then spreads the sums. So the bytes on the wire are those of a ring, and nothing is rounded twice.
func (c *Communicator) sumNarrow(ctx context.Context, call *collective.Call, adder Adder) error {
	var round []piece
	column := 0
	for i, whole := range call.In {
		p := piece{whole: whole, shard: (len(whole) + c.size - 1) / c.size}
		if call.Kind == collective.ReduceScatter {
			p.out, p.shard = call.Out[i], len(call.Out[i])
		}
		for p.end < p.shard {
			p.begin, p.end, p.column = p.end, min(p.end+len(adder.Sums)-column, p.shard), column
			if round, column = append(round, p), column+p.end-p.begin; column == len(adder.Sums) {
				if err := c.sumRound(ctx, round, adder); err != nil {
					return err
				}
				round, column = nil, 0
			}
		}
	}
	if err := c.sumRound(ctx, round, adder); err != nil {
		return err
	}
	return c.clearPadding(call)
}

// sumRound sums as many pieces as fit in the adder at once.
func (c *Communicator) sumRound(ctx context.Context, round []piece, adder Adder) error {
	if len(round) == 0 {
		return nil
	}
	err := c.together(ctx, len(round)*c.size, func(i int) error {
		p, peer := round[i/c.size], i%c.size
		return c.trade(p.of(peer), peer, p.in(within(adder.Terms, len(adder.Sums), peer), c.rank), peer)
	})
	if err == nil {
		err = adder.Launch(ctx)
	}
	if err != nil {
		return err
	}
	if round[0].out == nil {
		return c.together(ctx, len(round)*c.size, func(i int) error {
			p, root := round[i/c.size], i%c.size
			return c.spread(p.in(adder.Sums, root), p.of(root), root)
		})
	}
	for _, p := range round {
		if err := c.Stream.Copy(p.out[p.begin:p.end], p.in(adder.Sums, c.rank)); err != nil {
			return err
		}
	}
	return nil
}
