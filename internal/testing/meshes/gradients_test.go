package meshes

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

// finalIR compiles a model whose first weight is also its last.
func finalIR(t *testing.T, job dscc.Job) (final *ir.Module) {
	job.Set = append(job.Set, "train_micro_batch_size_per_gpu=1", "gradient_accumulation_steps=2")
	job.AfterPass = func(_ string, m *ir.Module) { final = m }
	if err := ir.Try(func() {
		check(must(dscc.Compile(must(nn.Build(1, func(b *nn.Builder) {
			x := b.Embedding("embed", b.Input("tokens", ir.I64, 1, 4), 8, 4)
			for i := range 4 {
				x = b.Op(ir.OpTanh, b.Linear(fmt.Sprint("layers.", i), x, 4, nn.NoBias()))
			}
			b.Output("logits", b.Linear("head", b.RMSNorm("norm", x), 8, nn.Tie("embed.weight"), nn.NoBias()))
		})), job)).Close())
	}); err != nil {
		t.Fatal(err)
	}
	return final
}

// A mutation gives another result for operand i of a reduction, or nil if it does not apply.
type mutation func(b *ir.Builder, mesh *ir.Mesh, start *ir.Value, i int, sum *ir.Value) *ir.Value

// unsummed is a rank's own part, in the shape of the sum.
func unsummed(b *ir.Builder, part, sum *ir.Value) *ir.Value {
	return b.Reshape(b.Narrow(b.Reshape(part, part.Size()), 0, 0, sum.Size()), sum.Shape...)
}

func sumOver(b *ir.Builder, group, param string, x *ir.Value) *ir.Value {
	return b.Communicate(ir.OpAllReduce, ir.Attrs{Group: group, Purpose: ir.ForGradients, Params: []string{param}}, x)[0]
}

var mutations = map[string]mutation{
	"dropped": func(b *ir.Builder, _ *ir.Mesh, start *ir.Value, i int, sum *ir.Value) *ir.Value {
		return unsummed(b, start.Args[i], sum)
	},
	"doubled": func(b *ir.Builder, mesh *ir.Mesh, start *ir.Value, i int, sum *ir.Value) *ir.Value {
		if mesh.StagesOf(start.Group) != nil { // the proof that stages meet would speak first
			return nil
		}
		return sumOver(b, start.Group, start.Params[i], sum)
	},
	"widened": func(b *ir.Builder, mesh *ir.Mesh, start *ir.Value, i int, sum *ir.Value) *ir.Value {
		inner := mesh.Axes[len(mesh.Axes)-1].Name
		if inner == ir.PipelineAxis {
			return nil
		}
		return sumOver(b, mesh.Declare(ir.Group{Name: "innermost", Axes: []string{inner}}), start.Params[i], sum)
	},
	"narrowed": func(b *ir.Builder, mesh *ir.Mesh, start *ir.Value, i int, sum *ir.Value) *ir.Value {
		g, _ := mesh.Group(start.Group)
		if len(g.Axes) < 2 {
			return nil
		}
		return sumOver(b, mesh.Declare(ir.Group{Name: "fewer", Axes: g.Axes[1:]}), start.Params[i], unsummed(b, start.Args[i], sum))
	},
}

// mutate damages one result of a reduction, by its place in a copy of m, and returns what the verifier says.
func mutate(m *ir.Module, stage, function, at int, change mutation) (applied bool, err error) {
	m = m.Clone()
	part := m.Parts()[stage]
	f := part.Funcs[function]
	target := f.Values[at]
	f.Edit(part, func(b *ir.Builder, v *ir.Value) (changed *ir.Value) {
		if v == target {
			changed = change(b, m.Mesh, v.Collective(), v.Index, b.Emit(*v))
			applied = changed != nil
		}
		return changed
	})
	return applied, m.Verify()
}

