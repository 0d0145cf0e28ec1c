package driver

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// ErrNotFinite means that a loss or a prediction came out as no number.
var ErrNotFinite = errors.New("is not finite")

func isFinite(x float64) bool { return !math.IsNaN(x) && !math.IsInf(x, 0) }

// firstWhere is the place of the first element of a tensor of floats that is so, or -1.
func firstWhere(t *ir.Tensor, is func(float64) bool) int {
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

// notFinite is the error for a result that is no number. It looks for the cause in the weights.
func (p *Program) notFinite(result string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	var bad []string
	for _, g := range p.weightGlobals() {
		mayMask := g.Role == ir.Buffer && !statistic.MatchString(g.Name)
		if firstWhere(g.Literal(), func(x float64) bool { return math.IsNaN(x) || !mayMask && !isFinite(x) }) >= 0 {
			bad = append(bad, g.Name)
		}
	}
	if bad != nil {
		return fmt.Errorf("%s %w, because the weights are not, in %s; use earlier weights or a checkpoint", result, ErrNotFinite, someOf(bad))
	}
	return notFiniteInData(result)
}

func notFiniteInData(result string) error {
	return fmt.Errorf("%s %w; look there for a value that is NaN or huge, or if the job is in fp16, use bf16 or float32", result, ErrNotFinite)
}

func (p *Program) checkPrediction(rows Prediction) error {
	for _, name := range slices.Sorted(maps.Keys(rows.Outputs)) {
		t := rows.Outputs[name]
		if i := firstWhere(t, math.IsNaN); i >= 0 {
			return p.notFinite(fmt.Sprintf("output %q for sample %d", name, rows.First+i/(t.Size()/t.Shape[0])))
		}
	}
	return nil
}
