package driver

import (
	"context"
	"errors"
	"fmt"
	"os"
	goruntime "runtime"
	"slices"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/kernelcheck"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// This file keeps a GPU's kernels from running until they have agreed with the CPU, on that model of card and that driver.

// KernelCheckVariable turns the comparison off if it is 0.
const KernelCheckVariable = "DSCC_KERNEL_CHECK"

// ChecksKernels reports whether the comparison is on.
func ChecksKernels() bool { return os.Getenv(KernelCheckVariable) != "0" }

// comparisonAllowance is how much longer than collective_timeout a rank waits for those that are comparing kernels.
const comparisonAllowance = 15 * time.Minute

// admit compares the kernels that are new to a rank's GPU, in its arena, which holds nothing yet. It then waits for
// the other ranks, so that none starts the clock of its first collective early. If it fails, all do, and it closes the device.
func (p *Program) admit(ctx context.Context, device runtime.Device, group collective.Group, o RunOptions) error {
	gpu, isGPU := device.(cuda.Bench)
	if !isGPU {
		return nil
	}
	err := p.compareNewKernels(ctx, gpu, group, o)
	if err == nil {
		err = p.awaitComparisons(ctx, group)
	}
	if err != nil {
		group.Abort(err)
		return errors.Join(err, device.Close())
	}
	return nil
}

func (p *Program) awaitComparisons(ctx context.Context, group collective.Group) error {
	timeout := p.layout.Settings.Timeout()
	if timeout > 0 && ChecksKernels() {
		timeout += comparisonAllowance
	}
	ctx, cancel := launch.WithTimeout(ctx, timeout)
	defer cancel()
	handle, err := group.Start(&collective.Call{Kind: collective.AllReduce, DType: ir.F32})
	if err != nil {
		return err
	}
	return group.Wait(ctx, handle)
}

func (p *Program) compareNewKernels(ctx context.Context, gpu cuda.Bench, group collective.Group, o RunOptions) error {
	if !ChecksKernels() {
		return nil
	}
	cores, _ := p.threads(o) // the device was opened with as many
	o.Backend = launch.Local // which gives the same card, and no second warning
	place, err := p.placeOnGPU(group.Rank(), o)
	if err != nil {
		return err
	}
	part, ledger := p.layout.PartOf(group.Rank()), p.ledger(place.Card)
	pending, err := ledger.Pending(kernelcheck.Trials(part, p.final))
	if len(pending) > 0 {
		if group.Rank() == 0 {
			p.job.warn(fmt.Sprintf("comparing the kernels that are new to this GPU and driver with the CPU: %d of them", len(pending)))
		}
		if err = ledger.Settle(ctx, gpu, pending, group.Rank(), group.Size(), cores); err == nil {
			err = kernelcheck.Clear(gpu, part.ArenaBytes)
		}
	}
	if failure, ok := errors.AsType[*kernelcheck.Failure](err); ok {
		return fmt.Errorf("%v: %w\n%s", place.Card, err, p.remedy(failure))
	}
	return err
}

func (p *Program) ledger(card cuda.Card) *kernelcheck.Ledger {
	card.Ordinal = 0
	return kernelcheck.OpenLedger(string(p.code), fmt.Sprintf("%#v %s", card, card.DescribeDriver()))
}

// remedy says what to do about a kernel that has failed.
func (p *Program) remedy(f *kernelcheck.Failure) string {
	text := "No step has run. The fault is in dscc, the driver or the card, and not in the model or its data. Please report it, with what `dscc doctor` prints"
	if f.File != "" {
		text += " and the file " + f.File
	}
	if f.Earlier {
		text += ", in which an earlier run recorded it"
	}
	if text += "."; f.File != "" {
		text += " Remove that file to compare the kernel again."
	}
	if p.Target().SM != "sm_80" {
		return text + fmt.Sprintf("\nMeanwhile, try %v sm_80, which gives this card other code, or %v cpu.", option.Target, option.Device)
	}
	return text + fmt.Sprintf("\nMeanwhile, try another driver, or %v cpu.", option.Device)
}

// CompareKernels compares every kernel of p on a card, whatever the cache says, and records the verdicts there.
// It goes on after a wrong kernel. A fault or a hang is reported too, and is then the error.
func (p *Program) CompareKernels(ctx context.Context, card cuda.Card, report func(kernelcheck.Verdict)) error {
	if !p.Target().IsGPU() {
		return badinput.Errorf("%s is compiled for %v, and has no kernels for a GPU", p.source, p.Target())
	} else if err := cuda.Check([]cuda.Card{card}, p.Target()); err != nil {
		return badinput.Errorf("%s: %w", p.source, err)
	}
	if _, err := p.prepare(ctx); err != nil {
		return err
	}
	var trials []*kernelcheck.Trial
	for _, part := range p.layout.Parts() {
		trials = append(trials, kernelcheck.Trials(part, p.final)...)
	}
	gpu, err := cuda.NewBench(card, p.code, p.layout.Kernels, p.Largest().ArenaBytes)
	if err != nil {
		return err
	}
	ledger := p.ledger(card)
	for v := range kernelcheck.Compare(ctx, gpu, slices.Values(trials), goruntime.GOMAXPROCS(0)) {
		if err = context.Cause(ctx); err != nil {
			break
		}
		ledger.Record(v)
		if report(v); !v.IsWrong() {
			err = v.Err
		}
	}
	return errors.Join(err, gpu.Close())
}
