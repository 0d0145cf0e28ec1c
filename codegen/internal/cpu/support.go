package cpu

import (
	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/emit"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Support is the LLVM module of the functions that the runtime needs beside a program's kernels.
func (m Machine) Support() string {
	return emit.Module(m, []*loop.Kernel{m.sum(ir.F32), m.sum(ir.BF16), m.sum(ir.F16), m.sum(ir.I64), m.peak(ir.F32), m.peak(ir.BF16)}) + runList
}

// sum builds [program.SumKernel]. It is lowered from IR, so it rounds as every other addition does.
func (m Machine) sum(dtype ir.DType) *loop.Kernel {
	const longest = ir.MaxElements // the real length is known only at run time
	b, operand := new(ir.Module).NewFunc(program.SumKernel(dtype)), ir.Value{Op: ir.OpArg, Type: ir.TypeOf(dtype, longest)}
	b.Func.Results = []*ir.Value{b.Add(b.Emit(operand), b.Emit(operand))}

	l := element.New(b.Func, m.target)
	l.Kernel.Buffers[2].Slot = 0 // the result lies over the first operand
	add := func(from, to *loop.Value, lanes int) {
		l.For(from, to, lanes, func(i *loop.Value) {
			l.Results(longest, index.Of(i, longest).Add(index.Lanes(l.Builder, lanes)))()
		})
	}
	begin, end, width := l.Param(), l.Param(), 2*m.cpu.Lanes
	rest := l.Op(loop.Sub, end, l.Imm(loop.And, l.Op(loop.Sub, end, begin), int64(width-1)))
	add(begin, rest, width)
	add(rest, end, 1)
	return l.Kernel
}

// peak builds [program.PeakKernel]: as many independent sums as a tile has, and no memory.
func (m Machine) peak(dtype ir.DType) *loop.Kernel {
	b := loop.NewBuilder(program.PeakKernel(dtype))
	b.LacksFMA = !m.cpu.HasFMA
	begin, end, perWord := b.Param(), b.Param(), m.perWord(dtype)
	if m.usesTiles(dtype) {
		const dots = amxLeft
		rounds := b.Imm(loop.Mul, b.Op(loop.Sub, end, begin), program.PeakWork/(dots*2*amxSide*amxSide*amxSide*2))
		m.withCores(b, dtype, func(c cores) { c.(amxCores).spin(rounds) })
		return b.Kernel
	}
	rows, vectors := m.microkernel()
	sums := make([]*loop.Value, rows*vectors)
	memory := b.Buffer(loop.Local, loop.F32, (len(sums)+1)*m.cpu.Lanes)
	at := func(i int) loop.Address { return index.Const(i*m.cpu.Lanes).In(b, memory) }
	for i := range sums {
		sums[i] = b.Load(at(i), m.cpu.Lanes)
	}
	factor := b.Bitcast(b.Load(at(len(sums)), m.cpu.Lanes), wordKind(perWord))
	rounds := b.Imm(loop.Mul, b.Op(loop.Sub, end, begin), int64(program.PeakWork/(2*len(sums)*m.cpu.Lanes*perWord)))
	sums = b.Fold(b.Index(0), rounds, 1, sums, func(_ *loop.Value, carried []*loop.Value) (next []*loop.Value) {
		for _, sum := range carried {
			next = append(next, multiplyAdd(b, factor, factor, sum))
		}
		return next
	})
	for i, sum := range sums {
		b.Store(at(i), sum)
	}
	return b.Kernel
}

// runList is [program.ListKernel]. The loop IR has no need of indirect calls but this one.
const runList = `
%launch = type { void (i8**, i64, i64, i8*)*, i8**, i64 }

define void @` + program.ListKernel + `(%launch* %list, i64 %begin, i64 %end, i8* %scratch) nounwind {
entry:
	br label %next

next:
	%i = phi i64 [ %begin, %entry ], [ %after, %next ]
	%place = getelementptr %launch, %launch* %list, i64 %i
	%launch = load %launch, %launch* %place
	%kernel = extractvalue %launch %launch, 0
	%buffers = extractvalue %launch %launch, 1
	%tasks = extractvalue %launch %launch, 2
	call void %kernel(i8** %buffers, i64 0, i64 %tasks, i8* %scratch)
	%after = add i64 %i, 1
	%more = icmp slt i64 %after, %end
	br i1 %more, label %next, label %done

done:
	ret void
}
`
