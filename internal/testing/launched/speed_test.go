package launched

import (
	"encoding/json"
	"flag"
	"slices"
	"strings"
	"testing"
)

var job = flag.String("job", gpt2+" --steps 100", "the arguments of dscc train, for the benchmark")

// BenchmarkSpeed gives the speed of two ranks over each library, as a share of that of two local ranks.
// The three take turns, and each is judged by its median step.
func BenchmarkSpeed(b *testing.B) {
	needLaunchers(b)
	dir, steps := b.TempDir(), map[string][]float64{}
	measure := func(name, launcher string) {
		succeed(b, words(launcher, binary, "train", *job, "--ranks 2 --threads 1 --log", dir+"/log")...)
		const warmUp = 3
		for _, line := range slices.Collect(strings.Lines(contents(dir, "log")))[warmUp:] {
			var step struct{ Seconds float64 }
			check(json.Unmarshal([]byte(line), &step))
			steps[name] = append(steps[name], step.Seconds)
		}
	}
	for b.Loop() {
		measure("local", "")
		for _, library := range libraries {
			measure(library, "mpirun."+library+" -n 2")
		}
	}
	median := func(name string) float64 { return slices.Sorted(slices.Values(steps[name]))[len(steps[name])/2] }
	b.ReportMetric(1000*median("local"), "ms/local-step")
	for _, library := range libraries {
		b.ReportMetric(100*median("local")/median(library), "%-"+library)
	}
}
