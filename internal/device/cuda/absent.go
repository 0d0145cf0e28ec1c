//go:build !cuda

package cuda

import (
	"context"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/runtime"
)

// Built says whether this binary has the device.
const Built = false

var errAbsent = badinput.Errorf("this dscc is built without CUDA; in a clone, `make cuda` builds ./dscc-cuda, which runs on NVIDIA GPUs (see docs/cuda.md)")

// Cards lists the GPUs that the driver shows.
func Cards() ([]Card, error) { return nil, errAbsent }

// NCCLVersion loads NCCL, and says which release it is.
func NCCLVersion() (string, error) { return "", errAbsent }

// New returns a device for one rank of a valid program, whose kernels are in ptx.
func New(_ []byte, _ *program.Program, _ Options) (runtime.Accelerator, error) { return nil, errAbsent }

// NewBench loads some kernels, whose code is in ptx, beside an arena of zeros. There may be none.
func NewBench(_ Card, _ []byte, _ []program.Kernel, _ int) (Bench, error) { return nil, errAbsent }

// CheckNCCL takes a communicator of one rank through all that a run asks of one, and says what it did.
func CheckNCCL(context.Context, Card) (summary string, err error) { return "", errAbsent }
