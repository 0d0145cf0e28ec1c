package bench

import (
	"fmt"
	"testing"
)

// BenchmarkPlanMemory shows the command's peak resident memory for a plan at a large micro-batch, over that at 8.
func BenchmarkPlanMemory(b *testing.B) {
	command := commandToMeasure(b)
	for _, model := range []string{"gpt2", "llama"} {
		for _, batch := range []int{10240, 1 << 20} {
			b.Run(fmt.Sprint(model, "/", batch), func(b *testing.B) {
				peak := func(batch int) float64 {
					bytes, _ := measure(b, command, "plan", "../testdata/models/"+model+".onnx", "--loss", "causal_lm",
						"--set", fmt.Sprint("train_micro_batch_size_per_gpu=", batch))
					return float64(bytes)
				}
				for b.Loop() {
					small, large := peak(8), peak(batch)
					b.ReportMetric(large/1e6, "MB")
					b.ReportMetric(large/small, "times-batch-8")
				}
			})
		}
	}
}
