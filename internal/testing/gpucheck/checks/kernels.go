package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/kernelcheck"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
)

// kernels is the comparison that precedes a first run.
func (s *suite) kernels(b subject) check {
	return check{
		Check: protocol.Check{Name: "kernels-" + b.name, About: "each kernel by itself against the CPU, as before a first run"},
		parts: []part{s.compiled(b, s.target)},
		run: func(ctx context.Context) error {
			p, err := s.load(b.name, s.target)
			if err != nil {
				return err
			}
			return s.compareKernels(ctx, b, p)
		},
	}
}

// compareKernels goes on past a wrong kernel, and announces each, so that one which hangs is named too.
func (s *suite) compareKernels(ctx context.Context, b subject, p *driver.Program) error {
	ptx, err := s.code(b.name)
	if err != nil {
		return err
	}
	layout := p.Layout()
	trials := kernelcheck.Trials(layout, p.Final())
	for _, t := range trials {
		if err := t.Expect(); err != nil {
			return err
		}
	}
	return s.turnFor(p).InTurn(func() error {
		protocol.Loading.Send("loading the kernels")
		bench, err := cuda.NewBench(s.cards[0], ptx, layout.Kernels, layout.ArenaBytes)
		if err != nil {
			return err
		}
		defer bench.Close()
		var wrong []string
		for _, t := range trials {
			protocol.Doing.Send("%v", t)
			_, err := t.Check(ctx, bench)
			if _, mismatch := errors.AsType[*kernelcheck.Mismatch](err); mismatch {
				protocol.Detail.Send("%v", err)
				wrong = append(wrong, t.Kernel.Name)
			} else if err != nil {
				return err
			}
		}
		if protocol.Figures.Send("%d of %d kernels are right", len(trials)-len(wrong), len(trials)); len(wrong) > 0 {
			return fmt.Errorf("wrong kernels: %s", show.Names(wrong))
		}
		return nil
	})
}
