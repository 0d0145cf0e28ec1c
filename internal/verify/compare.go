package verify

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// A result may be off by a share of its own norm, by some times its noise, and by a share of the norm that
// its rounding scales with. The last matters to a gradient that is zero but for rounding, as of a bias before a norm.
const (
	lossTolerance = 1e-4
	tolerance     = 1e-3
	noiseFactor   = 2
	rounding      = 1e-6
)

// Outcome is what a comparison found.
type Outcome struct {
	Loss      float64
	Gradients int     // how many were compared
	Error     float64 // of all the gradients together, relative to their norm
	Allowed   float64 // likewise, the error that would have passed

	// Each of these is a clause that describes a difference, or is empty.
	State, Trained, Module, Forward, Updates, Backward string
}

// Differences lists what differs, with the likelier causes first.
func (o *Outcome) Differences() []string {
	if o.State != "" { // nothing else can be expected to agree
		return []string{o.State}
	}
	return slices.DeleteFunc([]string{o.Trained, o.Module, o.Forward, o.Updates, o.Backward}, func(clause string) bool { return clause == "" })
}

func (e entry) allowance(tolerance, scale float64) float64 {
	return tolerance*e.sketch.norm() + noiseFactor*e.Noise + rounding*scale
}

func (e entry) agrees(s sketch, tolerance, scale float64) bool {
	return s.minus(e.sketch).norm() <= e.allowance(tolerance, scale)
}

// lossDifference is a clause that describes how a loss differs from e's, or is empty.
func (e entry) lossDifference(loss float64) string {
	if e.agrees(sketch{loss}, lossTolerance, 1) {
		return ""
	}
	return fmt.Sprintf("the loss is %.7g, and PyTorch's is %.7g", loss, e.sketch[0])
}

// distance is relative to the larger of the two, so that it is finite.
func (e entry) distance(s sketch) string {
	return fmt.Sprintf("%.3g%%", 100*s.minus(e.sketch).norm()/max(e.sketch.norm(), s.norm()))
}

// comparison is an engine that has made one forward and one backward pass over the record's batch.
type comparison struct {
	*Record
	Outcome
	engine *runtime.Engine
	state  map[string]*ir.Global // the parameters and buffers, by each of their names
}

// Compare runs the record's batch forward and backward on an engine of one rank, which was compiled from m.
func (r *Record) Compare(ctx context.Context, m *ir.Module, engine *runtime.Engine, batch runtime.Batch) (*Outcome, error) {
	c := comparison{Record: r, engine: engine, state: map[string]*ir.Global{}}
	for _, g := range slices.Concat(m.WithRole(ir.Param), m.WithRole(ir.Buffer)) {
		for _, name := range append([]string{g.Name}, g.Aliases...) {
			c.state[name] = g
		}
	}
	for _, names := range r.tied { // a plain export has only the names that the forward pass reads
		for _, name := range names {
			c.state[names[0]] = cmp.Or(c.state[names[0]], c.state[name])
		}
	}
	loss, err := engine.Forward(ctx, batch)
	if err != nil {
		return nil, err
	}
	if err := engine.Backward(ctx); err != nil {
		return nil, err
	}
	c.Outcome.Loss, c.Forward = loss, r.ofKind(kindLoss)[0].lossDifference(loss)
	c.compareTrained()
	if err := c.compareUpdates(ctx); err != nil {
		return nil, err
	}
	if err := c.compareGradients(ctx); err != nil {
		return nil, err
	}
	if len(c.Differences()) > 0 {
		err = c.compareState()
	}
	return &c.Outcome, err
}

// CompareEvaluation runs the record's batch in evaluation mode. It returns a clause that describes a difference, if there is one.
func (r *Record) CompareEvaluation(ctx context.Context, engine *runtime.Engine, batch runtime.Batch) (string, error) {
	if !r.HasEvaluation() {
		return "", nil
	}
	engine.Eval()
	defer engine.Train()
	loss, err := engine.Forward(ctx, batch)
	if err != nil {
		return "", err
	}
	return r.ofKind(kindEvaluation)[0].lossDifference(loss), nil
}

