package acceptance

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/runtime"
)

// job is a model, and a way to train it. A size that is left out is 1.
type job struct {
	define func(b *nn.Builder, microBatch int)
	dscc.Job
	micro, accumulation int
}

// on is j with other sizes.
func (j job) on(ranks, accumulation, micro int) job {
	j.Ranks, j.accumulation, j.micro = ranks, accumulation, micro
	return j
}

// with is j with more config keys. Each setting is any number of KEY=VALUE, with spaces between them.
func (j job) with(settings ...string) job {
	j.Set = slices.Concat(j.Set, strings.Fields(strings.Join(settings, " ")))
	return j
}

// alone is j on one rank, which takes the global batch in one pass.
func (j job) alone() job {
	return j.on(1, 1, max(j.Ranks, 1)*max(j.accumulation, 1)*max(j.micro, 1))
}

// inStages is j with each of its ranks cut into the stages of a pipeline.
func (j job) inStages(stages int) job {
	j.Ranks = max(j.Ranks, 1) * stages
	return j.with(fmt.Sprint("pipeline.stages=", stages))
}

// Settings that many tests use.
const (
	bf16 = "bf16.enabled=true"
	fp16 = "fp16.enabled=true fp16.initial_scale_power=8"
	sgd  = "optimizer.type=SGD optimizer.params.lr=0.125"
)

// zero is a ZeRO stage. At stage 3 no parameter persists, or none of a small model would be gathered.
func zero(stage int) string {
	if stage == 3 {
		return "zero_optimization.stage=3 zero_optimization.stage3_param_persistence_threshold=0"
	}
	return fmt.Sprint("zero_optimization.stage=", stage)
}

func bucketOf(elements int) string {
	return fmt.Sprint("zero_optimization.reduce_bucket_size=", elements)
}

// eachStage runs a parallel subtest for each ZeRO stage up to the last.
func eachStage(t *testing.T, last int, test func(t *testing.T, stage int)) {
	for stage := range last + 1 {
		subtest(t, fmt.Sprint("stage ", stage), func(t *testing.T) { test(t, stage) })
	}
}

func subtest(t *testing.T, name string, test func(t *testing.T)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		test(t)
	})
}

func (j job) model() *ir.Module {
	return must(nn.Build(1, func(b *nn.Builder) { j.define(b, cmp.Or(j.micro, 1)) }))
}

func (j job) tryCompile() (*dscc.Program, error) {
	return dscc.Compile(j.model(), j.with(
		fmt.Sprint("train_micro_batch_size_per_gpu=", cmp.Or(j.micro, 1)),
		fmt.Sprint("gradient_accumulation_steps=", cmp.Or(j.accumulation, 1)),
	).Job)
}

func (j job) compile(t *testing.T) *dscc.Program {
	t.Helper()
	p, err := j.tryCompile()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { p.Close() })
	return p
}

// samples is some rows of an endless data set, which depends only on the inputs' names and widths.
// Floats lie in [-1, 1), and integers index whatever the input looks up.
func samples(inputs []program.Tensor, first, count int) runtime.Tensors {
	batch := runtime.Tensors{}
	for _, in := range inputs {
		name := fnv.New64a()
		name.Write([]byte(in.Name))
		rows, width := ir.NewTensor(ir.Type{DType: in.DType, Shape: in.Shape.With(0, count)}), in.Shape[1:].Size()
		for row := range count {
			random := rand.New(rand.NewPCG(name.Sum64(), uint64(first+row)))
			for i := row * width; i < (row+1)*width; i++ {
				if in.DType.IsFloat() {
					rows.SetFloat(i, 2*random.Float64()-1)
				} else {
					rows.SetInt(i, random.Int64N(int64(in.Limit)))
				}
			}
		}
		batch[in.Name] = rows
	}
	return batch
}
