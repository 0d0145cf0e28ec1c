package driver

import (
	"math"

	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// IsFinite reports whether x is neither a NaN nor an infinity.
func IsFinite(x float64) bool { return !math.IsNaN(x) && !math.IsInf(x, 0) }

// FirstWhere is the position of the first element of a tensor of floats that passes a test, or -1.
func FirstWhere(t *ir.Tensor, is func(float64) bool) int {
	if t == nil || !t.DType.IsFloat() {
		return -1
	}
	for i := range t.Size() {
		if is(t.Float(i)) {
			return i
		}
	}
	return -1
}

// NonFiniteWeights names the weights that hold a NaN, or an infinity that cannot be a mask. It passes over any that cannot be read.
func (p *Program) NonFiniteWeights() (bad []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, g := range p.WeightGlobals() {
		if g.Init == nil || !g.DType.IsFloat() {
			continue
		}
		mayMask := g.Role == ir.Buffer && !weights.IsStatistic(g.Name)
		value := weights.As(p.firstValue(g), weights.ValueType(g.Role, g.WholeType()).DType)
		if found, _ := weights.Contains(value, func(_ int, x float64) bool { return math.IsNaN(x) || !mayMask && !IsFinite(x) }); found {
			bad = append(bad, g.Name)
		}
	}
	return bad
}
