package program

import (
	"github.com/dscc-dev/dscc/ir"
)

// Kernel is the symbol and launch shape of one generated function.
//
// On a CPU it is `void name(void **buffers, int64 begin, int64 end, void *scratch)`, and runs the
// tasks in [begin, end), which must not be empty. However the tasks are shared among threads, the
// bits are the same. On a GPU it takes one pointer for each buffer, and a task is a block.
type Kernel struct {
	Name    string `json:"name"` // also the name of its definition in the final IR
	Tasks   int    `json:"tasks"`
	Threads int    `json:"threads,omitempty"` // GPU: threads in a block
	Shared  int    `json:"shared,omitempty"`  // GPU: bytes of dynamic shared memory for a block, which may be over 48 KB
	Scratch int    `json:"scratch,omitempty"` // CPU: bytes that each thread needs for itself, aligned as buffers are
	Work    int    `json:"work"`              // roughly how many arithmetic operations all tasks do
	Host    bool   `json:"host,omitempty"`    // it is for the CPU in a GPU program, and its buffers are in the host arena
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
