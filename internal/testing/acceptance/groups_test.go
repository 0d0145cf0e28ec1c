package acceptance

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// jittery is a group whose collectives start and end late, at random.
type jittery struct {
	collective.Group
	random *rand.Rand
}

func jitter(seed uint64) func(collective.Group) *jittery {
	return func(g collective.Group) *jittery { return &jittery{g, rand.New(rand.NewPCG(seed, uint64(g.Rank())))} }
}

func (g *jittery) dawdle() {
	if g.random.IntN(4) == 0 {
		time.Sleep(time.Duration(g.random.IntN(300)) * time.Microsecond)
	}
}

func (g *jittery) Start(call *collective.Call) (collective.Handle, error) {
	g.dawdle()
	return g.Group.Start(call)
}

func (g *jittery) Wait(ctx context.Context, h collective.Handle) error {
	g.dawdle()
	return g.Group.Wait(ctx, h)
}

// wiretap is a group that notes its collectives.
type wiretap struct {
	collective.Group
	heard   []transfer
	running map[collective.Handle]bool
}

// transfer is one collective.
type transfer struct {
	kind   collective.Kind
	dtype  ir.DType
	bytes  int // of its whole buffers
	beside int // collectives that were running when it started
}

func tap(g collective.Group) *wiretap {
	return &wiretap{Group: g, running: map[collective.Handle]bool{}}
}

func (g *wiretap) Start(call *collective.Call) (collective.Handle, error) {
	whole, noted := call.In, transfer{kind: call.Kind, dtype: call.DType, beside: len(g.running)}
	if call.Kind == collective.AllGather {
		whole = call.Out
	}
	for _, buffer := range whole {
		noted.bytes += len(buffer)
	}
	h, err := g.Group.Start(call)
	g.heard, g.running[h] = append(g.heard, noted), true
	return h, err
}

func (g *wiretap) Wait(ctx context.Context, h collective.Handle) error {
	delete(g.running, h)
	return g.Group.Wait(ctx, h)
}

// during returns the collectives that body starts.
func (g *wiretap) during(body func()) []transfer {
	g.heard = nil
	body()
	return g.heard
}

func trafficOf(transfers []transfer) runtime.Traffic {
	traffic := runtime.Traffic{}
	for _, t := range transfers {
		total := traffic[t.kind]
		traffic[t.kind] = runtime.Count{Calls: total.Calls + 1, Bytes: total.Bytes + t.bytes}
	}
	return traffic
}
