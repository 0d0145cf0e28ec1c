package main

import (
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/dscc-dev/dscc/internal/plan"
	"github.com/dscc-dev/dscc/internal/show"
)

// writeRoofline lists every kernel of a GPU's step. A CPU has no roofline, and r is then nil.
func writeRoofline(out io.Writer, r *plan.Roofline) error {
	if r == nil {
		return nil
	}
	fmt.Fprintf(out, "\nRoofline, not a measurement: the least times on an %s, with %d processors, %sB/s and %sFLOP/s in 16 bits\n",
		r.Card.Name, r.Card.Processors, withPrefix(r.Card.Bandwidth), withPrefix(r.Card.Flops16))
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "  kernel\tshape\tlaunches\tbytes of each\tarithmetic\ttiles\twaves\toccupancy\tin a step\tfirst in")
	for _, k := range r.Kernels {
		fmt.Fprintf(w, "  %s\t%s\t%s\t%s\t%s\t%s\t%s\t%3.0f%%\t%s\t%s\n", show.Printable(k.Name), k.Shape, grouped(k.Launches), show.Bytes(int(k.Bytes)),
			withPrefix(k.Arithmetic), grouped(k.Tiles), grouped(k.Waves), 100*k.Occupancy, seconds(k.StepSeconds()), show.Printable(k.Scope))
	}
	fmt.Fprintf(w, "All kernels take %s", seconds(r.Seconds))
	if r.ProductSeconds > 0 {
		fmt.Fprintf(w, ", which is %.2f times the %s of matmuls and attention alone", r.Seconds/r.ProductSeconds, seconds(r.ProductSeconds))
	}
	fmt.Fprintln(w)
	return w.Flush()
}
