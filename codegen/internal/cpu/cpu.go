// Package cpu arranges the loops of kernels for a processor with vector registers.
//
// A kernel is cut into tasks, and one call runs a range of them. No sum crosses a task, so the bits
// do not depend on how threads share the tasks. schedule.go chooses every size, and the other files follow it.
package cpu

import (
	llvm "github.com/llir/llvm/ir"
	"github.com/llir/llvm/ir/constant"
	"github.com/llir/llvm/ir/enum"
	"github.com/llir/llvm/ir/types"
	"github.com/llir/llvm/ir/value"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/emit"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// Machine generates code for one CPU target.
type Machine struct {
	cpu    target.CPU
	target target.Target
}

// New describes a CPU target.
func New(t target.Target) Machine { return Machine{t.CPU(), t} }

// kernel is one kernel being built.
type kernel struct {
	*element.Lowerer
	Machine
	schedule   program.KernelSchedule
	begin, end *loop.Value // the tasks of this call
	lanes      int         // float32s in a register
	width      int         // lanes in a step of an elementwise loop
	stages     []stage
	bound      *causalBound // or nil
}

func (m Machine) newKernel(f *ir.Func) *kernel {
	k := &kernel{Lowerer: element.New(f, m.target), Machine: m, lanes: m.cpu.Lanes}
	k.Team, k.LacksFMA, k.begin, k.end = k, !m.cpu.HasFMA, k.Param(), k.Param()
	return k
}

// Lower builds the loops of a kernel, as a valid schedule says.
func (m Machine) Lower(f *ir.Func, s program.KernelSchedule) (*loop.Kernel, program.Kernel) {
	k := m.newKernel(f)
	k.schedule, k.width = s, s.Lanes
	tasks := map[ir.Nest]func() int{
		ir.NestMap: k.mapNest, ir.NestRows: k.rowsNest, ir.NestMatMul: k.matMulNest, ir.NestScatter: k.scatterNest, ir.NestChain: k.chainNest,
	}[f.Nest]()
	return k.Kernel, program.Kernel{Name: f.Name, Tasks: tasks, Scratch: k.Kernel.LocalBytes, Work: element.Work(f), Schedule: s}
}

// Triple is the LLVM triple.
func (m Machine) Triple() string { return m.target.Arch + "-unknown-linux-gnu" }

// Declare gives a kernel the signature that [program.Kernel] states.
func (m Machine) Declare(module *llvm.Module, k *loop.Kernel) emit.Frame {
	buffers, scratch := llvm.NewParam("buffers", types.NewPointer(types.I8Ptr)), llvm.NewParam("scratch", types.I8Ptr)
	begin, end := llvm.NewParam("begin", types.I64), llvm.NewParam("end", types.I64)
	f := module.NewFunc(k.Name, types.Void, buffers, begin, end, scratch)
	f.FuncAttrs = append(f.FuncAttrs, enum.FuncAttrNoUnwind)
	if m.cpu.Lanes == 16 { // or LLVM would split every vector in two
		f.FuncAttrs = append(f.FuncAttrs, llvm.AttrPair{Key: "min-legal-vector-width", Value: "512"})
	}
	entry := f.NewBlock("")
	return emit.Frame{Func: f, Params: []value.Value{begin, end}, Local: scratch, Arena: func(slot int) value.Value {
		return entry.NewLoad(types.I8Ptr, entry.NewGetElementPtr(types.I8Ptr, buffers, constant.NewInt(types.I64, int64(slot))))
	}}
}

// eachTask loops over this call's share of n tasks.
func (k *kernel) eachTask(n int, body func(task index.Index)) int {
	if n == 1 {
		body(index.Const(0))
	} else {
		k.For(k.begin, k.end, 1, func(task *loop.Value) { body(index.Of(task, n)) })
	}
	return n
}

// shareOnly makes this call's part of n tasks the same part of a run of them.
func (k *kernel) shareOnly(first, count *loop.Value, n int) {
	scaled := func(task *loop.Value) *loop.Value {
		return k.Op(loop.Add, first, k.Imm(loop.DivUnsigned, k.Op(loop.Mul, task, count), int64(n)))
	}
	k.begin, k.end = scaled(k.begin), scaled(k.end)
}

// eachVector covers n elements from start on with vectors. Without tail, it may stop at a row's causal bound.
func (k *kernel) eachVector(start index.Index, n int, tail bool, body func(at index.Index)) {
	visit := func(offset index.Index, lanes int) { body(start.Add(offset).Add(index.Lanes(k.Builder, lanes))) }
	k.alongRow(n, k.width, tail, nil, func(offset index.Index, _ []*loop.Value) []*loop.Value { visit(offset, k.width); return nil })
	if rest := n % k.width; rest > 0 {
		visit(index.Const(n-rest), rest)
	}
}

// extent is the size of chunk i of [0, n), in units, rounded up.
func (k *kernel) extent(i index.Index, n, size, unit int) *loop.Value {
	whole, rest := k.Index(size/unit), k.Index(index.CeilDiv(n%size, unit))
	switch {
	case n%size == 0:
		return whole
	case n < size:
		return rest
	}
	return k.Select(k.Op(loop.Lt, i.Value(k.Builder, loop.I64), k.Index(n/size)), whole, rest)
}
