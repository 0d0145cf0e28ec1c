package nn

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
)

var near = cmpopts.EquateApprox(1e-5, 1e-5)

func built(t *testing.T) func(*ir.Module, error) *ir.Module {
	return func(m *ir.Module, err error) *ir.Module {
		t.Helper()
		if err == nil {
			err = m.Verify()
		}
		if err != nil {
			t.Fatal(err)
		}
		return m
	}
}

// run returns the first output, given the first input if there is one.
func run(t *testing.T, m *ir.Module, input ...float64) []float64 {
	t.Helper()
	state := interp.State{}
	if inputs := m.WithRole(ir.Input); len(inputs) > 0 {
		state[inputs[0]] = ir.TensorOf(inputs[0].Type, input...)
	}
	if err := state.Run(m, ir.Model); err != nil {
		t.Fatal(err)
	}
	return state.Get(m.WithRole(ir.Output)[0]).Floats()
}

func TestByHand(t *testing.T) {
	row := func(b *Builder, values ...float64) *ir.Value {
		return b.Const(ir.TensorOf(ir.TypeOf(ir.F32, len(values)), values...))
	}
	// Three positions, which give class 1 the probabilities 1/2, 3/4 and 1/8.
	logits := func(b *Builder) *ir.Value {
		return b.Reshape(row(b, 0, 0, 0, math.Log(3), math.Log(7), 0), 1, 3, 2)
	}
	labels := func(b *Builder, values ...int) *ir.Value {
		return b.Const(ir.TensorOf(ir.TypeOf(ir.I64, 1, 3), values...))
	}
	for name, test := range map[string]struct {
		build func(*Builder) *ir.Value
		want  []float64
	}{
		"ReLU":     {func(b *Builder) *ir.Value { return b.ReLU(row(b, -1, 0, 2)) }, []float64{0, 0, 2}},
		"GELU":     {func(b *Builder) *ir.Value { return b.GELU(row(b, -1, 2)) }, []float64{-0.158655, 1.954500}},
		"GELUTanh": {func(b *Builder) *ir.Value { return b.GELUTanh(row(b, -1, 2)) }, []float64{-0.158808, 1.954598}},
		"SiLU":     {func(b *Builder) *ir.Value { return b.SiLU(row(b, math.Log(3))) }, []float64{0.75 * math.Log(3)}},
		"LayerNorm": {func(b *Builder) *ir.Value {
			return b.LayerNorm("n", row(b, 1, 2), Epsilon(0.75), BiasInit(Constant(2)))
		}, []float64{1.5, 2.5}},
		"RMSNorm": {func(b *Builder) *ir.Value { return b.RMSNorm("n", row(b, 1, -7), WeightInit(Constant(2))) }, []float64{0.4, -2.8}},
		"attention sees ahead unless causal": {func(b *Builder) *ir.Value {
			return b.SelfAttention("a", b.Reshape(row(b, 0, 2), 1, 2, 1), 1, WeightInit(Constant(1)), NoBias())
		}, []float64{1, 2 / (1 + math.Exp(-4))}},
		"Flatten": {func(b *Builder) *ir.Value { return b.Sum(b.Flatten(logits(b)), 1) }, []float64{math.Log(21)}},
		"MSE":     {func(b *Builder) *ir.Value { return b.MSELoss(row(b, 1, 2), row(b, 2, 5)) }, []float64{5}},
		"cross-entropy": {func(b *Builder) *ir.Value { return b.CrossEntropyLoss(logits(b), labels(b, 1, -100, 1)) },
			[]float64{math.Log(2*8) / 2}},
		"no label counts": {func(b *Builder) *ir.Value { return b.CrossEntropyLoss(logits(b), labels(b, -100, -100, -100)) }, []float64{0}},
		"causal LM":       {func(b *Builder) *ir.Value { return b.CausalLMLoss(logits(b), labels(b, 1, 1, 0)) }, []float64{math.Log(2*4) / 2}},
	} {
		m := built(t)(Build(0, func(b *Builder) { b.Output("y", test.build(b)) }))
		if got := run(t, m); !cmp.Equal(got, test.want, near) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}

// reference computes layers in plain loops, from a model's parameters by name.
type reference struct{ *ir.Module }

func (r reference) param(name string) []float64 {
	t, _ := ir.ReadAll(r.Global(ir.Param, name).Init) // a seeded source cannot fail
	return t.Floats()
}

func dot(x, y []float64) (sum float64) {
	for i := range x {
		sum += x[i] * y[i]
	}
	return sum
}

func each(x []float64, f func(i int, x float64) float64) []float64 {
	y := make([]float64, len(x))
	for i := range x {
		y[i] = f(i, x[i])
	}
	return y
}

func add(x, y []float64) []float64 {
	return each(x, func(i int, x float64) float64 { return x + y[i] })
}

func (r reference) times(weight string, x []float64) (y []float64) {
	for row := range slices.Chunk(r.param(weight), len(x)) {
		y = append(y, dot(row, x))
	}
	return y
}

func (r reference) linear(prefix string, x []float64) []float64 {
	return add(r.times(prefix+"weight", x), r.param(prefix+"bias"))
}

func (r reference) norm(prefix string, x []float64) []float64 {
	n, w := float64(len(x)), r.param(prefix+"weight")
	mean := dot(x, slices.Repeat([]float64{1 / n}, len(x)))
	deviation := math.Sqrt(dot(x, x)/n - mean*mean + 1e-5)
	return add(each(x, func(i int, x float64) float64 { return (x - mean) / deviation * w[i] }), r.param(prefix+"bias"))
}

// attend takes the packed query, key and value of each position so far, and attends from the last.
func attend(past [][]float64, width, size int) (y []float64) {
	for at := 0; at < width; at += size {
		mixed, total := make([]float64, size), 0.0
		for _, p := range past {
			weight := math.Exp(dot(past[len(past)-1][at:at+size], p[width+at:]) / math.Sqrt(float64(size)))
			mixed = each(mixed, func(i int, x float64) float64 { return x + weight*p[2*width+at+i] })
			total += weight
		}
		y = append(y, each(mixed, func(_ int, x float64) float64 { return x / total })...)
	}
	return y
}

// gpt reads one token at a time, so it cannot see ahead.
func (r reference) gpt(c GPTConfig, tokens []float64) (logits []float64) {
	past := make([][][]float64, c.Layers)
	for position, token := range tokens {
		x := add(r.param("transformer.wte.weight")[int(token)*c.Width:][:c.Width], r.param("transformer.wpe.weight")[position*c.Width:])
		for i := range past {
			h := fmt.Sprintf("transformer.h.%d.", i)
			past[i] = append(past[i], r.linear(h+"attn.in_proj_", r.norm(h+"ln_1.", x)))
			x = add(x, r.linear(h+"attn.out_proj.", attend(past[i], c.Width, c.Width/c.Heads)))
			hidden := each(r.linear(h+"mlp.c_fc.", r.norm(h+"ln_2.", x)), func(_ int, x float64) float64 {
				return x / 2 * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(x+0.044715*x*x*x)))
			})
			x = add(x, r.linear(h+"mlp.c_proj.", hidden))
		}
		logits = append(logits, r.times("transformer.wte.weight", r.norm("transformer.ln_f.", x))...)
	}
	return logits
}

