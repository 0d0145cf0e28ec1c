package target

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// What a processor can do is stated here once, for both the passes and code generation.
// It all follows from a [Target]'s fields, so a compiled folder stores none of it.

// CPU describes the arithmetic units and the cache of a CPU target.
type CPU struct {
	Lanes      int  // float32s in a vector register
	Registers  int  // vector registers
	CacheBytes int  // of a core's second-level cache
	HasFMA     bool // it has a fused multiply-add
	DotsBF16   bool // its vector unit rounds to bfloat16s, and multiplies pairs of them
	HasTiles   bool // it multiplies whole matrices of bfloat16s, as AMX does
}

// CPU describes t, which must not be a GPU.
func (t Target) CPU() CPU {
	c := CPU{Lanes: 4, Registers: 16, CacheBytes: 256 << 10}
	switch {
	case t.Arch == ARM64:
		c = CPU{Lanes: 4, Registers: 32, CacheBytes: 1 << 20, HasFMA: true}
	case t.Has("avx512f"):
		c = CPU{Lanes: 16, Registers: 32, CacheBytes: 1 << 20, HasFMA: true, DotsBF16: t.Has("avx512bf16")}
	case t.Has("avx2"):
		c = CPU{Lanes: 8, Registers: 16, CacheBytes: 512 << 10, HasFMA: true}
	}
	if t.Has("amx-bf16") || t.LowersTiles {
		c.HasTiles, c.CacheBytes = true, 2<<20
	}
	c.CacheBytes = cmp.Or(t.CacheBytes, c.CacheBytes)
	return c
}

// GPU describes a generation of GPUs.
type GPU struct {
	SharedBytes   int        // the most shared memory for a block, on every GPU that runs the generation's code
	NarrowFloats  []ir.DType // those that it converts in one instruction, and that its tensor cores multiply
	HasWarpGroups bool       // four warps can multiply together, straight from shared memory

	ProcessorSharedBytes int // for all the blocks on a processor of the GPU that it is tiled for

	processors int // of an A100, an RTX 4090 or an H100
}

var gpus = map[string]GPU{
	"sm_80":  {processors: 108, ProcessorSharedBytes: 164 << 10, SharedBytes: 99 << 10, NarrowFloats: []ir.DType{ir.F16, ir.BF16}},
	"sm_89":  {processors: 128, ProcessorSharedBytes: 100 << 10, SharedBytes: 99 << 10, NarrowFloats: []ir.DType{ir.F16, ir.BF16, ir.E4M3, ir.E5M2}},
	"sm_90a": {processors: 132, ProcessorSharedBytes: 228 << 10, SharedBytes: 227 << 10, NarrowFloats: []ir.DType{ir.F16, ir.BF16, ir.E4M3, ir.E5M2}, HasWarpGroups: true},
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

// ChainLimits bounds the kernels that fuse a chain of matmuls, such as an attention.
type ChainLimits struct {
	MinColumns, MaxColumns int // of a product
	MaxSums                int // that a chain keeps for each row, of all its products, in a GPU's registers or a CPU's cache
	MinLength              int // fewer rows of queries or keys are not worth a chain
	MinKeysPerColumn       int // in float32: with no more keys than this for each column of a head, scores cost less to store than to compute again
}

// Chain gives t's limits.
func (t Target) Chain() ChainLimits {
	if t.IsGPU() {
		return ChainLimits{MinColumns: 2, MaxColumns: 128, MaxSums: 256, MinLength: 16}
	}
	return ChainLimits{MinColumns: 2, MaxColumns: 512, MaxSums: 512, MinLength: 16, MinKeysPerColumn: 2}
}

// LoopLimits is what the passes must know to spare a target launches and passes over memory. It is zero for a CPU.
type LoopLimits struct {
	RowAlign      int  // the bytes that the rows of a matmul's operand must be a multiple of, to be copied as they lie
	MergesKernels bool // a launch, or another pass over a tensor, costs enough to merge kernels that do not need each other
	StacksParts   bool // matmuls read the parts of a gradient where they were written, and no kernel joins them

	// A row of so many elements is kept in registers, in whole units. Its kernel can then also sum columns, down a run of rows.
	MinHeldRow, MaxHeldRow, HeldRowUnit int
	MaxColumnSums                       int
	MinRun, MaxRun                      int
	PartialSums                         int // how many elements of such sums give every processor work
}

// Loops gives t's limits.
func (t Target) Loops() LoopLimits {
	if !t.IsGPU() {
		return LoopLimits{}
	}
	return LoopLimits{RowAlign: 16, MergesKernels: true, StacksParts: true,
		MinHeldRow: 256, MaxHeldRow: 6144, HeldRowUnit: 8, MaxColumnSums: 3, MinRun: 8, MaxRun: 128, PartialSums: 1 << 19}
}

// LogitsLimits sizes the chunks in which a wide projection and its loss are computed.
type LogitsLimits struct {
	// A chunk has MaxRows, or half as many while its logits are over Bytes, down to MinRows. FrozenBytes is for a projection that
	// is not trained. Otherwise each chunk reads and writes the whole of its gradient, which takes more rows to repay.
	MinRows, MaxRows, RowUnit int
	Bytes, FrozenBytes        int

	InPlace bool // one kernel finds the loss, and writes its gradient over the logits
}

// Logits gives t's limits. A CPU's rows repay reading the weights, and a GPU's also fill whole waves of tiles.
func (t Target) Logits() LogitsLimits {
	if !t.IsGPU() {
		return LogitsLimits{MinRows: 256, MaxRows: 512, RowUnit: 32, Bytes: 48 << 20, FrozenBytes: 48 << 20}
	}
	rows := 64 * t.Processors
	return LogitsLimits{MinRows: rows / 8, MaxRows: rows, RowUnit: min(rows, 128), Bytes: 1 << 30, FrozenBytes: 256 << 20, InPlace: true}
}
