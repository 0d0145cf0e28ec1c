package passes

import (
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// fp8SumBytes is the most terms that a rank holds at once. A larger reduction takes several rounds.
const fp8SumBytes = 32 << 20

// addFP8Sums gives a GPU's transport a kernel for each group that sums 8-bit floats. NCCL would round such a
// sum at every rank, so it only carries the terms. No call runs the function: the transport launches its kernel.
//
//	@sum.e4m3.world  store sums, round(reduce_sum(widen(load terms)) / headroom)
func addFP8Sums(c *compilation) {
	if !c.Target.HasDeviceMemory() {
		return
	}
	var reductions []*ir.Value // the first of each kind
	bytes := map[string]int{}
	for _, f := range c.Funcs {
		for _, v := range f.Values {
			if (v.Op == ir.OpAllReduce || v.Op == ir.OpReduceScatter) && v.Args[0].DType.IsFP8() {
				name := program.SumRoutine(v.Group, v.Args[0].DType)
				if _, seen := bytes[name]; !seen {
					reductions = append(reductions, v)
				}
				bytes[name] += v.Args[0].Bytes()
			}
		}
	}
	for _, v := range reductions {
		const alignment = program.Alignment
		dtype, ranks := v.Args[0].DType, c.mesh.Size(v.Group)
		name := program.SumRoutine(v.Group, dtype)
		columns := (min(bytes[name], fp8SumBytes)/ranks/alignment + 1) * alignment
		b := c.NewFunc(name)
		terms := b.Load(c.Declare(ir.Boundary, name+"/terms", ir.TypeOf(dtype, ranks, columns)))
		sums := b.Cast(b.Scale(b.Sum(b.Cast(terms, ir.F32), 0), 1/float64(ir.Headroom(ranks))), dtype)
		b.Store(c.Declare(ir.Boundary, name+"/sums", sums.Type), sums)
	}
}
