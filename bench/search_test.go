package bench

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// searched is a model whose step is mostly matmuls, one whose step is mostly its weights' traffic, and one with tiny kernels and experts.
var searched = []struct {
	name, data string
	batch      int
	loss       passes.Loss
	compile    func(dscc.Job) (*dscc.Program, error)
}{
	{"gpt", "opticks", 16, passes.CausalLM, atMicroBatch(func(batch int) (*ir.Module, error) {
		return nn.GPT(nn.GPTConfig{Batch: batch, Context: 48, Vocab: 256, Width: 192, Heads: 4, Layers: 4})
	})},
	{"mlp", "digits", 128, passes.CrossEntropy, atMicroBatch(func(batch int) (*ir.Module, error) {
		return nn.MLP(nn.MLPConfig{Batch: batch, Sizes: []int{64, 1024, 1024, 1024, 1024, 1024, 10}})
	})},
	{"mixtral", "opticks", 32, passes.CausalLM, func(job dscc.Job) (*dscc.Program, error) { return dscc.Load("../testdata/hub/models/mixtral", job) }},
}

func atMicroBatch(build func(batch int) (*ir.Module, error)) func(dscc.Job) (*dscc.Program, error) {
	return func(job dscc.Job) (*dscc.Program, error) {
		c, err := config.Load("", config.Options{Ranks: job.Ranks, Set: job.Set, BatchSize: job.BatchSize})
		if err != nil {
			return nil, err
		}
		return dscc.Compile(must(build(c.MicroBatch)), job)
	}
}

// rivals are the plans that a person would try. They owe nothing to the search.
func rivals() (all []string) {
	for _, passes := range []string{"gradient_accumulation_steps=1 ", "gradient_accumulation_steps=4 "} {
		for _, set := range []string{
			"", "zero_optimization.stage=1", "zero_optimization.stage=2", "zero_optimization.stage=3",
			"tensor_parallel.autotp_size=2", "sequence_parallel_size=2", "expert_parallel={enabled:true,autoep_size:2}",
		} {
			all = append(all, passes+set)
		}
	}
	const stages = "pipeline.stages=2 pipeline.partition=cost gradient_accumulation_steps="
	return append(all, "dscc.recompute=true", stages+"4", stages+"8", stages+"4 pipeline.schedule=zero_bubble", stages+"4 pipeline.schedule=interleaved")
}

type timedPlan struct {
	*dscc.Program
	plan  *dscc.Plan
	steps []time.Duration
}

func (t *timedPlan) median() float64 {
	return slices.Sorted(slices.Values(t.steps))[len(t.steps)/2].Seconds()
}

// time adds the steps of a tenth of a second, after two that warm the memory.
func (t *timedPlan) time(b *testing.B, source *data.Source) {
	const warmUp = 2
	steps := warmUp + min(max(int(0.1/must(t.Estimate(dscc.Cluster{})).Seconds), 4), 50)
	must(0, t.Run(b.Context(), dscc.RunOptions{KeepInitialWeights: true}, func(ctx context.Context, engine *runtime.Engine) error {
		loader := must(source.Loader(engine, data.Order{}))
		for step := range steps {
			start := time.Now()
			if _, err := engine.TrainBatch(ctx, loader.Batches(0)); err != nil {
				return err
			} else if engine.Rank() == 0 && step >= warmUp {
				t.steps = append(t.steps, time.Since(start))
			}
		}
		return nil
	}))
}

// BenchmarkSearch times the search's choice and its rivals on local ranks, in turns. choice/best is the ratio of their median
// steps, and tight-choice/best is that among the plans that fit in three quarters of the memory that the job takes as it is.
func BenchmarkSearch(b *testing.B) {
	const turns = 20 // with 5, the medians of like plans differ by a tenth, and so the best of them flatters
	for _, model := range searched {
		for _, ranks := range []int{2, 4} {
			b.Run(fmt.Sprint(model.name, "/", ranks), func(b *testing.B) {
				source := must(data.Open("../testdata/data/" + model.data + ".safetensors"))
				defer source.Close()
				job := dscc.Job{Ranks: ranks, BatchSize: model.batch, Loss: model.loss, LossOnly: true, InputShapes: source.Shapes()}
				var plans []*timedPlan
				add := func(set []string) *timedPlan {
					job := job
					job.Set = set
					p, err := model.compile(job)
					if err != nil { // the model has no experts, or no sequence
						return nil
					}
					b.Cleanup(func() { _ = p.Close() })
					next := &timedPlan{Program: p, plan: must(p.Plan())}
					if i := slices.IndexFunc(plans, func(t *timedPlan) bool { return t.String() == next.String() }); i >= 0 {
						return plans[i]
					}
					plans = append(plans, next)
					return next
				}
				for _, set := range rivals() {
					add(strings.Fields(set))
				}
				limits, choices := []int{math.MaxInt32, plans[0].plan.PeakBytes * 3 / 4}, []*timedPlan{}
				for _, limit := range limits {
					job := job
					job.MemoryLimit = limit
					choices = append(choices, add(must(dscc.Suggest(model.compile, job, dscc.Cluster{}))[0].Set))
				}
				for b.Loop() {
					for range turns {
						for _, t := range plans {
							t.time(b, source)
						}
					}
				}
				for i, unit := range []string{"choice/best", "tight-choice/best"} {
					best := choices[i].median()
					for _, t := range plans {
						if t.plan.PeakBytes <= limits[i] {
							best = min(best, t.median())
						}
					}
					b.ReportMetric(choices[i].median()/best, unit)
				}
				showPlans(b, plans, choices)
			})
		}
	}
}

func (t *timedPlan) String() string {
	c := t.plan.Config
	return fmt.Sprintf("%s\t%d × %d\t%v\t%.1f", t.plan.Training, c.Accumulation, c.MicroBatch, c.Recompute.Blocks, float64(t.plan.PeakBytes)/1e6)
}

func showPlans(b *testing.B, plans, choices []*timedPlan) {
	w := tabwriter.NewWriter(b.Output(), 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "\nplan\tmicro-batches\trecomputed\tMB\testimated ms\tmeasured ms\t")
	for _, t := range plans {
		fmt.Fprintf(w, "%v\t%.2f\t%.2f\t%s\n", t, 1e3*must(t.Estimate(dscc.Cluster{})).Seconds, 1e3*t.median(), []string{"", "choice", "tight choice"}[1+slices.Index(choices, t)])
	}
	must(0, w.Flush())
}
