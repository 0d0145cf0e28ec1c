package strategy

// AMP chooses each op's precision from lists, as Paddle does.
type AMP struct {
	Level        Level
	White, Black []string // the user's names of ops to run in 16 bits, and in float32
}

// Level is a way to mix precisions.
type Level string

// The levels.
const (
	NoLevel Level = ""   // 16-bit weights and matmuls, and float32 between them
	O1      Level = "O1" // float32 weights, rounded at each op that runs in 16 bits
	O2      Level = "O2" // 16-bit weights, with float32 masters
)

// FP8Level is MS-AMP's level, from 1 to 3, or 0 for no FP8. It is unrelated to Paddle's.
type FP8Level int

// Reproducible asks for the same weights under every plan. Its zero value does not.
type Reproducible struct {
	On    bool
	Limit float64 // a power of two that bounds each element of a micro-batch's gradient; sums are exact to 2⁻⁶² of it
}

// FrozenDType is how the matrices that are not trained are stored.
type FrozenDType string

// The ways to store them.
const (
	FrozenAsRead FrozenDType = ""     // in the type that the model reads, or in their file's if that is narrower
	FrozenF32    FrozenDType = "fp32" // never in their file's, so that other weights may replace them
	FrozenBF16   FrozenDType = "bf16" // even where the model computes in float32
	FrozenNF4    FrozenDType = "nf4"  // in QLoRA's 4-bit blocks
)
