// Package ptx arranges the loops of kernels for an NVIDIA GPU. A task is a block of threads.
// No kernel uses atomics, so a rerun gives the same bits.
package ptx

import (
	"fmt"

	llvm "github.com/llir/llvm/ir"
	"github.com/llir/llvm/ir/constant"
	"github.com/llir/llvm/ir/enum"
	"github.com/llir/llvm/ir/types"
	"github.com/llir/llvm/ir/value"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/emit"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
	"github.com/dscc-dev/dscc/ir/target"
)

const (
	warpSize     = 32
	blockThreads = 256
	maxBlocks    = 1<<31 - 1

	globalSpace types.AddrSpace = 1
	sharedSpace types.AddrSpace = 3
)

// Machine is a GPU from sm_80 on.
type Machine struct{ Target target.Target }

// kernel is one kernel being built.
type kernel struct {
	*element.Lowerer
	block *loop.Value
	warp  index.Index // within the block
	lane  index.Index // within the warp
}

// Lower builds the loops of a kernel.
func (m Machine) Lower(f *ir.Func) (*loop.Kernel, program.Kernel) {
	k := &kernel{Lowerer: element.New(f, element.ConversionsOf(m.Target))}
	const thread = "llvm.nvvm.read.ptx.sreg.tid.x"
	k.Team, k.block = k, k.Register("llvm.nvvm.read.ptx.sreg.ctaid.x", false)
	k.warp = index.Of(k.Imm(loop.DivUnsigned, k.Register(thread, false), warpSize), blockThreads/warpSize)
	k.lane = index.Of(k.Imm(loop.And, k.Register(thread, true), warpSize-1), warpSize)
	blocks := map[ir.Nest]func() int{
		ir.NestMap: k.mapNest, ir.NestRows: k.rowsNest, ir.NestMatMul: k.matMulNest, ir.NestScatter: k.scatterNest,
	}[f.Nest]()
	if blocks > maxBlocks {
		ir.Fail("%v%v needs %d blocks, and a GPU launches at most %d; use a smaller micro-batch", f.Nest, f.Domain, blocks, maxBlocks)
	}
	return k.Kernel, program.Kernel{Name: f.Name, Tasks: blocks, Threads: blockThreads, Work: element.Work(f)}
}

// Triple is the LLVM triple.
func (Machine) Triple() string { return "nvptx64-nvidia-cuda" }

// Declare gives a kernel one pointer for each buffer, and its shared memory.
func (Machine) Declare(module *llvm.Module, k *loop.Kernel) emit.Frame {
	var params []*llvm.Param
	for _, buffer := range k.Buffers {
		if buffer.Space != loop.Local {
			params = append(params, llvm.NewParam(fmt.Sprint("buffer", buffer.Slot), &types.PointerType{ElemType: types.I8, AddrSpace: globalSpace}))
		}
	}
	f := module.NewFunc(k.Name, types.Void, params...)
	f.CallingConv = enum.CallingConvPTXKernel
	entry := f.NewBlock("")
	frame := emit.Frame{Func: f, Arena: func(slot int) value.Value { return params[slot] }}
	if k.LocalBytes > 0 {
		shared := module.NewGlobalDef(k.Name+"_shared", constant.NewUndef(types.NewArray(uint64(k.LocalBytes), types.I8)))
		shared.Linkage, shared.Align = enum.LinkageInternal, 16
		shared.AddrSpace, shared.Typ.AddrSpace = sharedSpace, sharedSpace // llir caches the type
		frame.Local = entry.NewBitCast(shared, &types.PointerType{ElemType: types.I8, AddrSpace: sharedSpace})
	}
	return frame
}

func (k *kernel) thread() index.Index { return k.warp.Times(warpSize).Add(k.lane) }

// below builds body for only those threads whose i is below n.
func (k *kernel) below(i index.Index, n int, body func(i index.Index)) {
	if confined, inside := i.Confine(k.Builder, n); inside == nil {
		body(confined)
	} else {
		v := i.Value(k.Builder, loop.I64)
		k.If(k.Op(loop.Lt, v, k.Index(n)), func() { body(index.Of(v, n)) }, nil)
	}
}

// eachThread gives each of n items to one thread, and returns the number of blocks.
func (k *kernel) eachThread(n int, body func(i index.Index)) int {
	blocks := index.CeilDiv(n, blockThreads)
	k.below(index.Of(k.block, blocks).Times(blockThreads).Add(k.thread()), n, body)
	return blocks
}

func (k *kernel) mapNest() int { return k.eachThread(k.Func.Domain.Size(), k.Point) }

func (k *kernel) scatterNest() int {
	return k.eachThread(k.ScatterWidth(), func(column index.Index) {
		k.Scatter(func(visit func(index.Index)) { visit(column) })
	})
}

// rowsNest gives each row to a warp, whose threads take neighbouring elements.
func (k *kernel) rowsNest() int {
	const warps = blockThreads / warpSize
	rows, columns := k.Func.Domain[0], k.Func.Domain[1]
	blocks := index.CeilDiv(rows, warps)
	k.below(index.Of(k.block, blocks).Times(warps).Add(k.warp), rows, func(row index.Index) {
		store, lane := k.Results(rows, row), k.lane.Value(k.Builder, loop.I64)
		k.For(lane, k.Index(columns), warpSize, func(i *loop.Value) { k.Point(row.Times(columns).Add(index.Of(i, columns))) })
		k.If(k.Imm(loop.Eq, lane, 0), store, nil)
	})
	return blocks
}

// Reduce keeps a partial result in each thread of a warp, then exchanges them in a butterfly.
func (k *kernel) Reduce(n int, m element.Monoid, term func(index.Index) *loop.Value) *loop.Value {
	partial := k.Fold(k.lane.Value(k.Builder, loop.I64), k.Index(n), warpSize, []*loop.Value{m.Identity},
		func(i *loop.Value, partial []*loop.Value) []*loop.Value {
			return []*loop.Value{m.Combine(partial[0], term(index.Of(i, n)))}
		})[0]
	for distance := warpSize / 2; distance > 0; distance /= 2 {
		partial = m.Combine(partial, k.exchange(partial, distance))
	}
	return partial
}

// exchange returns v as the thread has it whose lane differs from this one's by the given bits.
func (k *kernel) exchange(v *loop.Value, bits int) *loop.Value {
	word := func(w *loop.Value) *loop.Value {
		everyLane := k.Int(loop.I32, -1)
		return k.Together("llvm.nvvm.shfl.sync.bfly.i32", loop.I32, everyLane, w, k.Int(loop.I32, int64(bits)), k.Int(loop.I32, warpSize-1))
	}
	if v.Kind != loop.I64 {
		return k.Bitcast(word(k.Bitcast(v, loop.I32)), v.Kind)
	}
	half := func(w *loop.Value) *loop.Value { return k.ZeroExtend(word(k.Convert(w, loop.I32)), loop.I64) }
	return k.Op(loop.Or, half(v), k.Imm(loop.ShiftLeft, half(k.Imm(loop.ShiftRight, v, 32)), 32))
}

func (k *kernel) barrier() { k.Together("llvm.nvvm.barrier0", loop.None) }
