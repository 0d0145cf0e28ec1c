//go:build cuda

package cuda

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// CheckNCCL takes a communicator of one rank through all that a run asks of one, and says what it did.
func CheckNCCL(ctx context.Context, card Card) (summary string, err error) {
	version, err := NCCLVersion()
	if err != nil {
		return "", err
	}
	if err := relay(ctx, Options{Card: card, NCCL: true}, false); err != nil {
		return "", fmt.Errorf("NCCL %s, with graphs: %w", version, err)
	}
	if err := relay(ctx, Options{Card: card, NCCL: true, NoGraphs: true}, true); err != nil {
		return "", fmt.Errorf("NCCL %s, without graphs: %w", version, err)
	}
	return fmt.Sprintf("NCCL %s, on one rank: %d collectives, with graphs and without; a close and an abort", version, len(relayOps)), nil
}

var relayOps = []ir.Op{ir.OpAllReduce, ir.OpReduceScatter, ir.OpAllGather, ir.OpShift, ir.OpAllToAll, ir.OpRaggedAllToAll}

const relayRows, relayRowBytes = 256, 256

// relayProgram hands a buffer from one collective to the next. On one rank each is a copy, and the last takes as many rows as it is told.
func relayProgram() (p *program.Program, counts, first, last program.Span) {
	counts, first = program.Span{Bytes: ir.I32.Size()}, program.Span{Offset: program.Alignment, Bytes: relayRows * relayRowBytes}
	r, last := program.Routine{Name: "relay"}, first
	for ticket, op := range relayOps {
		in := program.Instr{Op: op, Group: ir.World, DType: ir.I32, Ticket: ticket, Buffers: []program.Span{last}}
		if op == ir.OpRaggedAllToAll {
			in.Buffers, in.RowBytes = append(in.Buffers, counts, counts), relayRowBytes
		}
		if !op.InPlace() {
			last.Offset += last.Bytes
			in.Buffers = append(in.Buffers, last)
		}
		r.Instrs = append(r.Instrs, in, program.Instr{Op: ir.OpWait, Ticket: ticket})
	}
	return &program.Program{ArenaBytes: last.Offset + last.Bytes, Settings: program.Settings{Accumulation: 1}, Routines: []program.Routine{r}}, counts, first, last
}

func relay(ctx context.Context, o Options, aborts bool) (err error) {
	p, counts, first, last := relayProgram()
	group := local.New(1, local.Options{})[0]
	defer group.Close()
	defer context.AfterFunc(ctx, func() { group.Abort(context.Cause(ctx)) })()
	d, err := New(nil, p, o)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close()) }()
	if err := d.Join(map[string]collective.Group{ir.World: group}); err != nil {
		return err
	}
	run, err := d.BindRoutine(&p.Routines[0])
	if err != nil {
		return err
	}
	want, got, noise := make([]byte, first.Bytes), make([]byte, last.Bytes), rand.NewChaCha8([32]byte{})
	for _, rows := range []int{relayRows, relayRows / 3, 0} {
		_, _ = noise.Read(want) // it cannot fail
		d.Write(first.Offset, want)
		d.Write(counts.Offset, binary.LittleEndian.AppendUint32(nil, uint32(rows)))
		if err := run(ctx); err != nil {
			return err
		}
		if err := d.Read(ctx, last.Offset, got); err != nil {
			return err
		}
		if clear(want[rows*relayRowBytes:]); !bytes.Equal(got, want) {
			return fmt.Errorf("%d rows are not what they were, after %v", rows, relayOps)
		}
	}
	if aborts {
		group.Abort(errors.New("the check is over"))
	}
	return nil
}
