package driver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/runtime"
)

// Device is the kind of processor that a job computes on.
type Device string

// The devices. With none named, a job's target or its folder decides, and otherwise it is the CPU.
const (
	CPU       Device = "cpu"
	CUDA      Device = "cuda" // NVIDIA GPUs, in a binary that is built with the cuda tag
	AnyDevice Device = "auto" // as with none named, except that a model gets this machine's GPUs if it can
)

// deviceTarget is the target for a job that names none.
func (j *Job) deviceTarget() (target.Target, error) {
	if j.Device != CUDA && (j.Device != AnyDevice || !cuda.Built) {
		return target.Native(), nil
	}
	cards, err := cuda.Cards()
	if err != nil {
		return j.withoutGPU(err)
	}
	t, err := cuda.Target(cards)
	if err != nil {
		return j.withoutGPU(badinput.Errorf("%w", err))
	}
	return t, nil
}

func (j *Job) withoutGPU(reason error) (target.Target, error) {
	if j.Device == CUDA {
		return target.Target{}, reason
	}
	j.warn(fmt.Sprint("running on the CPU: ", reason))
	return target.Native(), nil
}

// checkDevice refuses a target that is not for the job's device.
func (j *Job) checkDevice(source string, t target.Target) error {
	switch {
	case !slices.Contains([]Device{"", CPU, CUDA, AnyDevice}, j.Device):
		return badinput.Errorf("there is no device %q; use cpu or cuda", j.Device)
	case j.Device == CPU && t.IsGPU(), j.Device == CUDA && !t.IsGPU():
		return badinput.Errorf("%s is compiled for %v, which %v %s cannot run; leave out %[3]v, or compile it with another %[5]v", source, t, option.Device, j.Device, option.Target)
	}
	return nil
}

// prepareGPU builds p's code, and loads any that is for the host. The caller holds mu.
func (p *Program) prepareGPU(ctx context.Context) error {
	if _, err := cuda.Cards(); err != nil {
		return fmt.Errorf("%s is compiled for %v, and only %v cpu would run here: %w", p.source, p.Target(), option.Target, err)
	}
	if err := p.build(ctx); err != nil {
		return err
	}
	return p.loadHost()
}

// openGPU returns the device of a rank of a prepared program. library has the host's kernels, if there are any.
func (p *Program) openGPU(rank int, library *cpu.Library, host cpu.Options, o RunOptions) (runtime.Device, error) {
	options, err := p.placeOnGPU(rank, o)
	if err != nil {
		return nil, err
	}
	part := p.layout.PartOf(rank)
	if part.HostBytes > 0 {
		if options.Host, err = cpu.New(library, part.HostPart(), host); err != nil {
			return nil, err
		}
	}
	device, err := cuda.New(p.code, part, options)
	if errors.Is(err, cuda.ErrNoMemory) {
		return nil, badinput.Errorf("%w (%s); offload the optimizer, or %s", err, p.describeMemory(), lessMemory)
	}
	return device, err
}

// placeOnGPU assigns the ranks of this machine to its cards in turn. A launcher's processes always communicate through NCCL,
// as each may be shown only its own card.
func (p *Program) placeOnGPU(rank int, o RunOptions) (cuda.Options, error) {
	cards, err := chooseCards(o.GPUs)
	if err != nil {
		return cuda.Options{}, err
	}
	ranks := p.config.Ranks
	options := cuda.Options{NoGraphs: os.Getenv("DSCC_CUDA_GRAPHS") == "0", NCCL: o.Backend == launch.NCCL || ranks > 1 && o.Backend != launch.Local}
	switch {
	case o.neighbours.OnHost > 0:
		rank = o.neighbours.LocalRank
	case ranks <= len(cards):
	case o.Backend == launch.NCCL:
		return options, badinput.Errorf("NCCL needs a GPU for each of the %d ranks, and there are %d; use fewer ranks, or %v local", ranks, len(cards), option.Backend)
	default:
		if options.NCCL = false; rank == 0 && o.Backend != launch.Local {
			p.job.warn(fmt.Sprintf("there are fewer GPUs than ranks (%d for %d), so ranks share them, and collectives pass through host memory", len(cards), ranks))
		}
	}
	options.Card = cards[rank%len(cards)]
	if err := cuda.Check([]cuda.Card{options.Card}, p.Target()); err != nil {
		return options, badinput.Errorf("%s: %w; compile the model on this machine, or with a %v that it runs", p.source, err, option.Target)
	}
	if options.NCCL {
		if err := runtime.CheckLaunchOrder(p.layout); err != nil { // an older folder may not have one
			return options, badinput.Errorf("%s: %w; compile the model again", p.source, err)
		}
		if _, err := cuda.NCCLVersion(); err != nil {
			return options, fmt.Errorf("%w; ranks of one process can also do without it, under %v local", err, option.Backend)
		}
	}
	return options, nil
}

func chooseCards(ordinals []int) ([]cuda.Card, error) {
	all, err := cuda.Cards()
	if err != nil || len(ordinals) == 0 {
		return all, err
	}
	var chosen []cuda.Card
	for i, n := range ordinals {
		if n < 0 || n >= len(all) || slices.Contains(ordinals[:i], n) {
			return nil, badinput.Errorf("the GPUs are %v; name each once, from 0 to %d", ordinals, len(all)-1)
		}
		chosen = append(chosen, all[n])
	}
	return chosen, nil
}
