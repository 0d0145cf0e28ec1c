package nn

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/ir"
)

func TestImageLayersByHand(t *testing.T) {
	one, two := WeightInit(Constant(1)), []int{2}
	for name, test := range map[string]struct {
		build func(b *Builder, x *ir.Value) *ir.Value
		want  []float64
	}{
		"Conv": {func(b *Builder, x *ir.Value) *ir.Value {
			return b.Conv("c", x, 1, two, one, BiasInit(Constant(100)), Stride(2), Padding(1))
		}, []float64{106, 120, 110}},
		"dilated, depthwise Conv": {func(b *Builder, x *ir.Value) *ir.Value {
			return b.Conv("c", x, 2, two, one, NoBias(), Groups(2), Dilation(3))
		}, []float64{4, 12}},
		"ConvTranspose": {func(b *Builder, x *ir.Value) *ir.Value {
			return b.ConvTranspose("c", x, 1, []int{3}, one, NoBias(), Stride(2), Padding(1), OutputPadding(1))
		}, []float64{6, 16, 10, 20, 10, 20, 10, 10}},
		"MaxPool": {func(b *Builder, x *ir.Value) *ir.Value { return b.MaxPool(b.Scale(x, -1), two, Padding(1)) }, []float64{-1, -1, -3, -5, -7, -7}},
		"AvgPool": {func(b *Builder, x *ir.Value) *ir.Value { return b.AvgPool(x, two, Padding(1)) }, []float64{0.5, 2, 1.5, 2.5, 8, 3.5}},
		"GroupNorm": {func(b *Builder, x *ir.Value) *ir.Value {
			return b.GroupNorm("n", b.Narrow(x, 2, 0, 2), 2, Epsilon(0))
		}, []float64{-1, 1, -1, 1}},
		"BatchNorm": {func(b *Builder, x *ir.Value) *ir.Value {
			return b.BatchNorm("n", b.Narrow(x, 2, 1, 2), Epsilon(0), WeightInit(Constant(2)))
		}, []float64{2, -2, -2, 2}},
	} {
		t.Run(name, func(t *testing.T) {
			m := built(t)(Build(0, func(b *Builder) { b.Output("y", test.build(b, b.Input("x", ir.F32, 1, 2, 4))) }))
			if diff := cmp.Diff(test.want, run(t, m, 1, 3, 1, 3, 5, 7, 9, 7), near); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestImageLayersHavePyTorchsState(t *testing.T) {
	m := built(t)(Build(0, func(b *Builder) {
		x := b.BatchNorm("bn", b.Conv("down", b.Input("x", ir.F32, 2, 4, 5, 5), 6, []int{3, 2}, Groups(2), NoBias()))
		b.Output("y", b.ConvTranspose("up", x, 9, []int{2}, Groups(3)))
	}))
	var state []string
	for _, g := range append(m.WithRole(ir.Param), m.WithRole(ir.Buffer)...) {
		state = append(state, g.Name+g.Shape.String())
	}
	const want = "down.weight[6,2,3,2] bn.weight[6] bn.bias[6] up.weight[6,3,2,2] up.bias[9] bn.running_mean[6] bn.running_var[6]"
	if got := strings.Join(state, " "); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestImageLayersExplainMistakes(t *testing.T) {
	for phrase, option := range map[string]Option{
		"3 groups do not divide": Groups(3), "the stride is [1 1 1]": Stride(1, 1, 1), "covers 7 does not fit": Dilation(3), "the padding is [-1 -1]": Padding(-1),
	} {
		_, err := Build(0, func(b *Builder) { b.Output("y", b.Conv("c", b.Input("x", ir.F32, 1, 4, 5, 5), 4, []int{3}, option)) })
		if err == nil || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v, want %q", err, phrase)
		}
	}
}
