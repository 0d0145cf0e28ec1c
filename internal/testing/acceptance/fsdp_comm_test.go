package acceptance

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/runtime"
)

// ledger is a group that notes the calls that reach it or any of its subgroups.
type ledger struct {
	collective.Group
	entries *[]entry
}

// entry is one collective.
type entry struct {
	Kind  collective.Kind
	Ranks int // in its group
	DType ir.DType
	Sizes []int // the elements of each operand
}

func keepLedger(g collective.Group) ledger { return ledger{g, new([]entry)} }

func (l ledger) Start(call *collective.Call) (collective.Handle, error) {
	noted := entry{Kind: call.Kind, Ranks: l.Size(), DType: call.DType}
	for _, operand := range call.In {
		noted.Sizes = append(noted.Sizes, len(operand)/call.DType.Size())
	}
	*l.entries = append(*l.entries, noted)
	return l.Group.Start(call)
}

func (l ledger) Subgroup(ranks []int) (collective.Group, error) {
	g, err := l.Group.Subgroup(ranks)
	return ledger{g, l.entries}, err
}

// during returns the collectives that body starts.
func (l ledger) during(body func()) []entry {
	*l.entries = nil
	body()
	return *l.entries
}

func callsOf(kind collective.Kind, entries []entry) (calls int) {
	for _, e := range entries {
		if e.Kind == kind {
			calls++
		}
	}
	return calls
}

// nestedUnits is PyTorch's NestedWrappedModule, with 4 units.
var nestedUnits = job{define: func(b *nn.Builder, batch int) {
	x := b.Linear("0", b.Input("x", ir.F32, batch, 8), 4)
	x = b.Linear("1.1", b.Linear("1.0", x, 16), 16)
	b.Output("loss", b.Total(b.Linear("3", b.Linear("2", x, 4), 8)))
}}.on(2, 1, 4).with(`dscc.wrap=["1","1.0","2"]`)

// translator is PyTorch's TransformerWithSharedParams, with 5 units. The root's embedding is the head too.
var translator = job{define: func(b *nn.Builder, batch int) {
	const vocab, width, positions = 23, 16, 4
	source := b.Embedding("embed", b.Input("source", ir.I64, batch, positions), vocab, width)
	tokens := b.Input("target", ir.I64, batch, positions)
	target := b.Embedding("embed_target", tokens, vocab, width, nn.Tie("embed.weight"))
	attend := func(x *ir.Value) *ir.Value { return b.LayerNorm("norm1", b.Add(x, b.SelfAttention("self_attn", x, 2))) }
	feed := func(x *ir.Value) *ir.Value {
		return b.LayerNorm("norm3", b.Add(x, b.Linear("linear2", b.ReLU(b.Linear("linear1", x, 8)), width)))
	}
	for i := range 2 {
		b.In(fmt.Sprint("encoder.layers.", i), func() { source = feed(attend(source)) })
	}
	for i := range 2 {
		b.In(fmt.Sprint("decoder.layers.", i), func() {
			x := attend(target)
			q, k, v := b.Linear("q", x, width), b.Linear("k", source, width), b.Linear("v", source, width)
			target = feed(b.LayerNorm("norm2", b.Add(x, b.Attention(q, k, v, nil, ir.Attrs{Scale: 0.25}))))
		})
	}
	b.Output("loss", b.CrossEntropyLoss(b.Linear("head", target, vocab, nn.Tie("embed.weight")), tokens))
}}.on(2, 1, 2).with("dscc.wrap=*.layers.*")

// PyTorch's test_fsdp_comm: 3 iterations inside no_sync, if it is used, and then 3 outside it.
func TestFSDPCommunication(t *testing.T) {
	for _, c := range []struct {
		name, strategy string
		model          job
		units          int
		noSync, plain  []int // the all-gathers of each iteration
	}{
		{"nested", "FULL_SHARD", nestedUnits, 4, []int{15, 7, 7, 7, 7, 7}, []int{15, 7, 7}},
		{"nested", "SHARD_GRAD_OP", nestedUnits, 4, []int{12, 0, 0, 0, 4, 4}, []int{12, 4, 4}},
		{"transformer", "FULL_SHARD", translator, 5, []int{19, 9, 9, 9, 9, 9}, []int{19, 9, 9}},
		{"transformer", "SHARD_GRAD_OP", translator, 5, []int{15, 0, 0, 0, 5, 5}, []int{15, 5, 5}},
	} {
		for _, want := range [][]int{c.noSync, c.plain} {
			unsynced := len(want) - 3
			subtest(t, fmt.Sprintf("%s %s no_sync %v", c.name, c.strategy, unsynced > 0), func(t *testing.T) {
				j := c.model.with(strategy(c.strategy), "dscc.check_order=true", fmt.Sprint("dscc.no_sync=", unsynced > 0))
				runThrough(t, j.compile(t), keepLedger, func(r rank, l ledger) {
					var gathers, scatters []int
					iterate := func() {
						calls := l.during(func() { r.pass(r.batch(0, 0)) })
						gathers = append(gathers, callsOf(collective.AllGather, calls))
						scatters = append(scatters, callsOf(collective.ReduceScatter, calls))
						wantSame(t, "all-reduces", callsOf(collective.AllReduce, calls), 0)
					}
					for range unsynced {
						r.noSync(iterate)
					}
					for range 3 {
						iterate()
					}
					wantSame(t, "all-gathers", gathers, want)
					wantSame(t, "reduce-scatters", scatters, append(make([]int, unsynced), c.units, c.units, c.units))
				})
			})
		}
	}
}

