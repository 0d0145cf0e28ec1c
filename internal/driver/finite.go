package driver

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

// IsFinite reports whether x is neither a NaN nor an infinity.
func IsFinite(x float64) bool { return !math.IsNaN(x) && !math.IsInf(x, 0) }

// FirstWhere is the place of the first element of a tensor of floats that is so, or -1.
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

// NonFiniteWeights names the weights that hold a NaN, or an infinity that cannot be a mask.
func (p *Program) NonFiniteWeights() (bad []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, g := range p.WeightGlobals() {
		mayMask := g.Role == ir.Buffer && !statistic.MatchString(g.Name)
		if FirstWhere(g.Literal(), func(x float64) bool { return math.IsNaN(x) || !mayMask && !IsFinite(x) }) >= 0 {
			bad = append(bad, g.Name)
		}
	}
	return bad
}
