package ptx

import "github.com/dscc-dev/dscc/internal/program"

// neighbours changes the pipeline's depth and a block's rows. Each row still takes the same k-tiles in the same order.
func (c *chain) neighbours(s program.KernelSchedule) []program.KernelSchedule {
	return varied(s,
		func(n *program.KernelSchedule) { n.Stages++ },
		func(n *program.KernelSchedule) { n.Stages-- },
		func(n *program.KernelSchedule) { n.Warps, n.TileRows = 2*n.Warps, 2*n.TileRows },
		func(n *program.KernelSchedule) { n.Warps, n.TileRows = n.Warps/2, n.TileRows/2 },
	)
}
