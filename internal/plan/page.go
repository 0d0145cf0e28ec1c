package plan

import (
	"io"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/plan/page"
	"github.com/dscc-dev/dscc/ir"
)

// History keeps the IR after each pass, for [WritePage]. Set a job's AfterPass to its Record.
type History struct{ passes page.History }

// Record keeps what a pass left.
func (h *History) Record(pass string, m *ir.Module) { h.passes.Record(pass, m) }

// WritePage writes p's plan as one HTML page that needs nothing else: memory and a timeline over the step on
// a cluster, the buckets and, unless history is nil, what each pass did. It needs no LLVM.
func WritePage(w io.Writer, p *driver.Program, c Cluster, history *History) error {
	plan, err := Of(p)
	if err != nil {
		return err
	}
	if plan.Estimate, err = EstimateOf(p, c); err != nil {
		return err
	}
	m, err := c.model(p, plan.Ranks)
	if err != nil {
		return err
	}
	m.Filled = filled(p)
	html := page.Page{Title: filepath.Base(p.Name()), Plan: plan, Program: p.Layout(), Final: p.Final(), Pipeline: p.Config().Pipeline, Cluster: m}
	if history != nil {
		html.History = &history.passes
	}
	return html.Write(w)
}