func (c *comparison) compareState() error {
	for _, e := range c.ofKind(kindState) {
		g := c.state[e.Name]
		if g == nil {
			continue
		}
		if first, err := firstSketch(g); err != nil {
			return err
		} else if !g.Shape.Equal(e.Shape) || !e.agrees(first, rounding, 0) {
			c.State = fmt.Sprintf("%s has other values than when the record was made, so that belongs to another export", owned(e.Name))
			break
		}
	}
	return nil
}

// firstSketch is the sketch of a weight's first value.
func firstSketch(g *ir.Global) (sketch, error) {
	first, err := ir.ReadAll(g.Init)
	if err != nil {
		return sketch{}, err
	}
	return sketchOf(first.Convert(g.DType)), nil
}

// compareTrained tells a gradient of zero from none, since weight decay does.
func (c *comparison) compareTrained() {
	var missing []string
	extra := c.engine.Names(ir.Grad)
	for _, e := range c.ofKind(kindGradient) {
		if g := c.state[e.Name]; g != nil && slices.Contains(extra, g.Name) {
			extra = slices.DeleteFunc(extra, func(name string) bool { return name == g.Name })
		} else {
			missing = append(missing, e.Name)
		}
	}
	if len(extra) > 0 {
		c.Trained = fmt.Sprintf("PyTorch gives no gradient to %s, and dscc does%s", owned(extra[0]), likewise(len(extra)-1))
	} else if len(missing) > 0 {
		c.Trained = fmt.Sprintf("dscc gives no gradient to %s, and PyTorch does%s", owned(missing[0]), likewise(len(missing)-1))
	}
}

func (c *comparison) compareUpdates(ctx context.Context) error {
	updates := map[*ir.Global]entry{}
	for _, e := range c.ofKind(kindUpdate) {
		if g := c.state[e.Name]; g != nil {
			updates[g] = e
		} else if !strings.HasSuffix(e.Name, "num_batches_tracked") && c.Updates == "" { // which only a norm with no momentum reads
			c.Updates = fmt.Sprintf("PyTorch updates %s, and dscc does not", owned(e.Name))
		}
	}
	for _, name := range c.engine.Names(ir.Buffer) {
		next, err := c.engine.Tensor(ctx, ir.Buffer, name)
		if err != nil {
			return err
		}
		g := c.state[name]
		before, err := firstSketch(g)
		if err != nil {
			return err
		}
		if e, change := updates[g], sketchOf(next).minus(before); !e.agrees(change, tolerance, before.norm()) && c.Updates == "" {
			c.Updates = fmt.Sprintf("the update of %s differs by %s", owned(name), e.distance(change))
		}
	}
	return nil
}

func (c *comparison) compareGradients(ctx context.Context) error {
	gradients, trained := c.ofKind(kindGradient), c.engine.Names(ir.Grad)
	var whole, apart, allowed float64
	for _, e := range gradients {
		whole, allowed = math.Hypot(whole, e.sketch.norm()), math.Hypot(allowed, e.allowance(tolerance, 0))
	}
	var first string
	var wrong int
	for _, e := range gradients {
		g := c.state[e.Name]
		if g == nil || !slices.Contains(trained, g.Name) {
			continue
		}
		gradient, err := c.engine.Gradient(ctx, g.Name)
		if err != nil {
			return err
		}
		s := sketchOf(gradient)
		c.Gradients, apart = c.Gradients+1, math.Hypot(apart, s.minus(e.sketch).norm())
		if !e.agrees(s, tolerance, whole) {
			if wrong++; first == "" {
				first = fmt.Sprintf("%s, by %s", owned(e.Name), e.distance(s))
			}
		}
	}
	if whole != 0 {
		c.Error, c.Allowed = apart/whole, allowed/whole
	}
	if wrong > 0 {
		c.Backward = fmt.Sprintf("%d of %d gradients differ, and the first on the way back from the loss is that of %s", wrong, c.Gradients, first)
	}
	return nil
}

// owned names a tensor together with its module.
func owned(name string) string {
	return fmt.Sprintf("%q in %s", name, describe(name[:max(strings.LastIndexByte(name, '.'), 0)]))
}

func describe(module string) string {
	if module == "" {
		return "the top module"
	}
	return fmt.Sprintf("module %q", module)
}

func likewise(others int) string {
	if others == 0 {
		return ""
	}
	return fmt.Sprintf(", as to %d more", others)
}
