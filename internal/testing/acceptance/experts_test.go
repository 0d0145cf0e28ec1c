package acceptance

// Mixtures of experts.

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/store/weightfile"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

func mixtral(t *testing.T, batch int) *ir.Module {
	return mixture(t, batch, `"model_type": "mixtral", "num_local_experts": 5`)
}

// mixture is a model with seeded weights. Some fields of its config complete or replace those of one small layer.
func mixture(t *testing.T, batch int, fields string) *ir.Module {
	dir := t.TempDir()
	check(os.WriteFile(filepath.Join(dir, "config.json"), []byte(`{"vocab_size": 16, "hidden_size": 8, "intermediate_size": 6,
		"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, `+fields+"}"), 0o666))
	m, numbers := must(must(hf.Open(dir)).Build(hf.Options{Batch: batch, Length: 4})), rand.New(rand.NewPCG(1, 2))
	for _, p := range m.WithRole(ir.Param) {
		w := ir.NewTensor(p.Type)
		for i := range w.Size() {
			w.SetFloat(i, numbers.NormFloat64()/2)
		}
		p.Init = w
	}
	return m
}

// maskDensely makes every expert multiply every row, and then keeps each row's own product. Nothing is sorted.
func maskDensely(m *ir.Module) *ir.Module {
	m.Func(ir.Model).Edit(m, func(b *ir.Builder, v *ir.Value) *ir.Value {
		switch {
		case v.Op == ir.OpPermute || v.Op == ir.OpUnpermute:
			return v.Args[0]
		case v.Grouped == ir.Rows:
			keys, experts := v.Args[2].Args[0], v.Args[1].Dim(0)
			own := b.Op(ir.OpEq, b.Iota(ir.TypeOf(ir.I32, experts, 1, 1), 0), b.Reshape(keys, keys.Size(), 1))
			return b.Reshape(b.Sum(b.Where(own, b.MatMul(v.Args[0], v.Args[1])), 0), v.Shape...)
		}
		return nil
	})
	m.Func(ir.Model).Prune()
	return m
}

func TestExpertsTrainAsMaskedDenseLayersDo(t *testing.T) {
	t.Parallel()
	const frozen = "model.layers.0.block_sparse_moe.experts.3.w2.weight"
	compile := func(m *ir.Module, j job) *dscc.Program {
		j.Loss, j.Freeze = passes.CausalLM, []string{frozen}
		p := must(dscc.Compile(m, j.with("train_batch_size=4 optimizer.type=SGD optimizer.params.lr=0.125 optimizer.params.weight_decay=0.5").Job))
		t.Cleanup(func() { p.Close() })
		return p
	}
	saved := filepath.Join(t.TempDir(), "weights.safetensors")
	dense, sparse := compile(maskDensely(mixtral(t, 4)), job{}), compile(mixtral(t, 2), job{}.on(2, 1, 2).with(zero(3), "dscc.recompute=[\"*.layers.*\"]"))
	wantSame(t, "why samples would depend on each other", sparse.Settings().Coupling, "")
	steps := func(r rank) (h history) {
		h = r.train(2, batchPattern)
		size := r.Settings().MicroBatch // the last step is one sample short
		h.Losses = append(h.Losses, r.passAndStep(samples(r.inputs, r.Rank()*size, min(size, 3-r.Rank()*size))).Loss)
		h.Weights = must(r.Weights(r.ctx))
		must(r.SaveWeights(r.ctx, saved, nil))
		return h
	}
	want := agreed(t, dense, steps)
	got := agreed(t, sparse, steps)
	wantNear(t, "beside dense layers", got, want)

	file, first := must(weightfile.Open(saved, nil)), mixtral(t, 2).Global(ir.Param, strings.Replace(frozen, ".3.", ".", 1))
	for i, name := range first.Members {
		size := first.Size() / len(first.Members)
		if moved := !slices.Equal(must(ir.ReadAll(file.Tensors[name])).Floats(), first.Literal().Floats()[i*size:][:size]); moved == (name == frozen) {
			t.Errorf("%s has moved: %v", name, moved)
		}
	}
	check(dense.LoadWeights(saved))
	wantSame(t, "the weights that were saved", train(t, dense, 0, nil).Weights, got.Weights)
}

