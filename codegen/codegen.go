// Package codegen lowers fused kernels to LLVM IR, for a CPU or a GPU.
//
// A target (cpu, ptx) chooses each kernel's loops, internal/element fills them with the kernel's
// ops, and internal/emit prints the result. The toolchain package then runs LLVM on it.
package codegen

import (
	"regexp"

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
	Lower(kernel *ir.Func) (*loop.Kernel, program.Kernel)
}

// kernelsPerUnit balances the cost of starting llc against sharing its work among cores.
const kernelsPerUnit = 12

// The passes name kernels themselves, so no name from a model reaches LLVM.
var symbolName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)

// Generate lowers every kernel of m. Its output depends on m and t alone.
func Generate(m *ir.Module, t target.Target) (*Code, error) {
	var backend machine = ptx.New(t)
	units := make([][]*loop.Kernel, 1)
	if !t.IsGPU() {
		backend, units = cpu.New(t), make([][]*loop.Kernel, 1+len(m.Kernels)/kernelsPerUnit)
	}
	code := &Code{}
	for i, kernel := range m.Kernels {
		err := ir.Try(func() {
			if !symbolName.MatchString(kernel.Name) {
				ir.Fail("its name must be letters, digits and underscores")
			}
			if kernel.Nest == ir.NestChain && !t.IsGPU() {
				ir.Fail("only a GPU has loops for a chain")
			}
			loops, launch := backend.Lower(kernel)
			units[i%len(units)], code.Kernels = append(units[i%len(units)], loops), append(code.Kernels, launch)
		})
		if err != nil {
			return nil, badinput.Errorf("kernel %q: %w", kernel.Name, err)
		}
	}
	for _, unit := range units {
		code.Units = append(code.Units, emit.Module(backend, unit))
	}
	if host, ok := backend.(cpu.Machine); ok {
		code.Units = append(code.Units, host.Support())
	}
	return code, nil
}
