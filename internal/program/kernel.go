package program

import (
	"github.com/dscc-dev/dscc/ir"
)

// Kernel is the symbol and launch shape of one generated function.
//
// On a CPU it is `void name(void **buffers, int64 begin, int64 end, void *scratch)`, and runs the
// tasks in [begin, end), which must not be empty. However the tasks are shared among threads, the
// bits are the same. On a GPU it takes one pointer for each buffer and then its tensor maps, and a task is a block.
type Kernel struct {
	Name    string `json:"name"` // also the name of its definition in the final IR
	Tasks   int    `json:"tasks"`
	Tiles   int    `json:"tiles,omitempty"`   // GPU: units of work, if the blocks are persistent and take several each
	Threads int    `json:"threads,omitempty"` // GPU: threads in a block
	Shared  int    `json:"shared,omitempty"`  // GPU: bytes of dynamic shared memory for a block, which may be over 48 KB
	Scratch int    `json:"scratch,omitempty"` // CPU: bytes that each thread needs for itself, aligned as buffers are
	Work    int    `json:"work"`              // roughly how many arithmetic operations all tasks do
	Host    bool   `json:"host,omitempty"`    // it is for the CPU in a GPU program, and its buffers are in the host arena

	TensorMaps []TensorMap `json:"tensor_maps,omitempty"`

	// Schedule records how the code was generated. The runtime does not need it, and older folders lack it.
	Schedule KernelSchedule `json:"schedule,omitzero"`
}

// BlocksOn is how many blocks to launch on a GPU with some number of processors. Persistent blocks share out the tiles however
// many they are, with the same bits. Each fills a processor, so any more would wait for the others to finish.
func (k Kernel) BlocksOn(processors int) int {
	if k.Tiles > 0 {
		return min(k.Tasks, processors)
	}
	return k.Tasks
}

// TensorMap describes part of a buffer to a GPU's tensor memory accelerator (TMA), which copies boxes of it to and from
// shared memory. The driver encodes it for each launch, and the kernel takes those 128 bytes by value.
// Axes are listed innermost first. What lies past an extent is read as zeros, and is not written.
type TensorMap struct {
	Buffer       int   `json:"buffer"`           // which of the kernel's pointers
	Offset       int   `json:"offset,omitempty"` // bytes from there to the first element
	ElementBytes int   `json:"element_bytes"`
	Extents      []int `json:"extents"`
	Strides      []int `json:"strides"` // in bytes, for every axis but the first, which is dense
	Box          []int `json:"box"`
	Swizzle      int   `json:"swizzle,omitempty"` // the bytes in a swizzled row of shared memory: 32, 64 or 128
}

// KernelSchedule is every choice that shapes a kernel's loops. Package codegen picks one for each kernel,
// or takes the caller's. A field that means nothing for the kernel's nest and target is zero.
//
// Any valid schedule computes the same function, but KTile and Team set the order of a sum, and so its rounding.
type KernelSchedule struct {
	Lanes        int `json:"lanes,omitempty"`         // neighbouring elements that a thread takes in one step
	TaskElements int `json:"task_elements,omitempty"` // CPU: neighbouring elements in a task of a map or a scatter
	Warps        int `json:"warps,omitempty"`         // GPU: in a block
	Team         int `json:"team,omitempty"`          // GPU: threads that share a row, a column's sum, or a column of a scatter's table

	// A tile is the sums of a product that are kept in registers, by a CPU's microkernel or a GPU's block.
	TileRows    int `json:"tile_rows,omitempty"`
	TileColumns int `json:"tile_columns,omitempty"`
	Stages      int `json:"stages,omitempty"` // GPU: k-tiles that shared memory holds at once

	// A GPU's persistent block takes tile after tile. It has four more warps, which fetch operands by TMA for the others.
	// Those share each tile, or in a ping-pong, one half multiplies a tile while the other runs the epilogue of the last.
	Persistent bool `json:"persistent,omitempty"`
	PingPong   bool `json:"ping_pong,omitempty"`

	// The tiles of a cache block run close together, and so share their operands in the second-level cache.
	BlockRows    int `json:"block_rows,omitempty"`
	BlockColumns int `json:"block_columns,omitempty"` // CPU; on a GPU it spans all columns

	// The rest are for a CPU's matmul. It measures k in words of 32 bits: one float32, or a pair of bfloat16s.
	// A CPU's chain has a KTile too, in keys. Its tiles are transposed: TileRows keys for TileColumns rows.
	StripRows        int  `json:"strip_rows,omitempty"`        // of a cache block, that are packed at once
	KTile            int  `json:"k_tile,omitempty"`            // words that are packed at once
	PrefetchInterval int  `json:"prefetch_interval,omitempty"` // words between two bursts of prefetches
	Unroll           int  `json:"unroll,omitempty"`            // words in one iteration of the microkernel
	LeftInPlace      bool `json:"left_in_place,omitempty"`     // the left operand is read where it lies, and not packed
}

// SumKernel is the symbol of the CPU function that transports add with. It has a kernel's
// signature and adds buffers[1][i] to buffers[0][i] for each element i in [begin, end).
func SumKernel(dtype ir.DType) string { return "sum_" + dtype.String() }

// PeakKernel is the symbol of the CPU function that does nothing but the multiply-adds of a type's
// matmuls. It has a kernel's signature, needs a page of scratch, and does PeakWork operations in a task.
func PeakKernel(dtype ir.DType) string { return "peak_" + dtype.String() }

// PeakWork is the operations in a task of a [PeakKernel].
const PeakWork = 3 << 19

// SumRoutine names the routine with which a GPU's transport adds 8-bit floats for a group. It is one launch,
// which takes a row from each rank and gives their sum, as package collective defines it.
func SumRoutine(group string, dtype ir.DType) string { return "sum." + dtype.String() + "." + group }

// ListKernel is the symbol of the CPU function that runs whole kernels one after another. It has a
// kernel's signature, and its task i is the kernel buffers[3i], on buffers[3i+1], for buffers[3i+2] tasks.
const ListKernel = "run_list"