// routed sorts its rows by their first element, does something with them, and puts them back.
func routed(between func(b *nn.Builder, sorted, unsorted, keys *ir.Value) *ir.Value) job {
	return job{micro: 4, Job: dscc.Job{Loss: passes.MSE}, define: func(b *nn.Builder, batch int) {
		x := b.Linear("first", b.Input("x", ir.F32, batch, 4), 4)
		keys := b.Cast(b.Reshape(b.Narrow(x, 1, 0, 1), batch), ir.I32)
		b.Output("y", b.Unpermute(between(b, b.Permute(x, keys, 2), x, keys), keys, 2))
	}}
}

func TestSortedRowsMayNotSeeEachOtherInAShortBatch(t *testing.T) {
	t.Parallel()
	grouped := func(b *nn.Builder, x, keys *ir.Value) *ir.Value {
		return b.GroupedMatMul(ir.Rows, x, b.Param("w", nn.Normal(1), 2, 4, 4), b.GroupEnds(keys, 2))
	}
	for name, between := range map[string]func(b *nn.Builder, sorted, unsorted, keys *ir.Value) *ir.Value{
		"":                  func(b *nn.Builder, x, _, keys *ir.Value) *ir.Value { return b.ReLU(grouped(b, x, keys)) },
		"unsorted rows":     func(b *nn.Builder, x, y, _ *ir.Value) *ir.Value { return b.Add(x, y) },
		"a mean":            func(b *nn.Builder, x, _, _ *ir.Value) *ir.Value { return b.Sub(x, b.Mean(x, 0)) },
		"a bias by place":   func(b *nn.Builder, x, _, _ *ir.Value) *ir.Value { return b.Add(x, b.Param("b", nn.Normal(1), 4, 1)) },
		"other ends":        func(b *nn.Builder, x, _, keys *ir.Value) *ir.Value { return grouped(b, x, b.Mul(keys, keys)) },
		"no sort":           func(b *nn.Builder, _, y, _ *ir.Value) *ir.Value { return y },
		"another row's sum": func(b *nn.Builder, x, _, _ *ir.Value) *ir.Value { return b.MatMul(x, x) },
	} {
		if s := routed(between).compile(t).Settings(); s.Padding != (name == "") {
			t.Errorf("with %q, the batch may be short: %v", name, s.Padding)
		}
	}
}

// The count is of every multiply-add, and of the elements that every other op in a kernel computes or sums.
func TestExpertsCostWhatTheirTokensCost(t *testing.T) {
	t.Parallel()
	const tokens = 1 << 20 // so many that routing would show if it grew faster than they do
	cost := func(fields string) (work, activations float64) {
		dir := t.TempDir()
		check(os.WriteFile(filepath.Join(dir, "config.json"), []byte(`{"vocab_size": 16, "hidden_size": 512, "num_hidden_layers": 1, "head_dim": 2,
			"num_attention_heads": 1, "num_key_value_heads": 1, `+fields+"}"), 0o666))
		m := must(must(hf.Open(dir)).Build(hf.Options{Batch: tokens / 4, Length: 4}))
		var final *ir.Module
		must(dscc.Compile(m, dscc.Job{Loss: passes.CausalLM, Set: []string{fmt.Sprint("train_batch_size=", tokens/4)},
			AfterPass: func(_ string, m *ir.Module) { final = m }})).Close()
		for _, call := range slices.Concat(final.Func("forward").Values, final.Func("backward").Values) {
			if call.Op != ir.OpCall {
				continue
			}
			for _, v := range call.Kernel.Values {
				if v.Op == ir.OpMatMul {
					work += float64(v.MultiplyAdds())
				} else if class := v.Op.Class(); class == ir.Elementwise || class == ir.Reduction {
					work += float64(max(v.Size(), v.Args[0].Size()))
				}
			}
		}
		for _, g := range final.WithRole(ir.Activation) {
			activations += float64(g.Bytes())
		}
		return work, activations
	}
	denseWork, denseActivations := cost(`"model_type": "mistral", "intermediate_size": 2048`)
	for _, experts := range []int{8, 64} {
		work, activations := cost(fmt.Sprint(`"model_type": "mixtral", "intermediate_size": 1024, "num_local_experts": `, experts))
		if work > 1.03*denseWork || activations > 1.15*denseActivations {
			t.Errorf("%d experts take %.3f of the work of a dense layer as wide as two, and %.3f of its activations", experts, work/denseWork, activations/denseActivations)
		}
	}
}
