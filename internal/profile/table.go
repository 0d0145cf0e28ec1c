package profile

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// row is a line of the table.
type row struct {
	tally
	name, shape, rate string
}

// WriteTable lists the n kernels and waits that took the most time, over all ranks. A matmul's rate is
// set against a bare loop of multiply-adds, and any other kernel's against a stream through main memory.
func (p *Profile) WriteTable(w io.Writer, n int) error {
	rows := p.rows()
	slices.SortStableFunc(rows, func(a, b row) int { return cmp.Compare(b.time, a.time) })
	var total, rest time.Duration
	for i, r := range rows {
		if total += r.time; i >= n {
			rest += r.time
		}
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "time\tcalls\teach\tkernel\tshape\trate\tof peak\tfirst in")
	for _, r := range rows[:min(n, len(rows))] {
		fmt.Fprintf(table, "%4.1f%%\t%d\t%.3f ms\t%s\t%s\t%s\t%s\n", 100*r.time.Seconds()/total.Seconds(), r.calls,
			1e3*r.time.Seconds()/float64(r.calls), r.name, r.shape, r.rate, show.Printable(r.scope))
	}
	if rest > 0 {
		fmt.Fprintf(table, "%4.1f%%\t\t\t%d more\t\t\t\t\n", 100*rest.Seconds()/total.Seconds(), len(rows)-n)
	}
	fmt.Fprintf(table, "\nPeaks of one thread: %.0f GFLOP/s in f32, %.0f in bf16, %.1f GB/s from memory. What a cache holds moves faster.\n",
		p.peak.F32/1e9, p.peak.BF16/1e9, p.peak.Bytes/1e9)
	if len(p.tracks) > 0 && p.tracks[0].threads > 1 {
		fmt.Fprintf(table, "Shares are of %d times those, for a rank's threads.\n", p.tracks[0].threads)
	}
	return table.Flush()
}

func (p *Profile) rows() (rows []row) {
	for i, kernel := range p.kernels {
		r := row{name: kernel.Name}
		for _, t := range p.tracks {
			r.tally = r.plus(t.kernels[i])
		}
		if r.calls > 0 {
			r.shape, r.rate = p.describe(kernel, r.time.Seconds()/float64(r.calls))
			rows = append(rows, r)
		}
	}
	waits := map[collective.Kind]tally{}
	for _, t := range p.tracks {
		for kind, spent := range t.waits {
			waits[kind] = waits[kind].plus(spent)
		}
	}
	for _, kind := range slices.Sorted(maps.Keys(waits)) {
		rows = append(rows, row{waits[kind], string(kind), "moving data, or waiting", "\t"})
	}
	return rows
}

// describe gives a kernel's shape, and two cells for its rate.
func (p *Profile) describe(kernel *ir.Func, seconds float64) (shape, rate string) {
	amount, peak, unit := traffic(kernel), p.peak.Bytes, "GB/s"
	shape = kernel.Domain.String()
	if i := slices.IndexFunc(kernel.Values, func(v *ir.Value) bool { return v.Op == ir.OpMatMul }); i >= 0 {
		left := kernel.Values[i].Args[0]
		amount, peak, unit = arithmetic(kernel), p.peak.Of(left.DType), "GFLOP/s"
		shape = fmt.Sprintf("%v%v k=%d", left.DType, kernel.Domain, left.Dim(-1))
	}
	return shape, fmt.Sprintf("%.1f %s\t%.0f%%", amount/seconds/1e9, unit, 100*amount/seconds/peak/float64(p.tracks[0].threads))
}

// arithmetic counts the operations of a kernel's matmuls, less the half that a triangle spares.
func arithmetic(kernel *ir.Func) (operations float64) {
	causal := slices.ContainsFunc(kernel.Values, func(v *ir.Value) bool {
		return (v.Op == ir.OpMatMul || v.Op.Class() == ir.Reduction) && v.Ignores() != ir.Whole
	})
	for _, v := range kernel.Values {
		if v.Op != ir.OpMatMul {
			continue
		}
		own := float64(2 * v.MultiplyAdds())
		if v.Triangle != ir.Whole || v.Transient && causal {
			own /= 2
		}
		operations += own
	}
	return operations
}

// traffic counts the bytes of a kernel's operands and results. Of a table it counts only the rows that are touched.
func traffic(kernel *ir.Func) (bytes float64) {
	touched := map[*ir.Value]int{}
	for _, v := range kernel.Values {
		switch v.Op {
		case ir.OpGather:
			touched[v.Args[0]] = v.Bytes()
		case ir.OpScatterAdd:
			touched[v.Args[0]], touched[v] = v.Args[2].Bytes(), v.Args[2].Bytes()
		}
	}
	for _, v := range slices.Concat(kernel.Args(), kernel.Results) {
		bytes += float64(cmp.Or(touched[v], v.Bytes()))
	}
	return bytes
}
