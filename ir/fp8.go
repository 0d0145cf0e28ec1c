package ir

// Only setLiteral in parse.go needs these. [Tensor.setUnsaturated] does its job for every format.
const (
	fp8Sign      = 0x80
	e5m2Infinity = 0x7c
)
