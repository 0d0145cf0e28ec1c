// Package codegen lowers fused kernels to LLVM IR, for a CPU or a GPU.
//
// A target first chooses each kernel's schedule, in internal/cpu/schedule.go or internal/ptx/schedule.go, and then
// builds the loops that it describes. Package internal/element fills them with the kernel's ops, and internal/emit
// prints the result. The toolchain package then runs LLVM on it.
package codegen

import (
	"maps"
	"regexp"
	"slices"
	"sync"

	"github.com/dscc-dev/dscc/codegen/internal/cpu"
	"github.com/dscc-dev/dscc/codegen/internal/emit"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/codegen/internal/ptx"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// Code is the kernels of a module, ready for LLVM.
type Code struct {
	Units   []string         // LLVM modules, which can be compiled in parallel; a GPU has one
	Kernels []program.Kernel // in the module's order
}

type machine interface {
	emit.ABI
	Choose(kernel *ir.Func) program.KernelSchedule
	Check(kernel *ir.Func, s program.KernelSchedule)
	Lower(kernel *ir.Func, s program.KernelSchedule) (*loop.Kernel, program.Kernel)
}

// Schedules replaces the target's choice for some kernels, by name. A tuner can start from the schedule
// that a first run recorded in [program.Kernel]. One that the kernel cannot follow is refused.
type Schedules map[string]program.KernelSchedule

func (s Schedules) checkNames(m *ir.Module) error {
	for _, name := range slices.Sorted(maps.Keys(s)) {
		if !slices.ContainsFunc(m.Kernels, func(k *ir.Func) bool { return k.Name == name }) {
			return badinput.Errorf("there is a schedule for %q, but no kernel of that name", name)
		}
	}
	return nil
}

// kernelsPerUnit balances the cost of starting llc against sharing its work among cores.
const kernelsPerUnit = 12

// The passes name kernels themselves, so no name from a model reaches LLVM.
var symbolName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)

// Generate lowers every kernel of m, with the schedule that the target chooses. Its output depends on m and t alone.
func Generate(m *ir.Module, t target.Target) (*Code, error) { return generate(m.Kernels, t, nil) }

// GenerateWith is [Generate] with other schedules for some kernels.
func GenerateWith(m *ir.Module, t target.Target, schedules Schedules) (*Code, error) {
	if err := schedules.checkNames(m); err != nil {
		return nil, err
	}
	return generate(m.Kernels, t, schedules)
}

// Neighbours lists schedules that are close to s and give the same bits.
func Neighbours(kernel *ir.Func, t target.Target, s program.KernelSchedule) []program.KernelSchedule {
	if t.IsGPU() {
		return ptx.New(t).Neighbours(kernel, s)
	}
	return cpu.New(t).Neighbours(kernel, s)
}

func generate(kernels []*ir.Func, t target.Target, schedules Schedules) (*Code, error) {
	units, launches, err := lower(kernels, t, schedules)
	if err != nil {
		return nil, err
	}
	return &Code{units.Text(), launches}, nil
}

// Units is LLVM modules that are printed only when they are first wanted. That takes longer than all the
// passes of a small model, and neither a plan nor the interpreter needs them. Nil is none.
type Units func() []string

// Text prints the modules.
func (u Units) Text() []string {
	if u == nil {
		return nil
	}
	return u()
}

func lower(kernels []*ir.Func, t target.Target, schedules Schedules) (_ Units, launches []program.Kernel, _ error) {
	var backend machine = ptx.New(t)
	units := make([][]*loop.Kernel, 1)
	if !t.IsGPU() {
		backend, units = cpu.New(t), make([][]*loop.Kernel, 1+len(kernels)/kernelsPerUnit)
	}
	for i, kernel := range kernels {
		err := ir.Try(func() {
			if !symbolName.MatchString(kernel.Name) {
				ir.Fail("its name must be letters, digits and underscores")
			}
			s, given := schedules[kernel.Name]
			if given {
				backend.Check(kernel, s)
			} else {
				s = backend.Choose(kernel)
			}
			loops, launch := backend.Lower(kernel, s)
			units[i%len(units)], launches = append(units[i%len(units)], loops), append(launches, launch)
		})
		if err != nil {
			return nil, nil, badinput.Errorf("kernel %q: %w", kernel.Name, err)
		}
	}
	return sync.OnceValue(func() (text []string) {
		for _, unit := range units {
			text = append(text, emit.Module(backend, unit))
		}
		if host, ok := backend.(cpu.Machine); ok {
			text = append(text, host.Support())
		}
		return text
	}), launches, nil
}
