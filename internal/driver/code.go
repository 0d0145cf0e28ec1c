package driver

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/runtime"
)

// The interpreter takes a program up to these sizes, over all ranks. At them a step already takes seconds.
const (
	maxInterpretedWork  = 2e9
	maxInterpretedBytes = 256 << 20
)

// prepare returns the program's CPU code, loaded, or nil if it has none or the interpreter must stand in for it.
func (p *Program) prepare(ctx context.Context) (*cpu.Library, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.library != nil || p.interpreted {
		return p.library, nil
	}
	if p.Target().IsGPU() {
		err := p.prepareGPU(ctx)
		return p.library, err
	}
	if err := p.Target().RunsOn(target.Host()); err != nil {
		return nil, badinput.Errorf("%s: %w; compile the model on this machine, or with a %v that it has", p.source, err, option.Target)
	}
	err := p.build(ctx)
	if errors.Is(err, toolchain.ErrNoLLVM) {
		return nil, p.interpret(err)
	}
	if err == nil {
		p.library, err = cpu.Load(p.code)
	}
	return p.library, err
}

// build gives p whichever machine code it lacks: its own, and its host's if it offloads. The caller holds mu.
func (p *Program) build(ctx context.Context) (err error) {
	if p.offloads() && p.host.code == nil {
		p.host.code, err = buildUnits(ctx, p.layout.HostTarget, p.host.units)
	}
	if err == nil && p.code == nil {
		p.code, err = buildUnits(ctx, p.Target(), p.units)
	}
	return err
}

func buildUnits(ctx context.Context, t target.Target, units codegen.Units) ([]byte, error) {
	llvm, err := toolchain.Find(t)
	if err != nil {
		return nil, err
	}
	path, err := llvm.Build(ctx, t, units.Text())
	if err != nil {
		return nil, err
	}
	return os.ReadFile(path)
}

func (p *Program) interpret(noLLVM error) error {
	cost, err := runtime.StepCost(p.Largest())
	if err != nil {
		return err
	}
	if ranks := p.config.Ranks; cost.Work*float64(ranks) > maxInterpretedWork || p.Largest().ArenaBytes > maxInterpretedBytes/ranks {
		return fmt.Errorf("%s is too large to run without generated code: %w", p.source, noLLVM)
	}
	p.job.warn(fmt.Sprintf("RUNNING IN THE INTERPRETER, which is hundreds of times slower than generated code: %v", noLLVM))
	p.interpreted = true
	return nil
}

// Close unloads the program's code. Its engines must be closed first.
func (p *Program) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	var err error
	for _, library := range append(p.retired, p.library) {
		if library != nil {
			err = errors.Join(err, library.Close())
		}
	}
	p.library, p.retired = nil, nil
	return err
}
