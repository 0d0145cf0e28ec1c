package cpu

import (
	"github.com/dscc-dev/dscc/codegen/internal/emit"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir/program"
)

// Support is the LLVM module of the functions that the runtime needs beside a program's kernels.
func (m Machine) Support() string { return emit.Module(m, []*loop.Kernel{m.sum()}) + runList }

// sum builds [program.SumKernel].
func (m Machine) sum() *loop.Kernel {
	b := loop.NewBuilder(program.SumKernel)
	begin, end := b.Param(), b.Param()
	total, addend := b.Buffer(loop.Output, loop.F32, 0), b.Buffer(loop.Argument, loop.F32, 0)
	add := func(from, to *loop.Value, lanes int) {
		b.For(from, to, lanes, func(i *loop.Value) {
			at := loop.Address{Buffer: total, Base: i}
			b.Store(at, b.Op(loop.Add, b.Load(at, lanes), b.Load(loop.Address{Buffer: addend, Base: i}, lanes)))
		})
	}
	width := 2 * m.lanes
	rest := b.Op(loop.Sub, end, b.Imm(loop.And, b.Op(loop.Sub, end, begin), int64(width-1)))
	add(begin, rest, width)
	add(rest, end, 1)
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
