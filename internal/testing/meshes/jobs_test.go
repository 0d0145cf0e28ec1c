package meshes

import (
	"fmt"
	"strings"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

func (d *draw) tensor() int { return pick(d, "tensor", 1, 1, 2, 2, 3, 4) }

func (d *draw) sequence() int {
	if !d.hasTokens() {
		return 1
	}
	return pick(d, "sequence", 1, 1, 2, 3)
}

func (d *draw) experts() int {
	if !d.hasExperts() {
		return 1
	}
	return pick(d, "experts", 1, 2, 2, 3)
}

func (d *draw) replicas() int   { return d.experts() * pick(d, "data", 1, 2) }
func (d *draw) stages() int     { return pick(d, "stages", 1, 1, 1, 2, 2, 3) }
func (d *draw) microBatch() int { return pick(d, "micro_batch", 1, 2) }
func (d *draw) precision() string {
	return pick(d, "precision", "f32", "f32", "f32", "f32", "bf16", "fp8")
}
func (d *draw) lora() bool { return d.seldom("lora") }

func (d *draw) schedule() string {
	if d.stages() == 1 {
		return "1f1b"
	}
	return pick(d, "schedule", "1f1b", "interleaved", "zero_bubble")
}

func (d *draw) chunks() int {
	if d.schedule() == "interleaved" {
		return 2
	}
	return 1
}

func (d *draw) accumulation() int { return pick(d, "accumulation", 1, 2, 3) }

// zero is a stage that the config accepts beside the rest.
func (d *draw) zero() int {
	most := 3
	switch fp8 := d.precision() == "fp8"; {
	case fp8 && d.flip("tied"): // beside a sharded master, the embedding would read the head's 8 bits, as one rank does not
		most = 0
	case d.stages() > 1 && d.precision() != "f32":
		most = 1
	case d.stages() > 1 || fp8:
		most = 2
	}
	return min(pick(d, "zero", 0, 1, 2, 3), most)
}

// settings is the config that decides the numbers, and so is the same on one rank.
func (d *draw) settings(precision string) []string {
	set := []string{fmt.Sprint("train_micro_batch_size_per_gpu=", d.microBatch()), "optimizer.type=SGD optimizer.params.lr=0.0625",
		map[string]string{"bf16": "bf16.enabled=true", "fp8": "bf16.enabled=true msamp.enabled=true msamp.opt_level=O1"}[precision]}
	switch d.precision() { // a short step, so that rounding does not send two runs different ways
	case "bf16":
		set[1] = "optimizer.type=SGD optimizer.params.lr=0.00390625"
	case "fp8": // it needs Adam, whose update follows the size of a gradient only under a huge epsilon
		set[1] = "optimizer.type=Adam optimizer.params.lr=4 optimizer.params.eps=1024"
	}
	if d.seldom("clip") {
		set = append(set, "gradient_clipping=0.5")
	}
	if d.lora() {
		set = append(set, fmt.Sprint("dscc.lora.r=3 dscc.lora.lora_dropout=", d.dropout()))
	}
	return set
}

// onOneRank takes the same micro-batches as the mesh, one after another.
func (d *draw) onOneRank(loss passes.Loss, precision string) dscc.Job {
	return newJob(1, loss, append(d.settings(precision), fmt.Sprint("gradient_accumulation_steps=", d.replicas()*d.accumulation()))...)
}

func (d *draw) onMesh(loss passes.Loss) dscc.Job {
	set := append(d.settings(d.precision()), fmt.Sprint("gradient_accumulation_steps=", d.accumulation()),
		fmt.Sprint("tensor_parallel.autotp_size=", d.tensor()), fmt.Sprint("sequence_parallel_size=", d.sequence()),
		fmt.Sprint("zero_optimization.stage3_param_persistence_threshold=0 zero_optimization.stage=", d.zero()),
		fmt.Sprint("zero_optimization.reduce_bucket_size=", pick(d, "bucket", 1000000, 64)))
	if d.experts() > 1 {
		set = append(set, fmt.Sprint("expert_parallel.enabled=true expert_parallel.autoep_size=", d.experts()))
	}
	if d.stages() > 1 {
		set = append(set, fmt.Sprint("pipeline.partition=uniform pipeline.stages=", d.stages(), " pipeline.schedule=", d.schedule()))
	}
	if d.seldom("recompute") {
		set = append(set, `dscc.recompute=["*.0"]`)
	}
	return newJob(d.stages()*d.replicas()*d.sequence()*d.tensor(), loss, set...)
}

// newJob takes any number of KEY=VALUE in each setting, with spaces between them.
func newJob(ranks int, loss passes.Loss, settings ...string) dscc.Job {
	job := dscc.Job{Ranks: ranks, Loss: loss, Set: strings.Fields(strings.Join(settings, " "))}
	if loss == passes.CrossEntropy {
		job.ClassAxis = -1
	}
	return job
}

// samples is some rows of an endless data set. Each row's padding, packing and ignored labels are its own.
func samples(inputs []runtime.Input, first, count int, ragged bool) runtime.Tensors {
	batch := runtime.Tensors{}
	for _, in := range inputs {
		rows, width := ir.NewTensor(ir.Type{DType: in.DType, Shape: in.Shape.With(0, count)}), in.Shape[1:].Size()
		for row := range count {
			random := numbers(in.Name, first+row)
			cut := 2 + random.IntN(max(width-1, 1))
			for i := range width {
				switch at := row*width + i; {
				case in.DType.IsFloat():
					rows.SetFloat(at, 2*random.Float64()-1)
				case in.Name == hf.AttentionMask:
					rows.SetInt(at, int64(min(max(cut-i, 0), 1)))
				case in.Name == hf.PositionIDs:
					rows.SetInt(at, int64(i%cut))
				case in.Name == passes.Labels && ragged && i > 1 && random.IntN(2) == 0:
					rows.SetInt(at, ir.IgnoreLabel)
				default:
					rows.SetInt(at, random.Int64N(int64(in.Limit)))
				}
			}
		}
		batch[in.Name] = rows
	}
	return batch
}
