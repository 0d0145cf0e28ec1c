package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/plan"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/internal/tune"
)

// contest is the first move that --tune would make for a kernel, compiled beforehand.
type contest struct {
	Kernel plan.KernelBound
	Race   *tune.Race
}

// tuning lets a machine with no LLVM say which schedules the compiler should choose.
func (s *suite) tuning(b subject) check {
	file := filepath.Join(s.target, "tuning-"+b.name+".json")
	return check{
		Check: protocol.Check{Name: "tuning-" + b.name, About: "the heaviest kernels under the schedules next to their own"},
		parts: []part{{file, func(ctx context.Context, path string) error { return s.packContests(ctx, b, path) }}},
		run: func(ctx context.Context) error {
			var contests []contest
			if err := readJSON(filepath.Join(s.dir, file), &contests); err != nil {
				return err
			}
			if err := s.compileAhead(contests); err != nil {
				return err
			}
			var errs []error
			saved := 0.0
			for _, c := range contests {
				err := protocol.Reserve.InTurn(func() error {
					protocol.Loading.Send("the schedules of %s", c.Kernel.Name)
					return tune.GPU{Card: s.cards[0]}.Run(ctx, c.Race)
				})
				if err != nil {
					return err
				}
				gain, err := c.report()
				saved, errs = saved+gain, append(errs, err)
			}
			protocol.Summary.Send("The best schedules would save %.2f ms of a step", 1000*saved)
			return errors.Join(errs...)
		},
	}
}

func (s *suite) packContests(ctx context.Context, b subject, path string) error {
	p, err := b.compile(s.target)
	if err != nil {
		return err
	}
	bounds, err := plan.RooflineOf(p)
	if err != nil {
		return err
	}
	llvm, err := toolchain.Find(p.Target())
	if err != nil {
		return err
	}
	var contests []contest
	for _, k := range bounds.Kernels {
		i := slices.IndexFunc(p.Layout().Kernels, func(other program.Kernel) bool { return other.Name == k.Name })
		kernel, own := p.Final().Kernels[i], p.Layout().Kernels[i].Schedule
		if near := codegen.Neighbours(kernel, p.Target(), own); len(near) > 0 {
			race, err := tune.Compile(ctx, llvm, kernel, p.Target(), append([]program.KernelSchedule{own}, near...))
			if err != nil {
				return err
			}
			if contests = append(contests, contest{k, race}); len(contests) == s.size(16, 1) {
				break
			}
		}
	}
	return writeJSON(path, contests)
}

// compileAhead puts every candidate in the driver's cache. The race will hear again of any that is refused.
func (s *suite) compileAhead(contests []contest) error {
	bench, err := cuda.NewBench(s.cards[0], nil, nil, 0)
	if err != nil {
		return err
	}
	for _, c := range contests {
		protocol.Doing.Send("the driver's compiling of %s", c.Kernel.Name)
		var loads sync.WaitGroup
		for _, candidate := range c.Race.Candidates {
			loads.Go(func() { _, _ = bench.Load(candidate.Code, candidate.Kernel) })
		}
		loads.Wait()
	}
	return bench.Close()
}

// report gives the seconds of a step that the winner would save. A schedule that fails is a fault of the compiler's, although --tune survives it.
func (c contest) report() (saved float64, err error) {
	own, best := c.Race.Candidates[0], c.Race.Candidates[c.Race.Winner()]
	if own.Failure != "" {
		return 0, fmt.Errorf("%s: %s", c.Kernel.Name, own.Failure)
	}
	say, verdict := protocol.Detail, "and none is clearly faster"
	if best.Seconds < own.Seconds {
		say, verdict = protocol.Summary, fmt.Sprintf("or %.1f with %s", 1e6*best.Seconds, tune.Changes(own.Kernel.Schedule, best.Kernel.Schedule))
	}
	say.Send("%s %s takes %.1f µs, %s", c.Kernel.Name, c.Kernel.Shape, 1e6*own.Seconds, verdict)
	protocol.Detail.Send("  %8.1f  %s", 1e6*own.Seconds, tune.Changes(program.KernelSchedule{}, own.Kernel.Schedule))
	for _, other := range c.Race.Candidates[1:] {
		changes := tune.Changes(own.Kernel.Schedule, other.Kernel.Schedule)
		if other.Failure != "" {
			err = errors.Join(err, fmt.Errorf("%s with %s: %s", c.Kernel.Name, changes, other.Failure))
		} else {
			protocol.Detail.Send("  %8.1f  %s", 1e6*other.Seconds, changes)
		}
	}
	return float64(c.Kernel.Launches) * (own.Seconds - best.Seconds), err
}

func readJSON(path string, into any) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, into)
}

func writeJSON(path string, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o666)
}