func TestHybridShardSendsOnlyShardsAcrossNodes(t *testing.T) {
	t.Parallel()
	j := regression.on(6, 1, 2).with(strategy("HYBRID_SHARD"), "dscc.nprocs_per_node=3 dscc.wrap=second")
	runThrough(t, j.compile(t), keepLedger, func(r rank, l ledger) {
		elements := map[string]int{}
		for _, e := range l.during(func() { r.pass(r.batch(0, 0)) }) {
			for _, size := range e.Sizes {
				elements[fmt.Sprint(e.Kind, " among ", e.Ranks)] += size
			}
		}
		const shards = 5 + 2 + 4 + 1 // backward gathers the second layer again
		wantSame(t, "elements sent", elements, map[string]int{
			"all_gather among 3": shards + 4 + 1, "reduce_scatter among 3": 15 + 5 + 10 + 2, "all_reduce among 2": shards,
		})
	})
}

// Each case is two programs whose collectives have equal sizes, or would until it was too late.
func TestCheckOrderCatchesDifferentPrograms(t *testing.T) {
	chain := func(wrap string, order ...string) job {
		return job{define: func(b *nn.Builder, batch int) {
			x, weights := b.Input("x", ir.F32, batch, 4), map[string]*ir.Value{}
			for _, name := range []string{"a", "b"} {
				b.In(name, func() { weights[name] = b.Param("weight", nn.Normal(1), 4, 4) })
			}
			for _, name := range order {
				b.In(name, func() { x = b.Op(ir.OpTanh, b.MatMul(x, weights[name])) })
			}
			b.Output("loss", b.Total(x))
		}}.on(2, 1, 2).with("dscc.check_order=true dscc.wrap=" + wrap)
	}
	for name, c := range map[string]struct {
		other  job
		phrase string
	}{
		"another order": {chain("*", "b", "a"), "disagree on the parameters of unit"},
		"other units":   {chain("a", "a", "b"), "disagree on the parameters of unit"},
		"fewer units":   {chain("[]", "a", "b").with(strategy("FULL_SHARD")), "disagree on the number of units"},
	} {
		subtest(t, name, func(t *testing.T) {
			programs := []*dscc.Program{chain("*", "a", "b").compile(t), c.other.compile(t)}
			err := runtime.RunRanks(t.Context(), local.New(2, local.Options{}), func(ctx context.Context, g collective.Group) error {
				p := programs[g.Rank()]
				e, err := p.OpenEngine(ctx, g, dscc.RunOptions{Threads: 1})
				if err != nil {
					return err
				}
				defer e.Close()
				return errorOf(e.Forward(ctx, samples(p.Inputs(), 0, 2)))
			})
			wantError(t, err, collective.ErrMismatch, "ranks 0 and 1", c.phrase)
		})
	}
}

// scheduled returns the final IR of a job.
func scheduled(t *testing.T, j job) (final *ir.Module) {
	j.AfterPass = func(_ string, m *ir.Module) { final = m }
	j.compile(t)
	return final
}

func TestGathersArePrefetchedInBothDirections(t *testing.T) {
	for name, settings := range map[string]string{"float32": "", "bf16": bf16, "recomputed": "dscc.recompute=true"} {
		subtest(t, name, func(t *testing.T) {
			m := scheduled(t, tower.on(2, 1, 2).with("dscc.wrap=layers.*", settings))
			for function, step := range map[string]int{"forward": 1, "backward": -1} {
				var layers []int
				overlapped := map[*ir.Value]bool{} // for each gather in flight, whether a kernel has run beside it
				for _, v := range m.Func(function).Values {
					switch {
					case v.Op == ir.OpAllGather:
						layers = append(layers, 0)
						must(fmt.Sscanf(v.Scope, "layers.%d", &layers[len(layers)-1]))
						if overlapped[v] = len(layers) == 1; len(overlapped) > 1 {
							t.Errorf("%s gathers %s while another gather runs", function, v.Scope)
						}
					case v.Op == ir.OpCall:
						for gather := range overlapped {
							overlapped[gather] = true
						}
					case v.Op == ir.OpWait && v.Args[0].Op == ir.OpAllGather:
						if !overlapped[v.Args[0]] {
							t.Errorf("%s runs nothing while it gathers %s", function, v.Scope)
						}
						delete(overlapped, v.Args[0])
					}
				}
				// Backward may do without the first layer's weight.
				if len(layers) < towerLayers-1 || !slices.IsSortedFunc(layers, func(x, y int) int { return (x - y) * step }) {
					t.Errorf("%s gathers the layers %v", function, layers)
				}
			}
		})
	}
}
