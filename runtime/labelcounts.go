package runtime

import (
	"context"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// labelCounts is what CountLabels has found. Each vector has an element for every count of the loss, and then one for the samples.
type labelCounts struct {
	totals, densities []string // the program's controls
	own, all          *ir.Tensor
	reduce            collective.Call
}

func newLabelCounts(counts int) *labelCounts {
	c := &labelCounts{own: ir.NewTensor(ir.TypeOf(ir.F64, counts+1)), all: ir.NewTensor(ir.TypeOf(ir.F64, counts+1))}
	for i := range counts {
		c.totals, c.densities = append(c.totals, program.LabelTotal(i)), append(c.densities, program.LabelDensity(i))
	}
	c.reduce = collective.Call{Kind: collective.AllReduce, DType: ir.F64, In: [][]byte{c.own.Data}}
	return c
}

func addTo(t *ir.Tensor, i int, x float64) { t.SetFloat(i, t.Float(i)+x) }

// CountLabels is for a loss that adds up means over different counts, and does nothing for any other. It counts the
// labels of a step's micro-batches, leaving out any that is nil. Until the next optimizer step or ForgetLabels, each
// mean is then weighted to be that of all the batches that were counted, and not that of its own micro-batch.
func (e *Engine) CountLabels(ctx context.Context, batches Batches) error {
	c, s := e.labelCounts, &e.program.Settings
	if s.Counts == 0 {
		return nil
	}
	t, err := e.next(program.CountLabels)
	if err != nil {
		return err
	}
	clear(c.own.Data)
	for micro := range s.Accumulation {
		if batch := batches(micro); batch != nil && len(t.Run) > 0 { // of a pipeline, one stage counts
			if err := e.countOne(ctx, t, batch); err != nil {
				return e.fail(err)
			}
		}
	}
	e.state = t.To
	if err := e.communicate(ctx, ir.World, &c.reduce); err != nil {
		return err
	}
	for i := range c.all.Size() {
		addTo(c.all, i, c.own.Float(i))
	}
	return nil
}

func (e *Engine) countOne(ctx context.Context, t *program.Transition, batch Batch) error {
	c := e.labelCounts
	samples, err := e.feed(batch)
	if err != nil {
		return err
	}
	e.setInt(program.Samples, int64(samples))
	if err := e.take(ctx, t); err != nil {
		return err
	}
	err = e.fetch(ctx, c.totals...)
	for i, name := range c.totals {
		addTo(c.own, i, e.scalar(name))
	}
	addTo(c.own, len(c.totals), float64(samples))
	return err
}

// ForgetLabels drops what CountLabels has counted.
func (e *Engine) ForgetLabels() { clear(e.labelCounts.all.Data) }

// writeDensities tells a forward pass how many labels the counted samples have each, or 0 if none was counted.
func (e *Engine) writeDensities() {
	c := e.labelCounts
	for i, name := range c.densities {
		e.setFloat(name, c.all.Float(i)/max(c.all.Float(len(c.densities)), 1))
	}
}
