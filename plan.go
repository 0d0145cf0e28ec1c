package dscc

import (
	"io"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/plan"
)

// Plan is what a program will use on each rank, known before it runs: its PeakBytes and the Memory that adds up to them,
// its Kernels, Collectives, Buckets, Mesh and Stages, its Target and the resolved Config. [plan.Plan] documents the fields.
type Plan = plan.Plan

// MemoryUse is the Bytes that go to one Purpose, such as the gradients.
type MemoryUse = driver.MemoryUse

// Bucket is one reduction of the backward pass: the number of its Tensors, and their Bytes.
type Bucket = plan.Bucket

// Stage is one stage of a pipeline: its Modules, PeakBytes, Bubble and Collectives. [plan.Stage] documents the fields.
type Stage = plan.Stage

// Plan describes p. It needs no LLVM. For a pipeline, the memory is that of the largest stage, and the
// launches and collectives are those of the first.
func (p *Program) Plan() (*Plan, error) { return plan.Of(p.compiled) }

// Cluster is the FLOPS, Bandwidth and Latency that an estimate assumes for each rank, and the NodeRanks, NodeBandwidth and
// NodeLatency of a node. One that is zero takes a round figure for the kind of device. [plan.Cluster] gives their units.
type Cluster = plan.Cluster

// Estimate is how long a step would take on a cluster. It embeds the [StepTime] at the program's world size, and
// Scaling has those at larger ones. [plan.Estimate] documents the fields.
type Estimate = plan.Estimate

// StepTime is an estimate for one number of Ranks: Seconds, ComputeSeconds and SamplesPerSecond. See [plan.StepTime].
type StepTime = plan.StepTime

// Estimate simulates a steady step, at p's world size and at larger ones. It measures nothing, and needs no LLVM.
func (p *Program) Estimate(c Cluster) (*Estimate, error) { return plan.EstimateOf(p.compiled, c) }

// History keeps the IR after each pass, for [Program.WritePage]. Set a job's AfterPass to its Record method.
// See [plan.History].
type History = plan.History

// WritePage writes p's plan as one self-contained HTML page: memory and a timeline over the step on
// a cluster, the buckets and, unless history is nil, what each pass did. It needs no LLVM.
func (p *Program) WritePage(w io.Writer, c Cluster, history *History) error {
	return plan.WritePage(w, p.compiled, c, history)
}

// Candidate is one way to train a job: its Strategy, PeakBytes and Estimate, whether it Fits, and the keys to Set for it.
// [plan.Candidate] documents the fields.
type Candidate = plan.Candidate

// Suggest ranks the meshes, pipeline schedules, ZeRO stages, micro-batches and recomputation of a job by the estimated time of a step,
// and returns the leaders. Those that fit the job's MemoryLimit come first, and the first of all is the best. None changes the
// result, and a key of the job's Set stays unless nothing fits with it. See [plan.Search].
//
// Several goroutines call compile, which is [Load] or [Compile] for one model.
func Suggest(compile func(Job) (*Program, error), job Job, c Cluster) ([]Candidate, error) {
	return plan.Suggest(func(job Job) (*driver.Program, error) {
		p, err := compile(job)
		if err != nil {
			return nil, err
		}
		return p.compiled, nil
	}, job, c)
}
