package main

import (
	"fmt"
	"strings"
	"text/tabwriter"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/plan"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/store/folder"
)

// suggest shows the comparison beside the notices, so that standard output is a config file. The job becomes the best one.
func (p *planning) suggest(model string) error {
	if folder.Files(model) != nil {
		return badinput.Errorf("%s is compiled for one strategy; give --suggest the model itself", model)
	}
	if err := p.job.takeShapes(); err != nil {
		return err
	}
	candidates, err := plan.Suggest(func(job driver.Job) (*driver.Program, error) { return driver.Load(model, job) }, p.job.Job, *p.cluster)
	if err != nil {
		return err
	}
	p.display.Print(compare(candidates))
	best := candidates[0]
	if !best.Fits {
		return badinput.Errorf("no strategy fits --memory-limit %s, and the smallest needs %s; raise it, use more ranks or bf16, or shorten the sequences",
			show.Bytes(p.job.MemoryLimit), show.Bytes(best.PeakBytes))
	}
	p.job.Set, p.job.Warn = append(p.job.Set, best.Set...), nil
	if p.asJSON {
		return writeJSON(p.out, map[string]any{"candidates": candidates, "config": best.Config})
	}
	return writeJSON(p.out, best.Config)
}

func compare(candidates []plan.Candidate) string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "strategy\trecompute\tmicro-batches\tmemory\testimated step\t")
	for i, c := range candidates {
		recompute, verdict := "no", ""
		if c.Recompute {
			recompute = "yes"
		}
		if !c.Fits {
			verdict = "does not fit"
		} else if i == 0 {
			verdict = "best"
		}
		fmt.Fprintf(w, "%s\t%s\t%d × %d\t%s\t%s\t%s\n",
			c.Strategy, recompute, c.Config.Accumulation, c.Config.MicroBatch, show.Bytes(c.PeakBytes), seconds(c.Estimate.Seconds), verdict)
	}
	_ = w.Flush() // a Builder takes every write
	return text.String()
}
