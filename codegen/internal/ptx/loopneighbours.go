package ptx

import "github.com/dscc-dev/dscc/internal/program"

// loopNeighbours changes the size of a block, for the nests that multiply no matrices. The team and the lanes set the order of a sum, so they stay.
func (k *kernel) loopNeighbours(s program.KernelSchedule) []program.KernelSchedule {
	return varied(s,
		func(n *program.KernelSchedule) { n.Warps *= 2 },
		func(n *program.KernelSchedule) { n.Warps /= 2 },
	)
}
