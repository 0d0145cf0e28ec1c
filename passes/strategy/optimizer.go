package strategy

// Algorithm is an update rule.
type Algorithm string

// The update rules.
const (
	Adam    Algorithm = "Adam"  // weight decay is added to the gradient
	AdamW   Algorithm = "AdamW" // weight decay is applied to the weight
	SGD     Algorithm = "SGD"
	Lion    Algorithm = "Lion"
	Lamb    Algorithm = "Lamb"
	Adagrad Algorithm = "Adagrad"
)

// Optimizer holds an update rule and its constants. The learning rate is in [Strategy.Schedule].
type Optimizer struct {
	Algorithm   Algorithm
	WeightDecay float64
	NoDecay     bool    // parameters with fewer than two axes, which are biases and norms, do not decay
	Groups      []Group // a parameter belongs to the first that matches it

	Betas          [2]float64 // Adam, AdamW, Lion, Lamb
	Epsilon        float64    // Adam, AdamW, Lamb, Adagrad
	BiasCorrection bool       // Adam, AdamW, Lamb

	Momentum float64 // SGD
	Nesterov bool

	MinTrust, MaxTrust float64 // Lamb: bounds on the ratio of a weight's norm to its update's
	EpsilonInsideSqrt  bool

	InitialSum float64 // Adagrad: what the sum of squares starts from
}

// Group is some parameters with their own settings.
type Group struct {
	Params      []string // globs over parameter names
	WeightDecay *float64 // nil for what the parameter would have outside the group
	LRScale     float64  // times the schedule's rate
}
