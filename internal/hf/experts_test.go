package hf

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
)

const mixtureTokens, mixtureWidth, mixtureInner, mixtureExperts, mixtureChoices = 6, 4, 3, 5, 3

// mixture is one block of experts that has run on seeded numbers. The last token is padding.
type mixture map[string][]float64

func runMixture(t *testing.T, fields string, routerScale float64) mixture {
	t.Helper()
	dir, config := t.TempDir(), fmt.Sprintf(`{"hidden_size": %d, "intermediate_size": %d, "moe_intermediate_size": %[2]d, "num_local_experts": %d,
		"num_experts_per_tok": %d, "num_attention_heads": 1, "num_key_value_heads": 1, "hidden_act": "tanh", %s}`,
		mixtureWidth, mixtureInner, mixtureExperts, mixtureChoices, fields)
	err := os.WriteFile(filepath.Join(dir, ConfigFile), []byte(config), 0o666)
	model, opening := Open(dir)
	if err = cmp.Or(err, opening); err != nil {
		t.Fatal(err)
	}
	m, err := model.build(Options{}, func(g *graph) {
		x := g.Input("x", ir.F32, 1, mixtureTokens, mixtureWidth)
		g.mask = g.Const(ir.TensorOf(ir.TypeOf(ir.I64, 1, mixtureTokens), 1, 1, 1, 1, 1, 0))
		g.Output("y", g.experts(x))
		g.balanceExperts()
	})
	if err != nil {
		t.Fatal(err)
	}
	state, numbers, names := interp.State{}, rand.New(rand.NewPCG(3, 4)), []string{"x", "router", "gate", "up", "down"}
	given, values := slices.Concat(m.WithRole(ir.Input), m.WithRole(ir.Param)), mixture{}
	for i, g := range given {
		state[g] = ir.NewTensor(g.Type)
		for at := range g.Size() {
			if state[g].SetFloat(at, numbers.NormFloat64()); names[i] == "router" {
				state[g].SetFloat(at, routerScale*state[g].Float(at))
			}
		}
		values[names[i]] = state[g].Floats()
	}
	if err := state.Run(m, ir.Model); err != nil {
		t.Fatal(err)
	}
	for g, value := range state {
		values[g.Name] = value.Floats()
	}
	return values
}

// times is matrix i of a stack, which has so many rows, times a vector.
func (m mixture) times(name string, i, rows int, x []float64) []float64 {
	y := make([]float64, rows)
	for at, w := range m[name][i*rows*len(x):][:rows*len(x)] {
		y[at/len(x)] += w * x[at%len(x)]
	}
	return y
}

// byTheBook takes one token at a time, and also returns the unweighted balance loss.
func (m mixture) byTheBook(normalised bool) (y []float64, balance float64) {
	var choices, probabilities [mixtureExperts]float64
	y = make([]float64, len(m["x"]))
	for token := range mixtureTokens {
		x := m["x"][token*mixtureWidth:][:mixtureWidth]
		odds, order := m.times("router", 0, mixtureExperts, x), ir.AxisRange(0, mixtureExperts)
		slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(odds[b], odds[a]) })
		var all, chosen float64
		for rank, e := range order {
			odds[e] = math.Exp(odds[e])
			if all += odds[e]; rank < mixtureChoices || !normalised {
				chosen += odds[e]
			}
		}
		for _, e := range order[:mixtureChoices] {
			inner := m.times("up", e, mixtureInner, x)
			for i, gate := range m.times("gate", e, mixtureInner, x) {
				inner[i] *= math.Tanh(gate)
			}
			for i, out := range m.times("down", e, mixtureWidth, inner) {
				y[token*mixtureWidth+i] += odds[e] / chosen * out
			}
		}
		for rank, e := range order {
			if real := float64(mixtureTokens - 1); token < mixtureTokens-1 {
				if probabilities[e] += odds[e] / all / real; rank < mixtureChoices {
					choices[e] += 1 / real
				}
			}
		}
	}
	for e := range mixtureExperts {
		balance += mixtureExperts * choices[e] * probabilities[e]
	}
	return y, balance
}

func nearly(a, b float64) bool { return math.Abs(a-b) < 1e-5 }

func TestEachTokenGetsItsOwnExperts(t *testing.T) {
	for fields, normalised := range map[string]bool{`"model_type": "mixtral"`: true, `"model_type": "qwen3_moe"`: false} {
		for _, routerScale := range []float64{1, 0} { // with 0, every token takes the same experts
			got := runMixture(t, fields+`, "output_router_logits": true, "router_aux_loss_coef": 0.25`, routerScale)
			want, balance := got.byTheBook(normalised)
			if !slices.EqualFunc(got["y"], want, nearly) || !slices.EqualFunc(got[ir.Penalty], []float64{balance / 4}, nearly) {
				t.Errorf("%s, with a router times %v: got %.5g and %.5g, want %.5g and %.5g", fields, routerScale, got["y"], got[ir.Penalty], want, balance/4)
			}
		}
	}
}

func TestJitterMovesTheResultALittle(t *testing.T) {
	plain, shaken := runMixture(t, `"model_type": "mixtral"`, 0), runMixture(t, `"model_type": "mixtral", "router_jitter_noise": 0.001`, 0)
	alike := func(a, b float64) bool { return math.Abs(a-b) < 0.02 }
	if slices.EqualFunc(plain["y"], shaken["y"], nearly) || !slices.EqualFunc(plain["y"], shaken["y"], alike) || plain[ir.Penalty] != nil {
		t.Errorf("got %.5g with jitter, and %.5g and a penalty of %v without", shaken["y"], plain["y"], plain[ir.Penalty])
	}
}
