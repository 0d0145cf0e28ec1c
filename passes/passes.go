// Package passes turns a model into a whole training step: backward pass, communication, casts,
// optimizer, fused kernels and a place in memory for every buffer. Each pass rewrites IR to IR.
package passes

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// The functions of a compiled module.
const (
	loadFunc       = "load"
	forwardFunc    = "forward"
	gatheredFunc   = "forward.gathered"
	checkOrderFunc = "check_order"
	replicateFunc  = "replicate"
	evaluateFunc   = "evaluate"
	countFunc      = "count"
	backwardFunc   = "backward"
	noSyncFunc     = "backward.no_sync"
	reduceFunc     = "reduce"
	reopenFunc     = "reopen"
	updateFunc     = "update"
	clearFunc      = "clear"
	inspectFunc    = "inspect"
)

// Job says how to train a model.
type Job struct {
	Config  config.Config
	Target  target.Target
	Loss    Loss
	Output  string   // the output that is the loss, or that it is attached to; see [chooseOutput] for the default
	Outputs []string // those that training computes too, and not only evaluation

	Freeze    []string // globs over parameter names; * also matches dots
	Trainable []string // likewise, for parameters to train although the model marks them as frozen

	// These settle what cross-entropy takes. Labels that are shaped as the logits are probabilities.
	LabelShape ir.Shape // of the data's labels, if it is known
	ClassAxis  int      // 1, or -1 for the last; 0 leaves it to the labels and the model

	// Inference freezes every parameter, which leaves no gradient, activation or optimizer state to make room for.
	Inference bool

	Warn  func(message string)            // may be nil
	After func(pass string, m *ir.Module) // may be nil; if set, the IR is also verified after every pass

	labelSlots int // in a replica's step at the full length, if this is a shorter one
}

// Names lists the passes in the order they run.
func Names() []string {
	names := make([]string, len(pipeline))
	for i, p := range pipeline {
		names[i] = p.name
	}
	return names
}

// Run turns m, in place, from a front end's model into the final IR, and returns its program.
// The program's target and kernels are for code generation to fill in.
func Run(m *ir.Module, job Job) (*program.Program, error) {
	if m.Func(ir.Model) == nil || len(m.Funcs) > 1 || len(m.Kernels)+len(m.Schedules) > 0 {
		return nil, badinput.Errorf("a model has one function, @%s, and no kernels; give the IR from before the passes", ir.Model)
	}
	for _, g := range m.Globals {
		if g.Role > ir.Constant && g.Name != ir.RandomKey && g.Name != ir.MicroBatch && g.Name != ir.Samples || g.Sharded() || g.Scaled || g.Host || g.Unit != "" {
			return nil, badinput.Errorf("%v is the compiler's to declare; give the IR from before the passes", g)
		}
	}
	for _, v := range m.Func(ir.Model).Values {
		if v.Op.Class() == ir.Collective && (v.Op != ir.OpAllReduce || v.Group != ir.World) {
			return nil, badinput.Errorf("the model has %v in group %q; a model can only all_reduce in %q", v.Op, v.Group, ir.World)
		}
		if v.Transient {
			return nil, badinput.Errorf("it is for the compiler to mark %v as transient; give the IR from before the passes", v.Op)
		}
	}
	return RunOnly(m, job, Names()...)
}

// RunOnly is [Run] with a choice of passes, for tests and for study. Only "memory" completes the program.
func RunOnly(m *ir.Module, job Job, names ...string) (*program.Program, error) {
	if err := m.Verify(); err != nil {
		return nil, badinput.Errorf("%w", err)
	}
	if len(m.Stages) > 0 {
		return nil, badinput.Errorf("the IR is already cut into stages; give the IR from before the passes")
	}
	c := newCompilation(m, job)
	for n, name := range names {
		i := slices.Index(Names(), name)
		if i < 0 {
			return nil, badinput.Errorf("there is no pass %q; the passes are %s", name, strings.Join(Names(), ", "))
		}
		err := ir.Try(func() { c.run(pipeline[i]) })
		if err == nil && (job.After != nil || n == len(names)-1) {
			err = m.Verify()
		}
		if errors.Is(err, badinput.Err) {
			return nil, err
		} else if err != nil {
			return nil, fmt.Errorf("internal error in pass %s: %w", name, err)
		}
		if job.After != nil {
			job.After(name, m)
		}
	}
	return c.result(), nil
}

// refuse ends the compilation for a reason that the user can fix.
func refuse(format string, args ...any) { ir.Fail("%w", badinput.Errorf(format, args...)) }

func (c *compilation) warn(format string, args ...any) {
	if c.Warn != nil {
		c.Warn(fmt.Sprintf(format, args...))
	}
}

// extend returns a builder that appends to a function.
func (c *compilation) extend(name string) *ir.Builder {
	f := c.Func(name)
	if f == nil {
		ir.Fail("there is no function @%s", name)
	}
	return &ir.Builder{Module: c.Module, Func: f}
}

func (c *compilation) control(name string, dtype ir.DType) *ir.Global {
	return c.Declare(ir.Control, name, ir.TypeOf(dtype))
}

// storeTo finds the place of f's store to g.
func storeTo(f *ir.Func, g *ir.Global) int {
	i := slices.IndexFunc(f.Values, func(v *ir.Value) bool { return v.Op == ir.OpStore && v.Global == g })
	if i < 0 {
		refuse("nothing is stored to %v; store a value to it", g)
	}
	return i
}

// takeStore removes g from the module, and its store from f, and returns the value that was stored.
func (c *compilation) takeStore(f *ir.Func, g *ir.Global) *ir.Value {
	i := storeTo(f, g)
	stored := f.Values[i].Args[0]
	f.Values = slices.Delete(f.Values, i, i+1)
	c.Remove(func(other *ir.Global) bool { return other == g })
	return stored
}

// dropStores removes some stores from f, and whatever only they needed.
func dropStores(f *ir.Func, unwanted func(*ir.Global) bool) {
	f.Values = slices.DeleteFunc(f.Values, func(v *ir.Value) bool { return v.Op == ir.OpStore && unwanted(v.Global) })
	f.Prune()
}

// positions maps each op of f to its place.
func positions(f *ir.Func) map[*ir.Value]int {
	at := make(map[*ir.Value]int, len(f.Values))
	for i, v := range f.Values {
		at[v] = i
	}
	return at
}

// some lists a few names for a message.
func some(names []string) string {
	const shown = 6
	if len(names) > shown {
		return fmt.Sprintf("%q and %d more", names[:shown], len(names)-shown)
	}
	return fmt.Sprintf("%q", names)
}
