package driver

import (
	"io"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/planpage"
	"github.com/dscc-dev/dscc/ir"
)

// History keeps the IR after each pass, for [Program.WritePage]. Set a job's AfterPass to its Record.
type History struct{ passes planpage.History }

// Record keeps what a pass left.
func (h *History) Record(pass string, m *ir.Module) { h.passes.Record(pass, m) }

// WritePage writes p's plan as one HTML page that needs nothing else: memory and a timeline over the step on
// a cluster, the buckets and, unless history is nil, what each pass did. It needs no LLVM.
func (p *Program) WritePage(w io.Writer, c Cluster, history *History) error {
	plan, err := p.Plan()
	if err != nil {
		return err
	}
	if plan.Estimate, err = p.Estimate(c); err != nil {
		return err
	}
	page := planpage.Page{Title: filepath.Base(p.source), Plan: plan, Program: p.layout, Final: p.final, Cluster: plan.Estimate.Assumed.model(1)}
	if history != nil {
		page.History = &history.passes
	}
	return page.Write(w)
}
