package ptx

import (
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// loopNeighbours changes the size of a block and of a thread's vector, for the nests that multiply no matrices.
// The team sets the order of a reduction, so only a scatter's changes.
func (k *kernel) loopNeighbours(s program.KernelSchedule) []program.KernelSchedule {
	near := varied(s,
		func(n *program.KernelSchedule) { n.Warps *= 2 },
		func(n *program.KernelSchedule) { n.Warps /= 2 },
		func(n *program.KernelSchedule) { n.Lanes /= 2 },
		func(n *program.KernelSchedule) { n.Lanes *= 2 },
	)
	if k.Func.Nest != ir.NestScatter {
		return near
	}
	return append(near, varied(s,
		func(n *program.KernelSchedule) { n.Team *= 2 },
		func(n *program.KernelSchedule) { n.Team /= 2 },
	)...)
}
