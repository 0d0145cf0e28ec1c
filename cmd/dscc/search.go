package main

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/plan"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/store/folder"
)

// search shows the ranking beside the notices, so that standard output is a config file. The job becomes the best one.
func (p *planning) search(model string) error {
	if folder.Files(model) != nil {
		return badinput.Errorf("%s is compiled for one strategy; give --search the model itself", model)
	}
	r, err := plan.Search(func(job driver.Job) (*driver.Program, error) { return driver.Load(model, job) }, p.job.Job, *p.cluster)
	if err != nil {
		return err
	}
	p.display.Print(compare(r))
	best := r.Candidates[0]
	if p.job.MemoryLimit == 0 {
		p.say("a rank is taken to have %s; --memory-limit gives another figure", show.Bytes(r.MemoryLimit))
	}
	switch {
	case r.Misfit != nil && p.job.MemoryLimit > 0:
		return r.Misfit
	case len(r.Overridden) > 0 && !p.suggests:
		return badinput.Errorf("no plan fits --memory-limit %s with the %s that --set gives; leave that to the search, and the first plan above fits",
			show.Bytes(r.MemoryLimit), show.List(r.Overridden))
	case r.Misfit != nil:
		p.say("no plan fits that, so this is the smallest")
	case len(r.Overridden) > 0:
		p.say("no plan fits with the %s that --set gives, so this one changes that", show.List(r.Overridden))
	}
	p.job.Set, p.job.Warn, p.job.auto = append(p.job.Set, best.Set...), nil, false
	if p.output != "" {
		if err := atomicfile.Write(p.output, func(w io.Writer) error { return writeJSON(w, best.Config) }); err != nil {
			return err
		}
	}
	if p.asJSON {
		return writeJSON(p.out, struct {
			Config    config.Config `json:"config"`
			PeakBytes int           `json:"peak_bytes"`
			*plan.Ranking
		}{best.Config, best.PeakBytes, r})
	} else if p.output == "" {
		return writeJSON(p.out, best.Config)
	}
	return nil
}

func compare(r *plan.Ranking) string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "strategy\trecompute\tmicro-batches\tmemory\testimated step\t")
	for i, c := range r.Candidates {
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
	fmt.Fprintf(&text, "Compiled %d of %s, and estimated them %s\n", len(r.Candidates), count(r.Considered, "plan", "plans"), assumptions(r.Assumed))
	return text.String()
}
