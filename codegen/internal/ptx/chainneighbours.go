package ptx

import "github.com/dscc-dev/dscc/internal/program"

// neighbours changes how a block is fed, and how many rows it and its warps have. Each row still takes the same k-tiles in the same order.
func (c *chain) neighbours(s program.KernelSchedule) []program.KernelSchedule {
	return varied(s,
		func(n *program.KernelSchedule) { n.PingPong = !n.PingPong },
		func(n *program.KernelSchedule) { n.Stages++ },
		func(n *program.KernelSchedule) { n.Stages, n.PingPong = n.Stages-1, n.PingPong && n.Stages > 3 },
		func(n *program.KernelSchedule) { n.Warps, n.TileRows = 2*n.Warps, 2*n.TileRows },
		func(n *program.KernelSchedule) { n.Warps, n.TileRows, n.PingPong = n.Warps/2, n.TileRows/2, false },
		func(n *program.KernelSchedule) { n.Persistent, n.PingPong = !n.Persistent, false },
		func(n *program.KernelSchedule) { n.Warps *= 2 },
		func(n *program.KernelSchedule) { n.Warps /= 2 },
		func(n *program.KernelSchedule) { n.TileRows /= 2 },
	)
}
