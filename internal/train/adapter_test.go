package train

import (
	"path/filepath"
	"testing"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
)

func TestAProgramReadsItsAdapterBackFromItsFolder(t *testing.T) {
	digits, err := data.Open("../../testdata/data/digits.safetensors")
	check(t, err)
	defer digits.Close()
	var losses []float64
	for _, o := range []Options{{Steps: 3}, {Steps: 3, DiscardWeights: true, Save: filepath.Join(t.TempDir(), "adapter")}} {
		p, err := driver.Load("../../testdata/models/mlp.onnx", driver.Job{Loss: passes.CrossEntropy, Set: []string{"dscc.lora.r=2"}, InputShapes: digits.Shapes()})
		check(t, err)
		_, err = Train(t.Context(), p, digits, o)
		check(t, err)
		result, err := Evaluate(t.Context(), p, digits, EvalOptions{})
		check(t, err)
		check(t, p.Close())
		losses = append(losses, result.Loss)
	}
	if losses[0] != losses[1] {
		t.Errorf("the loss is %v with the weights kept, and %v with them read back", losses[0], losses[1])
	}
}
