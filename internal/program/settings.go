package program

import (
	"cmp"
	"fmt"
	"math"
	"time"
)

// Settings is what the runtime must know of the job, beyond the code.
type Settings struct {
	Ranks        int `json:"ranks"`
	Stages       int `json:"stages,omitempty"`      // of a pipeline
	SplitRanks   int `json:"split_ranks,omitempty"` // that share out one replica's stage, if there are several
	MicroBatch   int `json:"micro_batch"`
	Accumulation int `json:"accumulation"`

	// Padding says that the loss ignores the rows past Samples, so a batch may be short.
	Padding bool `json:"padding"`
	// Coupling says why the result depends on how a batch is cut into micro-batches, if it does.
	Coupling string `json:"coupling,omitempty"`
	// GlobalLoss says that the loss is one function of the whole global batch, which is evaluated only as a whole.
	GlobalLoss bool `json:"global_loss,omitempty"`
	// Counts is how many of the loss's terms are means whose labels must be counted before a step.
	Counts int `json:"counts,omitempty"`
	// Tokens is the length of a sample when the model is a language model, and otherwise 0.
	Tokens int `json:"tokens,omitempty"`
	// Perplexity says that the loss is a mean cross-entropy over tokens. Where Tokens is not 0, it always is.
	Perplexity bool `json:"perplexity,omitempty"`
	// IndexChecks describes each lookup whose indices can only be checked as the model runs.
	IndexChecks []string `json:"index_checks,omitempty"`

	Schedule  Schedule   `json:"schedule"`
	Betas     [2]float64 `json:"betas"`
	LossScale LossScale  `json:"loss_scale"`
	// GradUnit is 0 unless gradients are integers, as in reproducible mode. Then a rank's own sum counts this much.
	GradUnit float64 `json:"grad_unit,omitempty"`

	// Heartbeat is the most seconds that may pass between forward passes, or 0 for no limit.
	Heartbeat float64 `json:"heartbeat,omitempty"`
	// CollectiveTimeout is the most seconds that a rank waits for the others, or 0 for no limit.
	CollectiveTimeout float64 `json:"collective_timeout,omitempty"`
}

// WhyWhole says, for a message, why a program without Padding takes only whole batches.
func (s *Settings) WhyWhole() string {
	if s.Coupling == "" {
		return "the loss cannot ignore padding"
	}
	return "the loss cannot ignore padding, since " + s.Coupling
}

// Timeout is CollectiveTimeout as a duration.
func (s *Settings) Timeout() time.Duration {
	return time.Duration(math.Ceil(min(max(s.CollectiveTimeout, 0), math.MaxInt32) * float64(time.Second)))
}

// Replicas is the number of copies of the model, which share out each batch.
func (s *Settings) Replicas() int { return s.StageRanks() / max(s.SplitRanks, 1) }

// StageRanks is the number of ranks that run one stage's program.
func (s *Settings) StageRanks() int { return s.Ranks / max(s.Stages, 1) }

// FirstRank is the first of the consecutive ranks that run a stage of a replica. They all have the same loss and outputs.
func (s *Settings) FirstRank(stage, replica int) int {
	return stage*s.StageRanks() + replica*max(s.SplitRanks, 1)
}

// StageOf is the stage that a rank runs.
func (s *Settings) StageOf(rank int) int { return rank / s.StageRanks() }

// ReplicaOf is the replica that a rank belongs to.
func (s *Settings) ReplicaOf(rank int) int { return rank % s.StageRanks() / max(s.SplitRanks, 1) }

// GlobalBatch is the number of samples in one optimizer step.
func (s *Settings) GlobalBatch() int { return s.Replicas() * s.MicroBatch * s.Accumulation }

// Scalar is the value of one control scalar.
type Scalar struct {
	Name  string
	Value float64
}

// Scalars returns the optimizer's run-time scalars for update n, which counts applied updates from 1.
func (s *Settings) Scalars(n int) [7]Scalar {
	beta1, beta2 := s.Schedule.betas(n, s.Betas)
	return [...]Scalar{
		{LR, s.Schedule.LR(n)},
		{Beta1, beta1}, {Rest1, 1 - beta1}, {Correction1, 1 - math.Pow(beta1, float64(n))},
		{Beta2, beta2}, {Rest2, 1 - beta2}, {Correction2, 1 - math.Pow(beta2, float64(n))},
	}
}

// Check refuses settings that no compiler wrote, and that would panic or give NaN.
func (s *Settings) Check() error {
	batch := float64(s.Ranks) * float64(s.MicroBatch) * float64(s.Accumulation) // an int could overflow
	switch {
	case min(s.Ranks, s.MicroBatch, s.Accumulation) < 1 || batch > math.MaxInt32:
		return fmt.Errorf("micro-batch %d × accumulation %d × %d ranks is no batch size", s.MicroBatch, s.Accumulation, s.Ranks)
	case s.Counts < 0 || s.Counts > math.MaxUint16:
		return fmt.Errorf("the loss has %d counts", s.Counts)
	case s.Tokens < 0:
		return fmt.Errorf("a sample has %d tokens", s.Tokens)
	case !areBetas(s.Betas[:]...):
		return fmt.Errorf("the betas %g are not both in [0, 1)", s.Betas)
	}
	return cmp.Or(s.Schedule.check(), s.LossScale.check())
}

func areBetas(xs ...float64) bool { return allWithin(0, math.Nextafter(1, 0), xs...) }

// allWithin is false for NaN.
func allWithin(lo, hi float64, xs ...float64) bool {
	for _, x := range xs {
		if !(lo <= x && x <= hi) {
			return false
		}
	}
	return true
}
