package passes

import (
	"hash/fnv"
	"math"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// scaledValue is a tensor in a narrow type, stretched to fill that type's range. Its value is data·factor.
type scaledValue struct{ data, factor *ir.Value }

func (s scaledValue) value(b *ir.Builder) *ir.Value { return b.Mul(b.Cast(s.data, ir.F32), s.factor) }

// amaxOf is the largest magnitude in x, as a float32 scalar.
func amaxOf(b *ir.Builder, x *ir.Value) *ir.Value {
	return b.Reshape(b.Reduce(ir.OpReduceMax, b.Op(ir.OpAbs, b.Cast(x, ir.F32)), ir.AxisRange(0, x.Rank())...))
}

func isFinite(b *ir.Builder, size *ir.Value) *ir.Value {
	return b.Op(ir.OpLt, size, b.Like(size, math.Inf(1)))
}

// stretch multiplies x by 2^floor(log2(max/amax)), in float32. An 8-bit cast saturates, which would
// hide an overflow, so the factor is NaN unless the true amax is finite.
func stretch(b *ir.Builder, x *ir.Value, dtype ir.DType, amax, trueAmax *ir.Value) scaledValue {
	const extreme = 0x1p100
	ratio := b.Div(b.Like(amax, dtype.Max()), amax)
	scale := floorToPowerOfTwo(b, b.Op(ir.OpMin, b.Op(ir.OpMax, ratio, b.Like(amax, 1/extreme)), b.Like(amax, extreme)))
	factor := b.Select(isFinite(b, trueAmax), b.Div(b.Like(amax, 1), scale), b.Like(amax, math.NaN()))
	return scaledValue{b.Mul(b.Cast(x, ir.F32), scale), factor}
}

// quantize stretches x and rounds it to nearest.
func quantize(b *ir.Builder, x *ir.Value, dtype ir.DType, amax, trueAmax *ir.Value) scaledValue {
	s := stretch(b, x, dtype, amax, trueAmax)
	return scaledValue{b.Cast(s.data, dtype), s.factor}
}

// roundStochastically rounds x to one of its two neighbours in dtype, given noise that is uniform in [0, 1).
// The result's mean is x, so steps that are far smaller than the gap between neighbours still add up.
// A value that dtype holds does not change.
//
// What is below half the least subnormal becomes zero. To round that up, however rarely, would give Adam
// a first moment that is many times too large for its second.
func roundStochastically(b *ir.Builder, x, noise *ir.Value, dtype ir.DType) *ir.Value {
	size := b.Op(ir.OpAbs, x)
	gap := b.Scale(floorToPowerOfTwo(b, b.Op(ir.OpMax, size, b.Like(x, dtype.MinNormal()))), dtype.Epsilon())
	steps := b.Div(x, gap)
	below := b.Op(ir.OpFloor, steps)
	rounded := b.Mul(b.Add(below, b.Cast(b.Op(ir.OpLt, noise, b.Sub(steps, below)), ir.F32)), gap)
	underflows := b.Op(ir.OpLt, size, b.Like(x, dtype.MinNormal()*dtype.Epsilon()/2))
	return b.Cast(b.Select(underflows, x, rounded), dtype)
}

// roundingNoise is uniform in [0, 1), for each element of g. It depends only on the update's number and
// g's name, so replicas and tied copies stay bit-equal, and a resumed run repeats it.
func roundingNoise(b *ir.Builder, g *ir.Global) *ir.Value {
	name, scalar := fnv.New64a(), ir.TypeOf(ir.I64)
	name.Write([]byte(g.Name))
	key := b.Add(b.Load(b.Module.Declare(ir.Control, program.RoundingKey, scalar)), b.Const(ir.TensorOf(scalar, int64(name.Sum64()))))
	return b.Op(ir.OpRandom, key, b.Reshape(b.Iota(ir.TypeOf(ir.I64, g.Size()), 0), g.Shape...))
}

// floorToPowerOfTwo is exact for a positive float32, as log and pow are not: 2²³+1 times x has the
// wanted power as the gap to the float below it.
func floorToPowerOfTwo(b *ir.Builder, x *ir.Value) *ir.Value {
	big := b.Scale(x, 0x1p23+1)
	return b.Sub(big, b.Scale(big, 1-0x1p-24))
}

// factorOf is the global that holds the factor of a scaled one.
func factorOf(m *ir.Module, g *ir.Global) *ir.Global {
	return m.Declare(ir.Scaling, ir.FactorName(g.Role, g.Name), ir.TypeOf(ir.F32))
}

func loadScaled(b *ir.Builder, g *ir.Global) scaledValue {
	return scaledValue{b.Load(g), b.Load(factorOf(b.Module, g))}
}

// loadValue is the value of g, scaled or not.
func loadValue(b *ir.Builder, g *ir.Global) *ir.Value {
	if g.Scaled {
		return loadScaled(b, g).value(b)
	}
	return b.Load(g)
}

// storeValue gives g a value, and returns what a load will find. Each rank scales its own shard.
func storeValue(b *ir.Builder, g *ir.Global, x *ir.Value) *ir.Value {
	if !g.Scaled {
		b.Store(g, x)
		return x
	}
	amax := amaxOf(b, x)
	s := stretch(b, x, g.DType, amax, amax)
	s.data = roundStochastically(b, s.data, roundingNoise(b, g), g.DType)
	b.Store(g, s.data)
	b.Store(factorOf(b.Module, g), s.factor)
	return s.value(b)
}

// quantizeShared is quantize, for a parameter or its gradient, under a scale that a group of ranks agree on.
func quantizeShared(b *ir.Builder, x *ir.Value, dtype ir.DType, param, group string) scaledValue {
	amax := amaxOf(b, x)
	if group != "" {
		amax = b.Communicate(ir.OpAllMax, about(param, ir.ForStatistics, group), amax)[0]
	}
	return quantize(b, x, dtype, amax, amax)
}
