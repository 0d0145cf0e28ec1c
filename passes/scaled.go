package passes

import (
	"math"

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

// quantize scales x by 2^floor(log2(max/amax)) and rounds it. An 8-bit cast saturates, which would
// hide an overflow, so the factor is NaN unless the true amax is finite.
func quantize(b *ir.Builder, x *ir.Value, dtype ir.DType, amax, trueAmax *ir.Value) scaledValue {
	const extreme = 0x1p100
	ratio := b.Div(b.Like(amax, dtype.Max()), amax)
	scale := floorToPowerOfTwo(b, b.Op(ir.OpMin, b.Op(ir.OpMax, ratio, b.Like(amax, 1/extreme)), b.Like(amax, extreme)))
	factor := b.Select(isFinite(b, trueAmax), b.Div(b.Like(amax, 1), scale), b.Like(amax, math.NaN()))
	return scaledValue{b.Cast(b.Mul(b.Cast(x, ir.F32), scale), dtype), factor}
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
	s := quantize(b, x, g.DType, amax, amax)
	b.Store(g, s.data)
	b.Store(factorOf(b.Module, g), s.factor)
	return s.value(b)
}

// quantizeShared is quantize under a scale that a group of ranks agree on.
func quantizeShared(b *ir.Builder, x *ir.Value, dtype ir.DType, group string) scaledValue {
	amax := amaxOf(b, x)
	if group != "" {
		amax = b.Await(b.Start(ir.OpAllMax, group, amax))[0]
	}
	return quantize(b, x, dtype, amax, amax)
}
