package bench

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

// BenchmarkCompile shows what depth and ranks cost: in the passes, and in LLVM with an empty cache.
func BenchmarkCompile(b *testing.B) {
	for _, c := range []struct{ layers, ranks int }{{12, 2}, {120, 2}, {12, 1024}} {
		b.Run(fmt.Sprintf("%d_layers/%d_ranks", c.layers, c.ranks), func(b *testing.B) {
			model := must(nn.GPT(nn.GPTConfig{Batch: 2, Context: 64, Vocab: 256, Width: 64, Heads: 2, Layers: c.layers}))
			var inPasses, inLLVM time.Duration
			for b.Loop() {
				b.Setenv("DSCC_CACHE", b.TempDir())
				start := time.Now()
				p := must(dscc.Compile(model, dscc.Job{Ranks: c.ranks, Loss: passes.CausalLM, Set: []string{"zero_optimization.stage=3", "gradient_clipping=1"}}))
				compiled := time.Now()
				must(0, p.Save(b.Context(), filepath.Join(b.TempDir(), "folder")))
				inPasses, inLLVM = inPasses+compiled.Sub(start), inLLVM+time.Since(compiled)
				b.ReportMetric(float64(must(p.Plan()).Kernels), "kernels")
			}
			b.ReportMetric(inPasses.Seconds()/float64(b.N), "passes-s")
			b.ReportMetric(inLLVM.Seconds()/float64(b.N), "llvm-s")
		})
	}
}
