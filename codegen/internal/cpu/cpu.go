// Package cpu arranges the loops of kernels for a processor with vector registers.
//
// A kernel is cut into tasks, and one call runs a range of them. No sum crosses a task, so the bits
// do not depend on how threads share the tasks.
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

// Machine is what the loops need to know of a processor.
type Machine struct {
	arch        string
	lanes       int // float32s in a register
	tileVectors int // registers across a matmul's tile
	blockWords  int // 32-bit words of a matmul's right operand that stay in the second-level cache
	lacksFMA    bool
	dotsBF16    bool // multiplies pairs of bfloat16s
	target      target.Target
}

// New describes a CPU target.
func New(t target.Target) Machine {
	m := Machine{arch: t.Arch, dotsBF16: t.Has("avx512bf16"), target: t}
	// A tile is tileRows × tileVectors accumulators, a row of the right operand and one element of
	// the left: 15 of 16 registers, or 29 of 32.
	switch {
	case t.Arch == target.ARM64:
		m.lanes, m.tileVectors, m.blockWords = 4, 4, 64<<10
	case t.Has("avx512f"):
		m.lanes, m.tileVectors, m.blockWords = 16, 4, 64<<10
	case t.Has("avx2"):
		m.lanes, m.tileVectors, m.blockWords = 8, 2, 64<<10
	default:
		m.lanes, m.tileVectors, m.blockWords, m.lacksFMA = 4, 2, 32<<10, true
	}
	return m
}

// kernel is one kernel being built.
type kernel struct {
	*element.Lowerer
	Machine
	begin, end *loop.Value // the tasks of this call
	width      int         // lanes in a step of an elementwise loop
	stages     []stage
	cutoff     *cutoff // or nil
}

// Lower builds the loops of a kernel.
func (m Machine) Lower(f *ir.Func) (*loop.Kernel, program.Kernel) {
	// Two registers a step give the processor two chains of work to overlap.
	k := &kernel{Lowerer: element.New(f, m.target), Machine: m, width: 2 * m.lanes}
	k.Team, k.LacksFMA, k.begin, k.end = k, m.lacksFMA, k.Param(), k.Param()
	tasks := map[ir.Nest]func() int{
		ir.NestMap: k.mapNest, ir.NestRows: k.rowsNest, ir.NestMatMul: k.matMulNest, ir.NestScatter: k.scatterNest,
	}[f.Nest]()
	return k.Kernel, program.Kernel{Name: f.Name, Tasks: tasks, Scratch: k.Kernel.LocalBytes, Work: element.Work(f)}
}

// Triple is the LLVM triple.
func (m Machine) Triple() string { return m.arch + "-unknown-linux-gnu" }

// Declare gives a kernel the signature that [program.Kernel] states.
func (m Machine) Declare(module *llvm.Module, k *loop.Kernel) emit.Frame {
	buffers, scratch := llvm.NewParam("buffers", types.NewPointer(types.I8Ptr)), llvm.NewParam("scratch", types.I8Ptr)
	begin, end := llvm.NewParam("begin", types.I64), llvm.NewParam("end", types.I64)
	f := module.NewFunc(k.Name, types.Void, buffers, begin, end, scratch)
	f.FuncAttrs = append(f.FuncAttrs, enum.FuncAttrNoUnwind)
	if m.lanes == 16 { // or LLVM would split every vector in two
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

// eachVector covers n elements from start on with vectors. Without tail, it may stop at a row's cutoff.
func (k *kernel) eachVector(start index.Index, n int, tail bool, body func(at index.Index)) {
	visit := func(offset index.Index, lanes int) { body(start.Add(offset).Add(index.Lanes(k.Builder, lanes))) }
	k.alongRow(n, k.width, tail, nil, func(offset index.Index, _ []*loop.Value) []*loop.Value { visit(offset, k.width); return nil })
	if rest := n % k.width; rest > 0 {
		visit(index.Const(n-rest), rest)
	}
}