func TestTheVerifierFindsEveryDamagedReduction(t *testing.T) {
	t.Parallel()
	const (
		nodes   = " dscc.nprocs_per_node=2 "
		zero    = " zero_optimization.stage3_param_persistence_threshold=0 zero_optimization.stage="
		offload = " zero_optimization.offload_optimizer.device=cpu "
		fp8     = " bf16.enabled=true msamp.enabled=true msamp.opt_level=O2 "
		stages  = " pipeline.partition=uniform pipeline.stages=2 "
		tensor  = " tensor_parallel.autotp_size=2 "
	)
	for _, settings := range []string{
		"", zero + "1", zero + "2", zero + "3", "dscc.reproducible=true", "gradient_predivide_factor=2 communication_data_type=fp16",
		nodes + "dscc.sharding_strategy=HYBRID_SHARD", nodes + "dscc.sharding_strategy=HYBRID_SHARD dscc.no_sync=true", nodes + "dscc.ddp_backend=slow_mo",
		fp8, fp8 + zero + "1", zero + "2" + offload, stages, stages + zero + "2", stages + "dscc.reproducible=true",
		tensor, tensor + zero + "1", tensor + zero + "3", tensor + fp8, tensor + stages + zero + "1", tensor + "sequence_parallel_size=2" + zero + "2",
		stages + "pipeline.schedule=interleaved", stages + "pipeline.schedule=zero_bubble", stages + "pipeline.schedule=zero_bubble" + zero + "2",
	} {
		t.Run(settings, func(t *testing.T) {
			t.Parallel()
			job := newJob(8, passes.CausalLM, settings)
			if strings.Contains(settings, offload) {
				job.Target = "sm_90a"
			}
			m, tried := finalIR(t, job), 0
			for stage, part := range m.Parts() {
				for function, f := range part.Funcs {
					for at, v := range f.Values {
						start := v.Collective()
						if start == nil || start.Purpose != ir.ForGradients {
							continue
						}
						param := start.Params[v.Index]
						wanted := regexp.MustCompile(fmt.Sprintf(`gradient of %q .*axis "`, param))
						for name, change := range mutations {
							applied, err := mutate(m, stage, function, at, change)
							if applied && !wanted.MatchString(fmt.Sprint(err)) {
								t.Errorf("with the sum of %s %s in @%s, the verifier says: %v", param, name, f.Name, err)
							}
							tried++
						}
					}
				}
			}
			if tried == 0 {
				t.Error("the program has no reduction")
			}
		})
	}
}

func TestTheVerifierFollowsEachPathToTheUpdate(t *testing.T) {
	t.Parallel()
	without := func(name string) func(*ir.Module) {
		return func(m *ir.Module) {
			m.Funcs = slices.DeleteFunc(m.Funcs, func(f *ir.Func) bool { return f.Name == name })
		}
	}
	replaced := func(name, by string) func(*ir.Module) {
		return func(m *ir.Module) { *m.Func(name) = *m.Func(by).Clone(name) }
	}
	m := finalIR(t, newJob(2, passes.CausalLM))
	for _, c := range []struct {
		want   string
		damage func(*ir.Module)
	}{
		{`is never summed over axis "data"`, without("reduce")},
		{`is never summed over axis "data"`, replaced("backward", "backward.no_sync")},
		{`is summed twice over axis "data" if another pass follows, since nothing reopens it`, without("reopen")},
		{"shares do not add up", func(m *ir.Module) { m.Mesh.Axes = []ir.MeshAxis{{Name: ir.DataAxis, Size: 3}} }},
		{"if a schedule runs this pass twice", func(m *ir.Module) {
			m.Schedules = []ir.Schedule{{Name: "train_batch", Loops: []ir.Loop{{Times: 2, Funcs: []string{"backward"}}}}}
		}},
		{"is given that of", func(m *ir.Module) {
			for _, v := range m.Func("reduce").Values {
				v.Params = slices.Clone(v.Params)
				slices.Reverse(v.Params)
			}
		}},
	} {
		damaged := m.Clone()
		c.damage(damaged)
		if err := damaged.Verify(); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("the verifier says %v; want %q", err, c.want)
		}
	}
}
