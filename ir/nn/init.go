package nn

import (
	"hash/fnv"
	"math/rand/v2"
	"reflect"

	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// Init draws one element of a parameter's first value. [Constant], [Normal] and [Uniform] are drawn only when and
// where a rank needs them. A function of your own may keep state, so it is called once for each element as the model is built.
type Init func(*rand.Rand) float64

// Constant is x everywhere.
func Constant(x float64) Init { return distribution(func(*rand.Rand) float64 { return x }).draw }

// Normal has mean 0 and this standard deviation.
func Normal(std float64) Init {
	return distribution(func(r *rand.Rand) float64 { return std * r.NormFloat64() }).draw
}

// Uniform lies between -bound and bound.
func Uniform(bound float64) Init {
	return distribution(func(r *rand.Rand) float64 { return bound * (2*r.Float64() - 1) }).draw
}

// distribution is an Init that depends on nothing but its generator, so drawing it again gives the same values.
type distribution func(*rand.Rand) float64

func (d distribution) draw(r *rand.Rand) float64 { return d(r) }

// isDistribution relies on all values of one method sharing their code.
func (init Init) isDistribution() bool {
	return reflect.ValueOf(init).Pointer() == reflect.ValueOf(Constant(0)).Pointer()
}

// source gives each name its own stream, so that adding a layer changes no other.
func (init Init) source(t ir.Type, seed uint64, name string) ir.Source {
	hash := fnv.New64a()
	hash.Write([]byte(name))
	start := rand.NewPCG(seed, hash.Sum64())
	if init.isDistribution() {
		return weights.Seeded(t, *start, init)
	}
	random, out := rand.New(start), ir.NewTensor(t)
	for i := range t.Size() {
		out.SetFloat(i, init(random))
	}
	return out
}
