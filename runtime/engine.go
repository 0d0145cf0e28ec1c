package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Options are the choices that a compiled program leaves to run time.
type Options struct {
	Seed     uint64    // of the program's random numbers; the same on every rank
	Watchdog *Watchdog // to share with other engines; nil for one of its own
}

// Engine trains on one rank. It supports two calling patterns. As in DeepSpeed, call Forward, Backward and Step
// for each micro-batch. Or, as in Paddle, run the micro-batches inside NoSync, and then call
// AllReduceGradients and one Step. TrainBatch does a whole step in one call. A step allocates nothing.
//
// Every rank must make the calls that take a context, in the same order, since they may communicate.
// An error from the middle of one aborts the engine's group, and later calls repeat it.
// An Engine is not safe for concurrent use.
type Engine struct {
	program   *program.Program // this rank's stage
	whole     *program.Program
	device    Device
	group     collective.Group
	groups    map[string]collective.Group // by the program's names, the world included
	seed      uint64
	calls     map[string]int // of each routine, in the schedule under way
	catalogue []namedTensor

	entryPoint  // the one that is set
	entryPoints []entryPoint

	histories ir.Type // see Snapshot.Histories
	frozen    map[Key]*frozen
	trains    bool // some parameter is not frozen

	state           string       // in the program's transitions
	last            program.Call // the last call that ran
	activationsLost bool         // a refused batch overwrote the one whose activations are held
	failure         error
	evaluate        bool
	noSync          bool
	holdsBack       bool // see SetBackwardAllReduce
	accumulation
	progress    Progress
	lineage     lineage
	stash       map[Key]*ir.Tensor // see StashWeights
	labelCounts *labelCounts
	loads       int // calls of Load
	monitor     monitor
	vote        *collective.Call // see Any
	traffic     Traffic
	reported    Traffic

	comparesBatches bool // until the first update, if a replica's stage has several ranks
	batchSum        uint32
}

