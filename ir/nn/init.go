package nn

import (
	"hash/fnv"
	"math/rand/v2"

	"github.com/dscc-dev/dscc/ir"
)

// Init draws one element of a parameter's first value.
type Init func(*rand.Rand) float64

// Constant is x everywhere.
func Constant(x float64) Init { return func(*rand.Rand) float64 { return x } }

// Normal has mean 0 and this standard deviation.
func Normal(std float64) Init { return func(r *rand.Rand) float64 { return std * r.NormFloat64() } }

// Uniform lies between -bound and bound.
func Uniform(bound float64) Init {
	return func(r *rand.Rand) float64 { return bound * (2*r.Float64() - 1) }
}

// draw gives each name its own stream, so that adding a layer changes no other.
func (init Init) draw(t ir.Type, seed uint64, name string) *ir.Tensor {
	hash := fnv.New64a()
	hash.Write([]byte(name))
	random, out := rand.New(rand.NewPCG(seed, hash.Sum64())), ir.NewTensor(t)
	for i := range t.Size() {
		out.SetFloat(i, init(random))
	}
	return out
}
