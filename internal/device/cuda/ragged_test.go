//go:build cuda

package cuda

import (
	"context"
	"encoding/binary"
	"flag"
	"testing"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

var disagree = flag.Bool("disagree", false, "have a rank expect rows that are not sent, which cudasim must report")

// One routine overwrites the counts, and another trades rows by them.
func TestCountsOutliveARoutineUntilTheyAreOverwritten(t *testing.T) {
	const ranks, rowBytes, room = 2, 4, 8
	span := func(i, bytes int) program.Span { return program.Span{Offset: i * program.Alignment, Bytes: bytes} }
	next, counts, rows, arrived := span(0, 4*ranks), span(1, 4*ranks), span(2, room*rowBytes), span(3, room*rowBytes)
	p := &program.Program{ArenaBytes: 4 * program.Alignment, Settings: program.Settings{Accumulation: 1}, Routines: []program.Routine{
		{Name: "count", Instrs: []program.Instr{{Op: ir.OpCopy, Buffers: []program.Span{next, counts}}}},
		{Name: "trade", Instrs: []program.Instr{
			{Op: ir.OpRaggedAllToAll, Group: ir.World, DType: ir.I32, RowBytes: rowBytes, Buffers: []program.Span{rows, counts, counts, arrived}}, {Op: ir.OpWait},
		}},
	}}
	err := runtime.RunRanks(t.Context(), local.New(ranks, local.Options{}), func(ctx context.Context, group collective.Group) error {
		d := must(newDevice(nil, p, Options{Card: must(Cards())[group.Rank()], NCCL: true}))
		defer d.Close()
		ok(d.Join(map[string]collective.Group{ir.World: group}))
		count, trade := must(d.BindRoutine(&p.Routines[0])), must(d.BindRoutine(&p.Routines[1]))
		ok(d.meet(ctx))
		d.Write(rows.Offset, []byte("every row has something in it..."))
		for _, n := range []uint32{3, 1, 0} {
			if *disagree && n == 0 && group.Rank() == 1 {
				n = 2
			}
			d.Write(next.Offset, binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(nil, n), n))
			got := make([]byte, arrived.Bytes)
			read := func(ctx context.Context) error { return d.Read(ctx, arrived.Offset, got) }
			spoil := func(context.Context) error { // the GPU's counts, behind the device's back: the second trade must not fetch them
				return d.do(func() error { return d.compute.Clear(d.locate(counts)) })
			}
			if err := sequence(count, trade, spoil, trade, read)(ctx); err != nil {
				return err
			}
			if end := int(n) * ranks * rowBytes; got[end] != 0 || end > 0 && got[end-1] == 0 {
				t.Errorf("with %d rows for each rank, %q arrived", n, got)
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}
