package target

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// What a processor can do is stated here once, for both the passes and code generation.
// It all follows from a [Target]'s fields, so a compiled folder stores none of it.

// CPU describes the vector unit and the caches of a CPU target.
type CPU struct {
	Lanes      int  // float32s in a vector register
	Registers  int  // vector registers
	BlockBytes int  // of the second-level cache, which a matmul may fill with its right operand
	HasFMA     bool // it has a fused multiply-add
	DotsBF16   bool // it multiplies pairs of bfloat16s
}

// CPU describes t, which must not be a GPU.
func (t Target) CPU() CPU {
	switch {
	case t.Arch == ARM64:
		return CPU{Lanes: 4, Registers: 32, BlockBytes: 256 << 10, HasFMA: true}
	case t.Has("avx512f"):
		return CPU{Lanes: 16, Registers: 32, BlockBytes: 256 << 10, HasFMA: true, DotsBF16: t.Has("avx512bf16")}
	case t.Has("avx2"):
		return CPU{Lanes: 8, Registers: 16, BlockBytes: 256 << 10, HasFMA: true}
	}
	return CPU{Lanes: 4, Registers: 16, BlockBytes: 128 << 10}
}

// GPU describes a generation of GPUs.
type GPU struct {
	SharedBytes   int        // the most shared memory for a block, on every GPU that runs the generation's code
	NarrowFloats  []ir.DType // those that it converts in one instruction, and that its tensor cores multiply
	HasWarpGroups bool       // four warps can multiply together, straight from shared memory

	processors int // of an A100, an RTX 4090 or an H100
}

var gpus = map[string]GPU{
	"sm_80":  {processors: 108, SharedBytes: 99 << 10, NarrowFloats: []ir.DType{ir.F16, ir.BF16}},
	"sm_89":  {processors: 128, SharedBytes: 99 << 10, NarrowFloats: []ir.DType{ir.F16, ir.BF16, ir.E4M3, ir.E5M2}},
	"sm_90a": {processors: 132, SharedBytes: 227 << 10, NarrowFloats: []ir.DType{ir.F16, ir.BF16, ir.E4M3, ir.E5M2}, HasWarpGroups: true},
}

// GPU describes t's generation. It is zero for a CPU.
func (t Target) GPU() GPU { return gpus[t.SM] }

// HasDeviceMemory reports whether t's kernels work in a memory apart from the host's. State can then be offloaded,
// and a transport needs a kernel for any sum that it cannot do itself.
func (t Target) HasDeviceMemory() bool { return t.IsGPU() }

// Converts reports whether kernels for t use its own instructions to convert between float32 and a narrower float.
func (t Target) Converts(dtype ir.DType) bool {
	if t.IsGPU() {
		return slices.Contains(t.GPU().NarrowFloats, dtype)
	}
	return dtype == ir.F16 && (t.Arch == ARM64 || t.Has("f16c"))
}

// MatMulLimits is what decides whether a matmul is worth splitting along k.
type MatMulLimits struct {
	MinTile    int // the rows, and the columns, of the smallest tile
	MinDepth   int // the least of k that fills the load pipeline
	DepthAlign int // the multiple of k at which operands can be loaded in whole k-tiles
	Concurrent int // how many tiles it takes to occupy every processor; 0 where no matmul is split
}

// MatMul gives t's limits. They are zero for a CPU, whose code must not depend on the number of its threads.
func (t Target) MatMul() MatMulLimits {
	if !t.IsGPU() {
		return MatMulLimits{}
	}
	return MatMulLimits{MinTile: 64, MinDepth: 512, DepthAlign: 64, Concurrent: t.Processors}
}

// MaxChainColumns is the most sums that fit in registers for each row of a chain, on any target that has chains.
const MaxChainColumns = 128

// ChainLimits bounds the kernels that fuse a chain of matmuls, such as an attention.
type ChainLimits struct {
	MinColumns, MaxColumns int // of the sums that a chain keeps in registers for each row
	MinLength              int // fewer rows of queries or keys are not worth a chain
}

// Chain gives t's limits, and reports whether it has such kernels at all.
func (t Target) Chain() (limits ChainLimits, ok bool) {
	if !t.IsGPU() {
		return ChainLimits{}, false
	}
	return ChainLimits{MinColumns: 2, MaxColumns: MaxChainColumns, MinLength: 16}, true
}
