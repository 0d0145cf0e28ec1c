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
	"github.com/dscc-dev/dscc/internal/roofline"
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
			r.shape, r.rate = roofline.Shape(kernel), p.rate(kernel, r.time.Seconds()/float64(r.calls))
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

// rate gives two cells for a kernel's rate.
func (p *Profile) rate(kernel *ir.Func, seconds float64) string {
	amount, peak, unit := roofline.Traffic(kernel), p.peak.Bytes, "GB/s"
	if product := kernel.FirstMatMul(); product != nil {
		amount, peak, unit = roofline.Arithmetic(kernel), p.peak.Of(product.Args[0].DType), "GFLOP/s"
	}
	return fmt.Sprintf("%.1f %s\t%.0f%%", amount/seconds/1e9, unit, 100*amount/seconds/peak/float64(p.tracks[0].threads))
}
