// Package ptx arranges the loops of kernels for an NVIDIA GPU. A task is a block of threads.
// No kernel uses atomics, so a rerun gives the same bits. The schedule files choose every size, and the others follow them.
package ptx

import (
	"fmt"

	llvm "github.com/llir/llvm/ir"
	"github.com/llir/llvm/ir/constant"
	"github.com/llir/llvm/ir/enum"
	"github.com/llir/llvm/ir/metadata"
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

const (
	warpSize  = 32
	maxBlocks = 1<<31 - 1

	globalSpace types.AddrSpace = 1
	sharedSpace types.AddrSpace = 3
)

// Machine generates code for one GPU target.
type Machine struct {
	target.GPU
	target target.Target
}

// New describes a GPU target.
func New(t target.Target) Machine {
	return Machine{t.GPU(), t}
}

// kernel is one kernel being built.
type kernel struct {
	*element.Lowerer
	Machine
	schedule        program.KernelSchedule
	blocks, threads int
	block, thread   index.Index
	team            int          // how many threads share a row
	tiles           int          // units of work, if the blocks take several each
	ownBarrier      *index.Index // in a warp-specialised block, that of the role that code is being built for
	maps            []*tensorMap
}

func (m Machine) newKernel(f *ir.Func) *kernel {
	k := &kernel{Lowerer: element.New(f, m.target), Machine: m, team: 1}
	k.Team, k.IsGPU = k, true
	return k
}

// Lower builds the loops of a kernel, as a valid schedule says.
func (m Machine) Lower(f *ir.Func, s program.KernelSchedule) (*loop.Kernel, program.Kernel) {
	k := m.newKernel(f)
	k.schedule, k.threads = s, s.Warps*warpSize
	map[ir.Nest]func(){
		ir.NestMap: k.mapNest, ir.NestRows: k.rowsNest, ir.NestMatMul: k.matMulNest, ir.NestScatter: k.scatterNest,
		ir.NestChain: k.chainNest,
	}[f.Nest]()
	if k.Kernel.LocalBytes > m.SharedBytes {
		ir.Fail("its schedule needs %d bytes of shared memory, and a block on %v has %d", k.Kernel.LocalBytes, m.target, m.SharedBytes)
	}
	launch := program.Kernel{Name: f.Name, Tasks: k.blocks, Tiles: k.tiles, Threads: k.threads, Shared: k.Kernel.LocalBytes, Work: element.Work(f), Schedule: s}
	for _, t := range k.maps {
		launch.TensorMaps = append(launch.TensorMaps, t.TensorMap)
	}
	k.Kernel.TensorMaps, k.Kernel.Threads = len(k.maps), k.threads
	// Otherwise ptxas may spill registers, to make room for a second block that shared memory has no room for.
	k.Kernel.Alone = k.Kernel.Alone || 2*k.Kernel.LocalBytes > m.ProcessorSharedBytes
	return k.Kernel, launch
}

const threadRegister = "llvm.nvvm.read.ptx.sreg.tid.x"

// launch fixes the size of the grid. Each nest begins with it.
func (k *kernel) launch(blocks int) {
	if blocks > maxBlocks {
		ir.Fail("%v%v needs %d blocks, and a GPU launches at most %d; use a smaller micro-batch", k.Func.Nest, k.Func.Domain, blocks, maxBlocks)
	}
	k.blocks, k.block = blocks, index.Of(k.Register("llvm.nvvm.read.ptx.sreg.ctaid.x", false), blocks)
	k.thread = index.Of(k.Register(threadRegister, true), k.threads)
}

// launchPersistent is [kernel.launch] for blocks that each stay on a processor, and are dealt some units of work in turn.
// A card with fewer processors than the target launches fewer blocks, so only the kernel knows how many there are.
func (k *kernel) launchPersistent(units int) { k.launch(min(units, max(k.target.Processors, 1))) }

// deal says how many turns this block has at those units, and which unit it takes in each.
func (k *kernel) deal(units int) (turns *loop.Value, unitIn func(turn *loop.Value) index.Index) {
	blocks := k.Convert(k.Register("llvm.nvvm.read.ptx.sreg.nctaid.x", false), loop.I32)
	turns = k.Imm(loop.Add, k.Op(loop.DivUnsigned, k.int32(k.block.Times(-1).Plus(units-1)), blocks), 1)
	return turns, func(turn *loop.Value) index.Index {
		return index.Of(k.Convert(k.Op(loop.Add, k.Op(loop.Mul, turn, blocks), k.int32(k.block)), loop.I64), units)
	}
}

// Triple is the LLVM triple.
func (Machine) Triple() string { return "nvptx64-nvidia-cuda" }

// Declare gives a kernel one pointer for each buffer, its tensor maps by value, and its shared memory.
func (Machine) Declare(module *llvm.Module, k *loop.Kernel) emit.Frame {
	var params []*llvm.Param
	for _, buffer := range k.Buffers {
		if buffer.Space != loop.Local {
			params = append(params, llvm.NewParam(fmt.Sprint("buffer", buffer.Slot), &types.PointerType{ElemType: types.I8, AddrSpace: globalSpace}))
		}
	}
	for i := range k.TensorMaps {
		bytes := types.NewArray(tensorMapBytes, types.I8)
		param := llvm.NewParam(fmt.Sprint("map", i), types.NewPointer(bytes))
		param.Attrs = []llvm.ParamAttribute{llvm.Byval{Typ: bytes}, llvm.Align(tensorMapAlignment)}
		params = append(params, param)
	}
	f := module.NewFunc(k.Name, types.Void, params...)
	f.CallingConv = enum.CallingConvPTXKernel
	annotate(module, f, "maxntidx", k.Threads)
	if k.Alone { // ptxas ignores setmaxnreg unless it knows how many registers a thread begins with
		annotate(module, f, "minctasm", 1)
	}
	entry := f.NewBlock("")
	frame := emit.Frame{Func: f, Arena: func(slot int) value.Value { return params[slot] }}
	if k.LocalBytes > 0 {
		frame.Local = entry.NewBitCast(sharedMemory(module), &types.PointerType{ElemType: types.I8, AddrSpace: sharedSpace})
	}
	return frame
}

// annotate sets one of a kernel's launch bounds.
func annotate(module *llvm.Module, f *llvm.Func, bound string, n int) {
	const name = "nvvm.annotations"
	if module.NamedMetadataDefs[name] == nil {
		module.NamedMetadataDefs[name] = &metadata.NamedDef{Name: name}
	}
	node := &metadata.Tuple{MetadataID: -1, Fields: []metadata.Field{f, &metadata.String{Value: bound}, constant.NewInt(types.I32, int64(n))}}
	module.MetadataDefs = append(module.MetadataDefs, node)
	module.NamedMetadataDefs[name].Nodes = append(module.NamedMetadataDefs[name].Nodes, node)
}

// sharedMemory is the module's one global. It is dynamic, for static shared memory is limited to 48 KB.
func sharedMemory(module *llvm.Module) *llvm.Global {
	if len(module.Globals) == 0 {
		shared := module.NewGlobal("shared$memory", types.NewArray(0, types.I8)) // no kernel can have this name
		shared.Linkage, shared.Align = enum.LinkageExternal, swizzleRows*rowBytes
		shared.AddrSpace, shared.Typ.AddrSpace = sharedSpace, sharedSpace // llir caches the type
	}
	return module.Globals[0]
}