// NewEngine binds a program to a device, which the engine then owns, even if there is an error.
// The program must have passed [Validate], and the device must be made for this rank's part of it.
func NewEngine(whole *program.Program, device Device, group collective.Group, o Options) (*Engine, error) {
	if err := CheckGroup(whole, group); err != nil {
		return nil, errors.Join(err, device.Close())
	}
	p := whole.PartOf(group.Rank())
	e := &Engine{
		program: p, whole: whole, device: device, group: group, seed: o.Seed, state: program.Start,
		groups: map[string]collective.Group{ir.World: group}, calls: map[string]int{}, entryPoint: entryPoint{routines: map[string][][]instr{}, tensors: map[Key]view{}},
		traffic: Traffic{}, reported: Traffic{}, progress: Progress{Scaler: p.Settings.LossScale.Start()},
	}
	e.catalogue, e.named = catalogueOf(whole.Parts(), e.Stage())
	e.frozen, e.trains = map[Key]*frozen{}, len(e.Names(ir.Grad)) > 0
	e.histories, e.labelCounts = historyType(whole), newLabelCounts(p.Settings.Counts)
	e.comparesBatches = p.Settings.SplitRanks > 1
	cmp.Or(o.Watchdog, new(Watchdog)).watch(e)
	if err := e.open(); err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

// CheckGroup refuses a group that has not as many ranks as a program.
func CheckGroup(p *program.Program, group collective.Group) error {
	if group.Size() != p.Settings.Ranks {
		return fmt.Errorf("the program is compiled for %d ranks, and the group has %d", p.Settings.Ranks, group.Size())
	}
	return nil
}

func (e *Engine) open() (err error) {
	p := e.program
	for _, g := range p.Mesh.Groups {
		if members := p.Mesh.Members(g.Name, e.Rank()); members != nil {
			if e.groups[g.Name], err = e.group.Subgroup(members); err != nil {
				return err
			}
		}
	}
	if err := e.joinDevice(); err != nil {
		return err
	}
	if err := e.bindEntryPoints(); err != nil {
		return err
	}
	e.setInt(ir.Rank, int64(e.Rank())) // a control has memory of its own, and no routine writes this one
	return nil
}

// joinDevice gives an accelerator the groups.
func (e *Engine) joinDevice() error {
	if accelerator, ok := e.device.(Accelerator); ok {
		e.block()
		defer e.unblock()
		return accelerator.Join(e.groups)
	}
	return nil
}

// Rank is this engine's position in its group.
func (e *Engine) Rank() int { return e.group.Rank() }

// Replica is which copy of the model this rank belongs to, and so which share of the data it takes.
// It is the rank, unless a pipeline, or tensor or sequence parallelism, gives a replica several.
func (e *Engine) Replica() int { return e.program.Settings.ReplicaOf(e.Rank()) }

// Stage is this rank's stage of the pipeline, or 0 if there is none.
func (e *Engine) Stage() int { return e.program.Settings.StageOf(e.Rank()) }

// leadsReplica reports whether this rank speaks for those of its stage and replica, which all have the same loss and outputs.
func (e *Engine) leadsReplica() bool {
	return e.Rank() == e.program.Settings.FirstRank(e.Stage(), e.Replica())
}

// Settings gives the number of ranks, the batch sizes and the schedule.
func (e *Engine) Settings() program.Settings { return e.program.Settings }

// Inputs lists the tensors of a micro-batch, at the length that is set. The caller must not change the list.
func (e *Engine) Inputs() []program.Tensor { return e.inputs }

// SetSeed replaces the seed of the random numbers, such as one that a checkpoint gave. Every rank must set the same one.
func (e *Engine) SetSeed(seed uint64) { e.seed = seed }

// Barrier returns once every rank has called it.
func (e *Engine) Barrier(ctx context.Context) error {
	return e.communicate(ctx, ir.World, barrier)
}

var barrier = &collective.Call{Kind: collective.AllReduce, DType: ir.F32}

// meetIf comes before and after a write to common state. In a joint arena, no rank may be reading it meanwhile.
func (e *Engine) meetIf(ctx context.Context, writesCommon bool) error {
	if writesCommon && e.program.Joint {
		return e.Barrier(ctx)
	}
	return nil
}

// Close frees the engine's memory and threads. The group stays open.
// Under NCCL, a process's GPUs are freed when its last rank closes, and that may wait for the ranks of other processes.
// So after a failure, abort the group first.
func (e *Engine) Close() error {
	if e.tensors == nil {
		return nil
	}
	defer e.monitor.watchdog.forget(e)
	e.failure, e.tensors = ErrClosed, nil
	e.block() // an accelerator finishes its routines first
	defer e.unblock()
	return e.device.Close()
}

// next returns what a call would do now, or why it cannot be made.
func (e *Engine) next(call program.Call) (*program.Transition, error) {
	if e.failure != nil {
		return nil, e.failure
	}
	if t := transition(e.program, e.state, call); t != nil {
		return t, nil
	}
	if reason := e.program.Refusals[call]; reason != "" {
		return nil, fmt.Errorf("%w: %s: %s", ErrOrder, methods[call], reason)
	}
	if t := transition(e.program, e.state, program.Reduce); t != nil && transition(e.program, t.To, call) != nil {
		return nil, fmt.Errorf("%w, and %s needs them to be; call AllReduceGradients first", ErrUnreduced, methods[call])
	}
	var legal []string
	for _, t := range e.program.Transitions {
		if t.From == e.state && !slices.Contains(legal, methods[t.Call]) {
			legal = append(legal, methods[t.Call])
		}
	}
	return nil, fmt.Errorf("%w: %s in state %q, which allows %s", ErrOrder, methods[call], e.state, strings.Join(legal, " or "))
}

// methods names the method through which a user makes each call.
var methods = map[program.Call]string{
	program.Load: "Load", program.Forward: "Forward", program.Evaluate: "Forward",
	program.Backward: "Backward", program.Accumulate: "Backward", program.BackwardNoSync: "Backward",
	program.Reduce: "AllReduceGradients", program.Inspect: "Gradient", program.Clear: "ZeroGrad", program.Update: "Step",
	program.TrainBatch: "TrainBatch", program.EvalBatch: "EvalBatch", program.CountLabels: "CountLabels",
	program.Embed: "TrainBatch", program.Head: "TrainBatch", program.EmbedEval: "EvalBatch", program.HeadEval: "EvalBatch",
}

// call makes a call, if it is legal.
func (e *Engine) call(ctx context.Context, call program.Call) error {
	t, err := e.next(call)
	if err != nil {
		return err
	}
	return e.take(ctx, t)
}

func (e *Engine) take(ctx context.Context, t *program.Transition) error {
	e.monitor.step.Store(int64(e.progress.Steps))
	e.setFloat(program.Scale, e.progress.Scaler.Scale)
	if t.Call == program.Update && e.comparesBatches {
		if err := e.compareBatches(ctx); err != nil {
			return err
		}
	}
	writesCommon := t.Call == program.Load || t.Call == program.Update
	if err := e.meetIf(ctx, writesCommon); err != nil {
		return err
	}
	for _, routine := range t.Run {
		if err := e.run(ctx, routine); err != nil {
			return e.fail(err)
		}
	}
	if err := e.meetIf(ctx, writesCommon); err != nil {
		return err
	}
	e.state, e.last = t.To, t.Call
	return nil
}

// communicate runs a collective that is no part of the program.
func (e *Engine) communicate(ctx context.Context, group string, call *collective.Call) error {
	if e.failure != nil {
		return e.failure
	}
	e.monitor.aside.Store(call)
	defer e.monitor.aside.Store(nil)
	handle, err := e.groups[group].Start(call)
	if err == nil {
		err = e.wait(ctx, e.groups[group], handle)
	}
	if err != nil {
		return e.fail(err)
	}
	return nil
}

// fail frees the other ranks, and takes back from the group whatever part of the arena it holds.
func (e *Engine) fail(err error) error {
	e.failure = err
	e.group.Abort(err)
	return err
}
