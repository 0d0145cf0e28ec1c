// Package passes turns a model into a whole training step: backward pass, communication, casts,
// optimizer, fused kernels and a place in memory for every buffer. Each pass rewrites IR to IR.
package passes

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// The functions of a compiled module. Like the symbols of an ABI, their names only say what to call.
// What a pass must know of one is in its fields, such as [ir.Func.Phase].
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
	Strategy strategy.Strategy
	Target   target.Target
	Loss     Loss
	Output   string   // the output that is the loss, or that it is attached to; see [chooseOutput] for the default
	Outputs  []string // those that training computes too, and not only evaluation

	Freeze    []string // globs over parameter names; * also matches dots
	TrainOnly []string // likewise, for the only parameters to train
	Trainable []string // likewise, for parameters to train although the model marks them as frozen

	Adapter *Adapter // nil for none

	// These settle what cross-entropy takes. Labels that are shaped as the logits are probabilities.
	LabelShape ir.Shape // of the data's labels, if it is known
	ClassAxis  int      // 1, or -1 for the last; 0 leaves it to the labels and the model

	// Inference freezes every parameter, which leaves no gradient, activation or optimizer state to make room for.
	Inference bool
	// LossOnly lets evaluation drop the outputs that are logits over many classes.
	LossOnly bool

	Warn  func(message string)            // may be nil
	After func(pass string, m *ir.Module) // may be nil; if set, the IR is also verified after every pass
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
	if err := checkModel(m); err != nil {
		return nil, err
	}
	m.Mesh, m.Facts = nil, ir.Facts{}
	return RunOnly(m, job, Names()...)
}

// checkModel refuses what no front end gives.
func checkModel(m *ir.Module) error {
	const advice = "give the IR from before the passes"
	if m.Func(ir.Model) == nil || len(m.Funcs) > len(m.Entries()) || len(m.Kernels)+len(m.Schedules)+len(m.Stages) > 0 {
		return badinput.Errorf("a model has one function, @%s, and no kernels; %s", ir.Model, advice)
	}
	for _, g := range m.Globals {
		state := g.Role > ir.Constant && g.Role != ir.Cache && g.Name != ir.RandomKey && g.Name != ir.MicroBatch && g.Name != ir.Samples && g.Name != ir.Penalty
		if state || !g.Matches(ir.Sharding{}) || g.Scaled || g.Host || g.Unit != "" || g.Kind != "" || g.FP8 || g.Uses != 0 || g.Optional {
			return badinput.Errorf("%v is the compiler's to declare; %s", g, advice)
		} else if !slices.Contains(m.Entries(), g.Entry) {
			return badinput.Errorf("%v belongs to entry point %q, which has no @%s; add one, or remove it", g, g.Entry, ir.Model)
		}
	}
	for _, f := range m.Funcs {
		if f.Name != ir.Model || f.Phase != "" || f.BetweenPasses || f.Host || f.Hook != (ir.Hook{}) {
			return badinput.Errorf("an entry point is one plain function, @%s; %s", ir.Model, advice)
		} else if err := checkLength(m, f); err != nil {
			return err
		}
		for _, v := range f.Values {
			switch {
			case v.Op.Class() == ir.Collective && (v.Op != ir.OpAllReduce || v.Group != ir.World):
				return badinput.Errorf("the model has %v in group %q; a model can only all_reduce in %q", v.Op, v.Group, ir.World)
			case v.Transient:
				return badinput.Errorf("it is for the compiler to mark %v as transient; %s", v.Op, advice)
			case v.Sharding != nil || v.Params != nil || v.Purpose == ir.ForGradients || v.Purpose == ir.ForWeights:
				return badinput.Errorf("it is for the compiler to shard values and to move parameters, as this %v does; %s", v.Op, advice)
			}
		}
	}
	return nil
}

// RunOnly is [Run] with a choice of passes, for tests and for study. A module is a pass's whole input, so m may be
// what any pass printed for the same job. The program is nil unless the last pass is among them.
func RunOnly(m *ir.Module, job Job, names ...string) (*program.Program, error) {
	if err := m.Verify(); err != nil {
		return nil, badinput.Errorf("%w", err)
	}
	c, err := newCompilation(m, &job)
	if err != nil {
		return nil, err
	}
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
