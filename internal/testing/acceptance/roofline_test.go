package acceptance

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/plan"
	"github.com/dscc-dev/dscc/internal/testing/fixture"
	"github.com/dscc-dev/dscc/passes"
)

// The model is GPT-2 124M with its dropout, and the step has 32 × 1,024 tokens.
func TestAGPUStepIsMostlyMatMulsAndAttention(t *testing.T) {
	dir := t.TempDir()
	fixture.Check(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(`{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}`), 0o600))
	r, err := plan.RooflineOf(fixture.Load(t, dir, driver.Job{Target: "sm_90a", Loss: passes.CausalLM, LossOnly: true, Dims: map[string]int{"sequence": 1024},
		Set: []string{"bf16.enabled=true", "train_micro_batch_size_per_gpu=32", "gradient_clipping=1"}}))
	fixture.Check(t, err)
	if ratio := r.Seconds / r.ProductSeconds; ratio > 1.35 || r.ProductSeconds < 0.025 {
		t.Errorf("the step takes %.3f times the %.1f ms of its matmuls and attention", ratio, 1000*r.ProductSeconds)
	}
}
