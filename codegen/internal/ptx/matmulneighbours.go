package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
)

// neighbours offers the tilings that the cost model likes best, persistent and not, and changes the pipeline's depth
// and the cache block. Every sum still takes k in the same order.
func (mm *matMul) neighbours(s program.KernelSchedule) (near []program.KernelSchedule) {
	const others = 4
	ranked := mm.schedules()
	near = slices.Clone(ranked[:min(1+others, len(ranked))])
	near = append(near, ranked[slices.IndexFunc(ranked, func(n program.KernelSchedule) bool { return !n.Persistent })])
	return append(near, varied(s,
		func(n *program.KernelSchedule) { n.Stages++ },
		func(n *program.KernelSchedule) { n.Stages-- },
		func(n *program.KernelSchedule) { n.BlockRows *= 2 },
		func(n *program.KernelSchedule) { n.BlockRows /= 2 },
	)...)
}
