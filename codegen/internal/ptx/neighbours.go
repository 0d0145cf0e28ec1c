package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Neighbours lists the valid schedules that are one choice away from s, for a tuner to try. Each nest proposes
// changes that keep the order of its sums, and so its bits. Those that the kernel cannot follow are left out here.
func (m Machine) Neighbours(f *ir.Func, s program.KernelSchedule) (near []program.KernelSchedule) {
	var proposed []program.KernelSchedule
	switch k := m.newKernel(f); f.Nest {
	case ir.NestMatMul:
		proposed = k.loneMatMul().neighbours(s)
	case ir.NestChain:
		proposed = k.newChain().neighbours(s)
	default:
		proposed = k.loopNeighbours(s)
	}
	for _, n := range proposed {
		if n != s && !slices.Contains(near, n) && ir.Try(func() { m.Check(f, n); m.Lower(f, n) }) == nil {
			near = append(near, n)
		}
	}
	return near
}

// varied gives s after each of some changes.
func varied(s program.KernelSchedule, changes ...func(n *program.KernelSchedule)) []program.KernelSchedule {
	near := slices.Repeat([]program.KernelSchedule{s}, len(changes))
	for i, change := range changes {
		change(&near[i])
	}
	return near
}
