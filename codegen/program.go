package codegen

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// ForProgram lowers each of m's kernels for the processor that runs it, and records the kernels and the targets in p.
// It returns the LLVM modules for t, and those for the host of a GPU program that offloads. schedules may be nil.
func ForProgram(p *program.Program, m *ir.Module, t target.Target, schedules Schedules) (units, hostUnits Units, err error) {
	if err := schedules.checkNames(m); err != nil {
		return nil, nil, err
	}
	p.Target, p.Kernels = t, make([]program.Kernel, len(m.Kernels))
	side := func(t target.Target, onHost bool) (Units, error) {
		own := slices.DeleteFunc(slices.Clone(m.Kernels), func(k *ir.Func) bool { return k.Host != onHost })
		units, launches, err := lower(own, t, schedules)
		if err != nil {
			return nil, err
		}
		for i, k := range m.Kernels {
			if k.Host == onHost {
				p.Kernels[i], launches = launches[0], launches[1:]
				p.Kernels[i].Host = onHost
			}
		}
		return units, nil
	}
	units, err = side(t, false)
	if err == nil && slices.ContainsFunc(p.Parts(), func(part *program.Program) bool { return part.HostBytes > 0 }) {
		p.HostTarget = hostTarget()
		hostUnits, err = side(p.HostTarget, true)
	}
	return units, hostUnits, err
}

// hostTarget stops at AVX2. An update is bound by memory, and the GPUs are often on another machine than the compiler.
func hostTarget() target.Target {
	if host := target.Host(); target.AVX2.RunsOn(host) != nil {
		return host
	}
	return target.AVX2
}
