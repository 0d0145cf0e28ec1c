// Package cuda is the device that runs PTX on an NVIDIA GPU, through the driver alone.
//
// A binary that links the driver cannot start without it, so the device is built only with the cuda tag.
// Without the tag, [Cards] and [New] say how to get it.
package cuda

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"time"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/runtime"
)

// ErrNoMemory means that a GPU cannot give a rank the memory it needs.
var ErrNoMemory = errors.New("not enough GPU memory")

// ErrFault means that a kernel has trapped. The process can then use no GPU again.
var ErrFault = errors.New("a kernel faulted")

// Card is one of this machine's GPUs.
type Card struct {
	Ordinal    int
	Name       string
	Capability int // 86 for compute capability 8.6
	Bytes      int
	Processors int
	Driver     int // the newest CUDA that its driver has: 12040 for 12.4
}

// Bench runs kernels one at a time, on any aligned spans of its arena. The device that [New] returns is one too.
// A kernel is an index into those that it was given. PTX or a launch that the driver refuses leaves it usable.
// If ctx ends before a kernel does, Close does not wait for that kernel.
type Bench interface {
	runtime.Device
	// Load adds a kernel of another module. Several goroutines may call it at once, and beside any method but Close.
	Load(ptx []byte, k program.Kernel) (kernel int, err error)
	// Copy queues a copy between two spans that do not overlap.
	Copy(dst, src program.Span) error
	// Run launches a kernel, and waits for it.
	Run(ctx context.Context, kernel int, buffers []program.Span) error
	// Time runs some launches in order, and gives the time of each, as the GPU measures it.
	// If cold is set, each finds nothing of its buffers in the second-level cache.
	Time(ctx context.Context, launches []program.Instr, cold bool) ([]time.Duration, error)
}

// DescribeDriver names the release of NVIDIA's kernel module, if the system says it, and its CUDA: "550.54.15, for CUDA 12.4".
func (c Card) DescribeDriver() string {
	text, _ := os.ReadFile("/proc/driver/nvidia/version")
	module := string(regexp.MustCompile(`\b\d{3,}(\.\d+)+\b`).Find(text))
	return cmp.Or(module, "of an unknown release") + ", for CUDA " + release(c.Driver)
}

// Options places a device.
type Options struct {
	Card     Card
	NCCL     bool // each rank has a card of its own, and NCCL joins them; otherwise collectives pass through the host
	NoGraphs bool // queue every kernel anew in each step, inside a profiler's range for its module

	// Host is a device for the program's HostPart, if it has one. The GPU's device then owns it.
	Host runtime.HostDevice
}

func (c Card) String() string {
	return fmt.Sprintf("GPU %d (%s, compute capability %d.%d)", c.Ordinal, c.Name, c.Capability/10, c.Capability%10)
}

// oldestDriver has all the calls that the device makes.
const oldestDriver = 12000

func release(cuda int) string { return fmt.Sprintf("%d.%d", cuda/1000, cuda%1000/10) }

// runs reports whether a driver that is new enough can compile a target's PTX for c. What ends in "a" is for one generation only.
func (c Card) runs(t target.Target) bool {
	return t.SM == "sm_80" && c.Capability >= 80 || t.SM == "sm_89" && c.Capability >= 89 || t.SM == "sm_90a" && c.Capability == 90
}

// Target is the richest target that all of some cards run, with their driver.
func Target(cards []Card) (target.Target, error) {
	var unfit error
	for _, name := range []string{"sm_90a", "sm_89", "sm_80"} {
		t, err := target.Parse(name)
		if err != nil {
			return t, err
		}
		if unfit = Check(cards, t); unfit == nil {
			return t, nil
		}
	}
	return target.Target{}, fmt.Errorf("%w, which is the oldest target; update the driver, choose other GPUs with CUDA_VISIBLE_DEVICES, or use %v cpu", unfit, option.Device)
}

// Check names the first of some cards that does not run a target, or whose driver is too old for it.
func Check(cards []Card, t target.Target) error {
	for _, c := range cards {
		if !c.runs(t) {
			return fmt.Errorf("%v cannot run code for %v", c, t)
		} else if needed := max(t.OldestDriver(), oldestDriver); c.Driver < needed {
			return fmt.Errorf("%v has a driver for CUDA %s, and needs one for %s or later to run code for %v", c, release(c.Driver), release(needed), t)
		}
	}
	return nil
}
