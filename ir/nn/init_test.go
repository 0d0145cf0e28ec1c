package nn

import (
	"hash/fnv"
	"math/rand/v2"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

func paramOf(t *testing.T, init Init, size int) *ir.Global {
	t.Helper()
	m, err := Build(7, func(b *Builder) { b.Output("y", b.Param("w", init, size)) })
	if err != nil {
		t.Fatal(err)
	}
	return m.Global(ir.Param, "w")
}

func TestDistributionsAreDrawnLazilyFromTheParametersOwnStream(t *testing.T) {
	for _, init := range []Init{Constant(3), Normal(0.5), Uniform(2)} {
		if paramOf(t, init, maxParam).Literal() != nil {
			t.Error("a first value was drawn as the model was built")
		}
		name := fnv.New64a()
		name.Write([]byte("w"))
		random, want := rand.New(rand.NewPCG(7, name.Sum64())), ir.NewTensor(ir.TypeOf(ir.F32, 100))
		for i := range want.Size() {
			want.SetFloat(i, init(random))
		}
		if got, err := ir.ReadAll(paramOf(t, init, 100).Init); err != nil || !got.Equal(want) {
			t.Errorf("got %v and %v, want %v", got, err, want)
		}
	}
}

func TestAnInitOfYourOwnMayKeepState(t *testing.T) {
	calls := 0
	g := paramOf(t, func(*rand.Rand) float64 { calls++; return float64(calls) }, 3)
	for range 2 {
		if got, err := ir.ReadAll(g.Init); err != nil || !got.Equal(ir.TensorOf(g.Type, 1, 2, 3)) {
			t.Errorf("got %v and %v, want 1, 2, 3", got.Floats(), err)
		}
	}
}
