package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/plan"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// profile gives each kernel's time in a step beside its roofline. The launches are a step's own, in their order and on the engine's
// memory, so they find the data, the cache and the clock that they would in a step. The engine is of no use afterwards.
func (s *suite) profile(ctx context.Context, p *driver.Program, bench cuda.Bench, batch runtime.Tensors, stepSeconds float64, summarise bool) error {
	protocol.Doing.Send("timing each kernel")
	bounds, err := plan.RooflineOf(p)
	if err != nil {
		return err
	}
	routines, err := runtime.StepRoutines(p.Layout())
	if err != nil {
		return err
	}
	var launches []program.Instr
	copied := 0
	for _, r := range routines {
		for _, in := range r.Instrs {
			switch in.Op {
			case ir.OpCall:
				launches = append(launches, in)
			case ir.OpCopy:
				copied += in.Buffers[0].Bytes
			}
		}
	}
	var rounds [][]time.Duration
	for range s.size(7, 1) {
		for _, in := range p.Inputs() {
			bench.Write(in.Offset, batch[in.Name].Data)
		}
		times, err := bench.Time(ctx, launches, false)
		if err != nil {
			return err
		}
		rounds = append(rounds, times)
	}
	spent, total := map[string]float64{}, 0.0
	for i, in := range launches {
		slices.SortFunc(rounds, func(a, b []time.Duration) int { return cmp.Compare(a[i], b[i]) })
		median := rounds[len(rounds)/2][i].Seconds()
		spent[p.Layout().Kernels[in.Kernel].Name] += median
		total += median
	}

	const summarised = 14
	headline := protocol.Detail
	if summarise {
		headline = protocol.Summary
	}
	headline.Send("A step takes %.2f ms, and its %d launches %.2f; it also copies %d bytes. Their roofline on an %s is %.2f ms, or %.2f for matmuls and attention alone",
		1000*stepSeconds, len(launches), 1000*total, copied, bounds.Card.Name, 1000*bounds.Seconds, 1000*bounds.ProductSeconds)
	slices.SortStableFunc(bounds.Kernels, func(a, b plan.KernelBound) int { return cmp.Compare(spent[b.Name], spent[a.Name]) })
	lines := []string{fmt.Sprintf("%-14s%9s%9s%9s%6s%8s%6s  %s", "kernel", "launches", "ms", "roofline", "of it", "TFLOP/s", "GB/s", "shape and module")}
	for _, k := range bounds.Kernels {
		seconds := spent[k.Name]
		each := seconds / float64(k.Launches)
		lines = append(lines, fmt.Sprintf("%-14s%9d%9.3f%9.3f%5.0f%%%8.0f%6.0f  %s %s",
			k.Name, k.Launches, 1000*seconds, 1000*k.StepSeconds(), 100*k.Seconds/each, k.Arithmetic/each/1e12, k.Bytes/each/1e9, k.Shape, k.Scope))
	}
	for i, line := range lines {
		if i > summarised {
			headline = protocol.Detail
		}
		headline.Send("%s", line)
	}
	return nil
}
