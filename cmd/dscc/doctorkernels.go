package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/doctor"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/kernelcheck"
	"github.com/dscc-dev/dscc/internal/toolchain"
)

var errWrongKernels = errors.New("some kernels are wrong on this machine; please report that, with all of the above")

func (e examination) compareModel(ctx context.Context, job *jobFlags) error {
	cards, err := cuda.Cards()
	if err != nil {
		return err
	}
	p, err := job.loadOffline(job.model)
	if err != nil {
		return err
	}
	return errors.Join(e.compare(ctx, "the model", p, cards), p.Close())
}

// compareBuiltIn does nothing where no GPU would be used, as the report has said why.
func (e examination) compareBuiltIn(ctx context.Context) (wrong error) {
	cards, noCards := cuda.Cards()
	t, noTarget := cuda.Target(cards)
	_, noLLVM := toolchain.Find(t)
	switch {
	case noCards != nil || noTarget != nil:
	case !driver.ChecksKernels():
		e.report("Kernels", "not compared, as "+driver.KernelCheckVariable+" is 0", nil)
	case noLLVM != nil:
		e.report("Kernels", "not compared, as that takes LLVM for PTX; give doctor a compiled folder", nil)
	default:
		for _, m := range doctor.Models {
			p, err := m.Compile(t.String())
			if err == nil {
				err = errors.Join(e.compare(ctx, m.Name, p, cards), p.Close())
			}
			switch {
			case errors.Is(err, errWrongKernels):
				wrong = err
			case errors.Is(err, cuda.ErrNoMemory): // another job has the GPU, and nothing is amiss
				e.report("Kernels", fmt.Sprint("not compared, on ", err), nil)
				return wrong
			case err != nil:
				return err
			}
		}
	}
	return wrong
}

// compare prints a line for each card, and then all that is known of each kernel that failed on it.
func (e examination) compare(ctx context.Context, name string, p *driver.Program, cards []cuda.Card) (wrong error) {
	for _, card := range cards {
		var failures []kernelcheck.Verdict
		done := 0
		err := p.CompareKernels(ctx, card, func(v kernelcheck.Verdict) {
			if done++; v.Err != nil {
				failures, wrong = append(failures, v), errWrongKernels
			}
			e.display.Count(done, max(done, len(p.Layout().Kernels)), "kernels compared")
		})
		if done > 0 {
			e.report("Kernels", fmt.Sprintf("%d of %d agree with the CPU: %s, for %v, on GPU %d", done-len(failures), done, name, p.Target(), card.Ordinal), nil)
		}
		for _, v := range failures {
			e.print("\n" + v.Report() + "\n")
		}
		if err != nil {
			return err
		}
	}
	return wrong
}
