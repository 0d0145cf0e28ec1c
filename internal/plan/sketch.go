package plan

import (
	"cmp"

	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/plan/simulate"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// A probe is what a rank does and holds in a job of one replica, or the sum over its stages.
type probe struct {
	point
	pass, update float64 // seconds of kernels, for a micro-batch and for a step
	launches     float64 // for a micro-batch
	traffic      map[ir.Op]flow

	// These are bytes. With no working copy, the model reads the masters.
	masters, working, frozen, gradients, moments float64
	largest                                      float64 // of the gradients
	kept, temporary                              float64 // for the backward pass, and all the rest

	layers, experts int
}

// flow is the collectives of one kind that carry a micro-batch's activations.
type flow struct{ calls, bytes float64 }

func (p *probe) state() float64 { return p.masters + p.working + p.frozen + p.gradients + p.moments }

func probeOf(p *driver.Program, m simulate.Model) (*probe, error) {
	pr := &probe{point: pointOf(p.Config()), traffic: map[ir.Op]flow{}}
	m.Joint, m.Filled = false, filled(p)
	each := 1 / float64(p.Settings().Accumulation)
	for stage, part := range p.Layout().Parts() {
		routines, err := simulate.Routines(part)
		if err != nil {
			return nil, err
		}
		for _, r := range routines {
			starts := simulate.Collectives(p.Final().Parts()[stage].Func(r.Name))
			for i := range r.Instrs {
				switch in := &r.Instrs[i]; {
				case in.Op == ir.OpCall && r.Name == "update":
					pr.update += m.Kernel(part, in)
				case in.Op == ir.OpCall:
					pr.pass, pr.launches = pr.pass+each*m.Kernel(part, in), pr.launches+each
				case in.Op.IsCollective() && starts[in.Ticket].Purpose == ir.ForActivations:
					pr.traffic[in.Op] = flow{pr.traffic[in.Op].calls + each, pr.traffic[in.Op].bytes + each*float64(in.Payload())}
				}
			}
		}
		pr.layers, pr.temporary = pr.layers+len(part.Modules), pr.temporary+float64(cpu.Footprint(part, 1)+part.HostBytes)
		for _, t := range part.Tensors {
			bytes := float64(t.Bytes())
			switch pr.experts = max(pr.experts, len(t.Members)); {
			case t.Role == ir.Param && t.Frozen:
				pr.frozen += bytes
			case t.Role == ir.Param:
				pr.masters += bytes
			case t.Role == ir.Working:
				pr.working += bytes
			case t.Role == ir.Grad:
				pr.gradients, pr.largest = pr.gradients+bytes, max(pr.largest, bytes)
			case t.Role == ir.Optimizer:
				pr.moments += bytes
			case t.Role == ir.Activation:
				pr.kept += bytes
			}
		}
	}
	pr.temporary = max(pr.temporary-pr.state()-pr.kept, 0)
	return pr, nil
}

// A sketch predicts the time and the memory of any point in a microsecond, from a few probes that each turn one knob. It
// takes costs to be linear in the micro-batch, and to follow Amdahl's law along an axis of the mesh.
type sketch struct {
	simulate.Model
	own    config.Config
	base   *probe
	turned [knobs]*probe // nil if the model rules it out
}

// line divides a quantity of the base into what a micro-batch costs at any size, and what each sample adds.
func (s *sketch) line(of func(*probe) float64) (fixed, perSample float64) {
	samples := float64(s.base.point[microBatch])
	perSample = of(s.base) / samples
	if other := s.turned[microBatch]; other != nil {
		perSample = min(max((of(s.base)-of(other))/(samples-float64(other.point[microBatch])), 0), perSample)
	}
	return of(s.base) - samples*perSample, perSample
}

// share is the part of a quantity that is left to a rank of p, once some axes have split it.
func (s *sketch) share(p point, of func(*probe) float64, axes ...knob) float64 {
	left := 1.0
	for _, k := range axes {
		if split := s.turned[k]; split != nil && p[k] > 1 && of(s.base) > 0 {
			divisible := min((1-of(split)/of(s.base))/(1-1/float64(split.point[k])), 1)
			left *= 1 - divisible + divisible/float64(p[k])
		}
	}
	return left
}

// recomputed is the factor by which p's recomputation changes a quantity.
func (s *sketch) recomputed(p point, of func(*probe) float64) float64 {
	if again := s.turned[recompute]; again != nil && p[recompute] == 1 && of(s.base) > 0 {
		return of(again) / of(s.base)
	}
	return 1
}

// weights is the part of the model that a rank of p works with.
func (s *sketch) weights(p point) float64 {
	return s.share(p, (*probe).state, tensorRanks, expertRanks) / float64(p[stageCount])
}

// zero is the stage of ZeRO that p has, or that its backend is most like.
func (s *sketch) zero(p point) int {
	switch {
	case p[zeroStage] != ownBackend:
		return p[zeroStage]
	case s.own.Backend != config.FullySharded || s.own.FSDP.Strategy == config.NoShard:
		return 0
	case s.own.FSDP.Strategy == config.ShardGradOp:
		return 2
	}
	return 3
}

// chunks is how many parts of the model each stage of p holds.
func (s *sketch) chunks(p point) float64 {
	pipeline := strategy.Pipeline{Stages: p[stageCount], Schedule: schedules[p[schedule]], Chunks: max(s.own.Pipeline.Chunks, 2)}
	return float64(pipeline.ChunksPerStage())
}

// bytes predicts the peak memory of a rank.
func (s *sketch) bytes(p point, ranks int) float64 {
	b, stages, micro := s.base, float64(p[stageCount]), float64(p[microBatch])
	zero, read, updated := s.zero(p), cmp.Or(b.working, b.masters), b.masters+b.moments+b.gradients
	if s.own.Offload.Optimizer && !s.Copies {
		updated = 0
	}
	sharers := float64(ranks / p.replicaRanks() / p[expertRanks])
	state := s.weights(p) * [...]float64{b.state(), b.frozen + read + b.gradients + updated/sharers, b.frozen + read + updated/sharers, (b.frozen + b.working + updated) / sharers}[zero]
	if zero >= 2 { // a whole gradient is in flight
		state += b.largest * s.share(p, func(p *probe) float64 { return p.largest }, tensorRanks, expertRanks)
	}

	kept, temporary := func(p *probe) float64 { return p.kept }, func(p *probe) float64 { return p.temporary }
	live := min(stages+(stages-1)*min(s.chunks(p)-1, 1)/s.chunks(p), float64(p[accumulation])) // micro-batches, in the first stage
	fixed, perSample := s.line(kept)
	stored := (fixed + micro*perSample) * live / stages * s.recomputed(p, kept) * s.share(p, kept, tensorRanks, sequenceRanks)
	fixed, perSample = s.line(temporary)
	return state + stored + (fixed+micro*perSample)*s.recomputed(p, temporary)*s.share(p, temporary, tensorRanks, sequenceRanks)
}

// seconds predicts the time of a step.
func (s *sketch) seconds(p point, ranks int) float64 {
	stages, passes := float64(p[stageCount]), float64(p[accumulation])
	compute, exchange := s.compute(p), s.activations(p, ranks)
	eachPass, eachStep := s.gradients(p, ranks)
	pass := compute + exchange + eachPass.Work + max(eachPass.Flight-compute, 0)

	update := s.base.update * s.weights(p)
	if s.zero(p) > 0 || s.Joint && p.replicaRanks()*p[expertRanks] == 1 {
		update /= float64(ranks / p.replicaRanks() / p[expertRanks])
	}
	bubble := (stages - 1) * pass / s.chunks(p)
	switch {
	case schedules[p[schedule]] == strategy.ZeroBubble && p[recompute] == 0: // with recomputation there is no room to put much off
		bubble /= 3
	case stages == 1: // the last backward pass hides some of the reduction
		eachStep.Flight -= min(eachStep.Flight/2, compute*2/3)
	}
	return s.Elapsed(passes*pass+update+eachStep.Work, bubble+eachStep.Flight)
}

// compute is the seconds of a micro-batch's kernels in the slowest stage.
func (s *sketch) compute(p point) float64 {
	arithmetic := func(p *probe) float64 { return p.pass - p.launches*s.Launch }
	fixed, perSample := s.line(arithmetic) // the first is the traffic of weights and their gradients
	ofSamples := func(p *probe) float64 { return arithmetic(p) - fixed*p.state()/s.base.state() }
	whole := s.base.launches*s.Launch + fixed*s.share(p, (*probe).state, tensorRanks, expertRanks) +
		float64(p[microBatch])*perSample*s.share(p, ofSamples, tensorRanks, sequenceRanks)
	whole *= s.recomputed(p, arithmetic)
	if cut := s.turned[stageCount]; cut != nil && p[stageCount] > 1 { // layers do not divide evenly
		return whole * (1/float64(p[stageCount]) + 0.5/float64(cut.layers))
	}
	return whole / float64(p[stageCount])
}

// activations is the seconds for which a stage waits for the collectives of a micro-batch's activations.
func (s *sketch) activations(p point, ranks int) (seconds float64) {
	stride, layers := 1, s.recomputed(p, func(p *probe) float64 { return p.pass })/float64(p[stageCount])
	for _, k := range []knob{tensorRanks, sequenceRanks, expertRanks, stageCount} {
		if split := s.turned[k]; split != nil && p[k] > 1 {
			spread, times := s.Spaced(p[k], stride, ranks), layers
			if k == stageCount { // the probe's stages sent as much as one in the middle does
				spread, times = s.Spaced(2, ranks, ranks), s.chunks(p)/float64(split.point[k]-1)
			}
			for _, op := range []ir.Op{ir.OpAllReduce, ir.OpAllMax, ir.OpReduceScatter, ir.OpAllGather, ir.OpAllToAll, ir.OpRaggedAllToAll, ir.OpSend} {
				size := float64(p[microBatch]) / float64(split.point[microBatch]) / float64(p[tensorRanks]*p[sequenceRanks])
				switch {
				case k == sequenceRanks && op == ir.OpAllToAll: // each rank's own part is all that it sends
					size *= float64(split.point[k])
				case k == tensorRanks || k == sequenceRanks:
					size *= float64(p[k])
				case k == expertRanks:
					size *= float64(p[tensorRanks])
				}
				if f := split.traffic[op]; f.calls > 0 {
					seconds += times * s.Collective(op, f.calls, size*f.bytes, spread).Seconds()
				}
			}
		}
		stride *= p[k]
	}
	return seconds
}

// gradients is the cost of keeping the replicas together.
func (s *sketch) gradients(p point, ranks int) (eachPass, eachStep simulate.Cost) {
	b, part := s.base, s.weights(p)
	spread := s.Spaced(ranks/p[stageCount]/p[tensorRanks]/p[expertRanks], p[tensorRanks]*p[expertRanks], ranks)
	move := func(op ir.Op, bytes float64) simulate.Cost {
		buckets := 1 + bytes*part/max(float64(s.own.Reduction.BucketBytes), b.largest*part/4, 1)
		return s.Collective(op, buckets, bytes*part, spread)
	}
	wire, read := b.gradients*float64(s.own.Reduction.Wire.Size())/float64(s.own.GradType.Size()), cmp.Or(b.working, b.masters)
	switch s.zero(p) {
	case 0:
		return simulate.Cost{}, move(ir.OpAllReduce, wire)
	case 1:
		return simulate.Cost{}, move(ir.OpReduceScatter, wire).Plus(move(ir.OpAllGather, read))
	case 2:
		return move(ir.OpReduceScatter, wire), move(ir.OpAllGather, read)
	}
	return move(ir.OpReduceScatter, wire).Plus(move(ir.OpAllGather, 2*(read+b.frozen))), simulate.Cost{}
}