func TestGPT(t *testing.T) {
	c := GPTConfig{Batch: 2, Context: 4, Vocab: 7, Width: 6, Heads: 2, Layers: 2}
	m := built(t)(GPT(c))
	// Zero biases and unit gains would hide mistakes.
	for _, p := range m.WithRole(ir.Param) {
		p.Init = Uniform(1).source(p.Type, 1, p.Name)
	}
	tokens := []float64{3, 1, 4, 1, 5, 0, 2, 6}
	want := slices.Concat(reference{m}.gpt(c, tokens[:4]), reference{m}.gpt(c, tokens[4:]))
	if diff := cmp.Diff(want, run(t, m, tokens...), near); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestGPTDropout(t *testing.T) {
	m := built(t)(GPT(GPTConfig{Batch: 1, Context: 2, Vocab: 3, Width: 2, Heads: 1, Layers: 1, Dropout: 0.25}))
	streams := map[int]string{}
	for _, v := range m.Func(ir.Model).Values {
		if v.Rate == 0.25 {
			streams[v.Stream] = v.Scope
		}
	}
	want := map[int]string{1: "transformer", 2: "transformer.h.0.attn", 3: "transformer.h.0", 4: "transformer.h.0.mlp"}
	if !cmp.Equal(streams, want) {
		t.Errorf("dropout is at %v, want %v", streams, want)
	}
}

func TestMLP(t *testing.T) {
	m := built(t)(MLP(MLPConfig{Batch: 1, Sizes: []int{3, 9, 8}}))
	r, x := reference{m}, []float64{1, -2, 3}
	want := r.linear("2.", each(r.linear("0.", x), func(_ int, x float64) float64 { return max(x, 0) }))
	if got := run(t, m, x...); !cmp.Equal(got, want, near) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestInitialisation(t *testing.T) {
	model := func(seed uint64, layers ...string) reference {
		return reference{built(t)(Build(seed, func(b *Builder) {
			x := b.Embedding("embed", b.Input("ids", ir.I64, 1, 1), 100, 100)
			for _, name := range layers {
				x = b.Linear(name, x, 100)
			}
			b.Output("y", b.SelfAttention("attn", x, 1))
		}))}
	}
	r := model(1, "a", "b")
	for name, want := range map[string]float64{
		"embed.weight": 1, "a.weight": 0.1 / math.Sqrt(3), "attn.in_proj_weight": math.Sqrt(2.0 / 400),
		"attn.out_proj.weight": 0.1 / math.Sqrt(3), "attn.in_proj_bias": 0, "attn.out_proj.bias": 0,
	} {
		w := r.param(name)
		if got := math.Sqrt(dot(w, w) / float64(len(w))); math.Abs(got-want) > 0.03*want {
			t.Errorf("%s has a deviation of %v, want %v", name, got, want)
		}
	}
	if !slices.Equal(r.param("b.weight"), model(1, "b").param("b.weight")) {
		t.Error("one layer's first value depends on another layer")
	}
	if slices.Equal(r.param("a.weight"), r.param("b.weight")) || slices.Equal(r.param("b.weight"), model(2, "b").param("b.weight")) {
		t.Error("first values do not depend on the name and the seed")
	}
}

func TestMistakes(t *testing.T) {
	never := func(*rand.Rand) float64 { panic("drawn") }
	for want, define := range map[string]func(b *Builder, x *ir.Value){
		"no output":                            func(*Builder, *ir.Value) {},
		`in "a": there is already a param`:     func(b *Builder, x *ir.Value) { b.Linear("a", b.Linear("a", x, 3), 3) },
		`in "a": param "a.weight" is f32[0,3]`: func(b *Builder, x *ir.Value) { b.Linear("a", x, 0) },
		`in "a.b": add of`:                     func(b *Builder, x *ir.Value) { b.In("a.b", func() { b.Add(x, b.Linear("c", x, 4)) }) },
		`does not take the option "Causal"`:    func(b *Builder, x *ir.Value) { b.Linear("a", x, 1, Causal()) },
		`no parameter "w"`:                     func(b *Builder, x *ir.Value) { b.Linear("a", x, 1, Tie("w")) },
		`cannot tie a weight of [1,4]`:         func(b *Builder, x *ir.Value) { b.Linear("b", b.Linear("a", x, 4), 1, Tie("a.weight")) },
		"ids must be":                          func(b *Builder, x *ir.Value) { b.Embedding("a", x, 1, 1) },
		"embed or cast":                        func(b *Builder, x *ir.Value) { b.LayerNorm("a", b.Cast(x, ir.I32)) },
		"[batch, positions, width]":            func(b *Builder, x *ir.Value) { b.SelfAttention("a", x, 1) },
		"outside [0, 1)":                       func(b *Builder, x *ir.Value) { b.Dropout(x, 1) },
		"one shape":                            func(b *Builder, x *ir.Value) { b.MSELoss(x, b.Sum(x, 1)) },
		"over the limit":                       func(b *Builder, _ *ir.Value) { b.Param("w", never, 1<<18, 1<<18) },
	} {
		_, err := Build(0, func(b *Builder) { define(b, b.Input("x", ir.F32, 2, 3)) })
		if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want bad input with %s", err, want)
		}
	}
}
