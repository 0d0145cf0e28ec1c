package element

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// loadNF4 unpacks elements of a buffer of [ir.NF4] blocks. Neighbours within half a block share a scale and a shift,
// and their codes are neighbours too. Any others are read one by one.
func (l *Lowerer) loadNF4(blocks *loop.Buffer, at index.Index) *loop.Value {
	halves, position := at.DivMod(l.Builder, ir.NF4Block/2)
	block, half := halves.DivMod(l.Builder, 2)
	start := block.Times(ir.NF4BlockBytes)
	bytes := func(at index.Index) *loop.Value {
		return l.ZeroExtend(l.Load(at.In(l.Builder, blocks), at.Lanes()), loop.I32)
	}
	codes := start.Plus(ir.NF4ScaleBytes).Add(position)
	if l.observe != nil {
		l.observe(codes.In(l.Builder, blocks))
	}
	code := l.Imm(loop.And, l.Op(loop.ShiftRight, bytes(codes), half.Times(4).Value(l.Builder, loop.I32)), 15)
	scale := l.Op(loop.Or, l.Imm(loop.ShiftLeft, bytes(start), 16), l.Imm(loop.ShiftLeft, bytes(start.Plus(1)), 24))
	return l.Op(loop.Mul, l.lookUp(ir.NF4Levels[:], code), l.Bitcast(scale, loop.F32))
}

// Unpacks says which quantized argument an element of v reads last, and where. The argument is nil if it reads none.
func (l *Lowerer) Unpacks(v *ir.Value, at index.Index) (arg *ir.Value, source index.Index) {
	probe := *l
	probe.known, probe.provided = map[site]*loop.Value{}, map[*ir.Value]func(index.Index) *loop.Value{}
	for _, a := range l.Func.Args() {
		if a.DType.IsQuantized() {
			probe.provided[a] = func(at index.Index) *loop.Value { arg, source = a, at; return l.Float(0) }
		}
	}
	probe.At(v, at)
	return arg, source
}

// BufferOf is that of one of the kernel's arguments.
func (l *Lowerer) BufferOf(arg *ir.Value) *loop.Buffer { return l.buffers[arg] }

// permutes reports whether one instruction picks from a register of n lanes by indices in another, as from AVX2 on.
func (l *Lowerer) permutes(n int) bool { return l.target.Has("avx2") && n == l.target.CPU().Lanes }

// lookUp is table[i], for a table whose length is a power of two, and of which only the low bits of i count. It halves the
// table, by one bit of i at a time, until a part is one number, or one register that the processor can permute.
func (l *Lowerer) lookUp(table []float32, i *loop.Value) *loop.Value {
	n := len(table)
	switch {
	case n == 1:
		return l.Float(float64(table[0]))
	case l.permutes(n) && i.Lanes%n == 0:
		entries, parts := make([]*loop.Value, n), make([]*loop.Value, i.Lanes/n)
		for k, x := range table {
			entries[k] = l.Float(float64(x))
		}
		for k := range parts {
			parts[k] = l.Permute(l.Join(entries...), l.Imm(loop.And, l.Window(i, i, k*n, n), int64(n-1)))
		}
		return l.Join(parts...)
	}
	return l.Select(l.Imm(loop.Eq, l.Imm(loop.And, i, int64(n/2)), 0), l.lookUp(table[:n/2], i), l.lookUp(table[n/2:], i))
}
