//go:build cuda

package cuda

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"gorgonia.org/cu"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/testing/conformance"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/passes/strategy"
)

func must[T any](value T, err error) T {
	ok(err)
	return value
}

func ok(err error) {
	if err != nil {
		panic(err)
	}
}

func TestNCCLConforms(t *testing.T) {
	const ranks, room = 3, 32 << 20
	t.Setenv("CUDASIM_LAX", "1") // each group has a device of its own, which knows nothing of the others
	b := &bench{cards: must(Cards())[:ranks]}
	for size := range ranks {
		b.compileAdders(t, size+1)
	}
	// A device on each GPU lends its arena to the suite.
	var stores []*device
	used := make([]int, ranks)
	for _, card := range b.cards {
		d := must(New(b.ptx[0], &program.Program{ArenaBytes: room, Settings: program.Settings{Accumulation: 1}}, Options{Card: card}))
		defer d.Close()
		stores = append(stores, d.(*device))
	}
	conformance.Run(t, conformance.Transport{
		Ranks: ranks, Programs: 20, AnyOrder: true, LosesNaN: true, Deaf: true,
		Lacks: func(kind collective.Kind, dtype ir.DType) bool { return kind == collective.AllMax && dtype.IsFP8() },
		Open: func(*testing.T) (members []collective.Group) {
			for rank, host := range local.New(ranks, local.Options{}) {
				members = append(members, &member{Group: host, bench: b, card: b.cards[rank]})
			}
			return members
		},
		Place: func(rank int, data []byte) []byte {
			d, span := stores[rank], program.Span{Offset: used[rank], Bytes: len(data)}
			used[rank] += aligned(len(data) + 1)
			d.Write(span.Offset, data)
			ok(d.do(func() error { return d.drain(t.Context()) }))
			return d.locate(span)
		},
		Fetch: func(rank int, placed []byte) []byte {
			data := make([]byte, len(placed))
			if d := stores[rank]; len(data) > 0 {
				ok(d.Read(t.Context(), int(gpuAddress(placed)-gpuAddress(d.arena)), data))
			}
			return data
		},
	})
}

// bench has a program for each size of group, from 1, with nothing in it but the compiler's adders of 8-bit floats.
type bench struct {
	cards    []Card
	programs []*program.Program
	ptx      [][]byte
}

func (b *bench) compileAdders(t *testing.T, ranks int) {
	text := "dscc 1\nbuffer @e4m3 : e4m3[1000]\nbuffer @e5m2 : e5m2[1000]\n"
	for _, dtype := range []string{"e4m3", "e5m2"} {
		text += strings.ReplaceAll("func @T {\n%x = load buffer @T\n%s = all_reduce %x group=\"world\"\n%w = wait %s\n%y = result %w index=0\nstore buffer @T %y\n}\n", "T", dtype)
	}
	m, gpu := must(ir.Parse(text)), must(Target(b.cards))
	job := passes.Job{Target: gpu, Strategy: strategy.Strategy{Ranks: ranks, Accumulation: 1}}
	p := must(passes.RunOnly(m, job, "fp8-sum", "fuse", "memory"))
	code := must(codegen.Generate(m, gpu))
	p.Kernels = code.Kernels
	path := must(must(toolchain.Find(gpu)).Build(t.Context(), gpu, code.Units))
	b.programs, b.ptx = append(b.programs, p), append(b.ptx, must(os.ReadFile(path)))
}

// member shows a device's channel as a group. The joining, queueing, waiting and aborting are the device's own.
type member struct {
	collective.Group
	*bench
	card     Card
	device   *device // from its first use, since joining waits for the other ranks
	children []*member
	flights  map[collective.Handle]cu.Event
	started  collective.Handle
	closed   bool
}

func (m *member) join() error {
	if m.closed {
		return collective.ErrAborted
	} else if m.device != nil {
		return nil
	}
	d := must(newDevice(m.ptx[m.Size()-1], m.programs[m.Size()-1], Options{Card: m.card, NCCL: true}))
	m.device, m.flights = d, map[collective.Handle]cu.Event{}
	return d.do(func() (err error) { // this is Join without its barriers, since the suite closes a rank by itself
		if d.self, err = m.Group.Subgroup([]int{m.Rank()}); err != nil {
			return err
		}
		ok(d.openChannels(map[string]collective.Group{ir.World: m.Group}))
		return errors.Join(d.drain(context.Background()), d.openCommunicator(context.Background(), ir.World))
	})
}

func (m *member) Subgroup(ranks []int) (collective.Group, error) {
	host, err := m.Group.Subgroup(ranks)
	if err != nil {
		return nil, err
	}
	child := &member{Group: host, bench: m.bench, card: m.card}
	m.children = append(m.children, child)
	return child, child.join()
}

func (m *member) Start(call *collective.Call) (collective.Handle, error) {
	if err := errors.Join(call.Check(m.Size()), m.join()); err != nil {
		return 0, err
	}
	d, c := m.device, m.device.channels[ir.World]
	if len(call.In) == 0 { // a barrier
		call = &collective.Call{Kind: collective.AllReduce, DType: ir.I32, In: [][]byte{d.arena[:4]}}
	}
	m.started++
	return m.started, d.do(func() error {
		m.flights[m.started] = must(d.newEvent(cu.DisableTiming))
		return errors.Join(c.nccl.Queue(context.Background(), call), c.stream.mark(m.flights[m.started]))
	})
}

func (m *member) Wait(ctx context.Context, h collective.Handle) error {
	ended, started := m.flights[h]
	if delete(m.flights, h); !started {
		return errors.New("no such collective is in flight")
	}
	if err := m.device.do(func() error { return m.device.finish(ctx, ended) }); err != nil {
		return fmt.Errorf("%w: %w", collective.ErrAborted, err)
	}
	return nil
}

func (m *member) Close() error {
	if m.closed {
		return nil
	}
	m.closed = true
	var errs []error
	for _, child := range slices.Backward(m.children) {
		errs = append(errs, child.Close())
	}
	if m.device != nil {
		errs = append(errs, m.device.inContext(m.device.abort))
		m.device.communicators = nil
		errs = append(errs, m.device.Close())
	}
	return errors.Join(append(errs, m.Group.Close())...)
}
