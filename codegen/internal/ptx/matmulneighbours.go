package ptx

import "github.com/dscc-dev/dscc/internal/program"

// neighbours changes the pipeline's depth, the cache block and the tile. Every sum still takes k in the same order.
func (mm *matMul) neighbours(s program.KernelSchedule) []program.KernelSchedule {
	return varied(s,
		func(n *program.KernelSchedule) { n.Stages++ },
		func(n *program.KernelSchedule) { n.Stages-- },
		func(n *program.KernelSchedule) { n.BlockRows *= 2 },
		func(n *program.KernelSchedule) { n.BlockRows /= 2 },
		func(n *program.KernelSchedule) { n.TileColumns *= 2 },
		func(n *program.KernelSchedule) { n.TileColumns /= 2 },
	)
}
