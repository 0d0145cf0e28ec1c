package index

import "github.com/dscc-dev/dscc/codegen/internal/loop"

// Each builds a loop over [0, n).
func Each(b *loop.Builder, n int, body func(i Index)) {
	Fold(b, n, nil, func(i Index, _ []*loop.Value) []*loop.Value { body(i); return nil })
}

// Fold builds a loop over [0, n) that carries values, and returns the last ones.
func Fold(b *loop.Builder, n int, first []*loop.Value, body func(i Index, carried []*loop.Value) []*loop.Value) []*loop.Value {
	switch n {
	case 0:
		return first
	case 1:
		return body(Const(0), first)
	}
	return b.Fold(b.Index(0), b.Index(n), 1, first, func(i *loop.Value, carried []*loop.Value) []*loop.Value {
		return body(Of(i, n), carried)
	})
}

// Chunks covers [0, n) with chunks of a given size. A shorter last chunk gets its own copy of the
// body, so every size is a constant and nothing needs a mask.
func Chunks(b *loop.Builder, n, size int, body func(start Index, size int)) {
	Each(b, n/size, func(i Index) { body(i.Times(size), size) })
	if rest := n % size; rest > 0 {
		body(Const(n-rest), rest)
	}
}

// Chunk builds the body for only chunk i of those that [Chunks] visits.
func Chunk(b *loop.Builder, i Index, n, size int, body func(start Index, size int)) {
	whole, rest := n/size, n%size
	last := func() { body(Const(n-rest), rest) }
	if i.lo >= whole {
		last()
		return
	}
	v := i.Value(b, loop.I64)
	full := func() { body(Of(v, whole).Times(size), size) }
	switch {
	case i.hi < whole:
		body(i.Times(size), size)
	case rest == 0:
		full()
	default:
		b.If(b.Op(loop.Lt, v, b.Index(whole)), full, last)
	}
}

// CeilDiv is a / n rounded up.
func CeilDiv(a, n int) int { return (a + n - 1) / n }
