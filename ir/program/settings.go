package program

import "math"

// Settings is what the runtime must know of the job, beyond the code.
type Settings struct {
	Ranks        int `json:"ranks"`
	MicroBatch   int `json:"micro_batch"`
	Accumulation int `json:"accumulation"`

	// Padding says that the loss ignores the rows past Samples, so a batch may be short.
	Padding bool `json:"padding"`
	// Tokens is the length of a sample when the model is a language model, and otherwise 0.
	Tokens int `json:"tokens,omitempty"`
	// IndexChecks describes each lookup whose indices can only be checked as the model runs.
	IndexChecks []string `json:"index_checks,omitempty"`

	Schedule  Schedule   `json:"schedule"`
	Betas     [2]float64 `json:"betas"`
	LossScale LossScale  `json:"loss_scale"`
}

// GlobalBatch is the number of samples in one optimizer step.
func (s *Settings) GlobalBatch() int { return s.Ranks * s.MicroBatch * s.Accumulation }

// Scalar is the value of one control scalar.
type Scalar struct {
	Name  string
	Value float64
}

// Scalars returns the optimizer's run-time scalars for update n, which counts applied updates from 1.
func (s *Settings) Scalars(n int) [7]Scalar {
	beta1, beta2 := s.Betas[0], s.Betas[1]
	return [...]Scalar{
		{LR, s.Schedule.LR(n)},
		{Beta1, beta1}, {Rest1, 1 - beta1}, {Correction1, 1 - math.Pow(beta1, float64(n))},
		{Beta2, beta2}, {Rest2, 1 - beta2}, {Correction2, 1 - math.Pow(beta2, float64(n))},
	}
}
