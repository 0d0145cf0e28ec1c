package train

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/show"
)

// ErrNotFinite means that a loss or a prediction is NaN or infinite.
var ErrNotFinite = errors.New("is not finite")

// notFinite is the error for a result that is NaN or infinite. It looks for the cause in the weights.
func notFinite(p *driver.Program, result string) error {
	if bad := p.NonFiniteWeights(); bad != nil {
		return fmt.Errorf("%s %w, because the weights are not, in %s; use earlier weights or a checkpoint", result, ErrNotFinite, show.Names(bad))
	}
	return notFiniteInData(result)
}

func notFiniteInData(result string) error {
	return fmt.Errorf("%s %w; look there for a value that is NaN or huge, or if the job is in fp16, use bf16 or float32", result, ErrNotFinite)
}

func checkPrediction(p *driver.Program, rows Prediction) error {
	for _, name := range slices.Sorted(maps.Keys(rows.Outputs)) {
		t := rows.Outputs[name]
		if i := driver.FirstWhere(t, math.IsNaN); i >= 0 {
			return notFinite(p, fmt.Sprintf("output %q for sample %d", name, rows.First+i/(t.Size()/t.Shape[0])))
		}
	}
	return nil
}
