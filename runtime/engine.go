package runtime

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

var (
	// ErrOrder means that a call is not legal at this point. The engine is unchanged.
	ErrOrder = errors.New("illegal order of calls")
	// ErrNoProgress means that step after step was skipped.
	ErrNoProgress = errors.New("training makes no progress")
	// ErrClosed means that the engine has been closed.
	ErrClosed = errors.New("the engine is closed")
)

// MaxSkips is the number of steps in a row that may be skipped before Step gives up.
const MaxSkips = 100

// Options are the choices that a compiled program leaves to run time.
type Options struct {
	Seed uint64 // of the program's random numbers; the same on every rank
}

// Engine trains on one rank. After Load, call Forward, Backward and Step for each micro-batch, as
// in DeepSpeed. A step allocates nothing. An Engine is not safe for concurrent use.
//
// An error from the middle of a call aborts the engine's group, and later calls repeat it.
type Engine struct {
	program  *program.Program
	device   Device
	group    collective.Group
	seed     uint64
	routines map[string][]instr
	tensors  map[Key]*ir.Tensor // views of the arena; nil once it is gone
	inputs   []program.Tensor
	batch    [][]byte // the bytes of each input

	state    string // in the program's transitions
	stepDue  bool   // Backward has run, and Step has not
	failure  error
	micro    int // micro-batches finished in this step
	steps    int // optimizer steps finished, skipped or not
	updates  int // those that were applied
	skips    int // those skipped since the last that was applied
	traffic  Traffic
	reported Traffic
}

// StepResult describes a call of [Engine.Step]. Between accumulation boundaries it is zero.
type StepResult struct {
	Boundary  bool    // this call ended an optimizer step
	Step      int     // optimizer steps so far, skipped ones included
	Loss      float64 // the mean over the global batch
	GradNorm  float64 // before clipping
	LR        float64
	LossScale float64
	Skipped   bool    // no label counted or the gradient was not finite, so nothing changed
	Traffic   Traffic // this rank's; the next optimizer step reuses the map
}

// NewEngine binds a program to a device, which the engine then owns, even if there is an error.
// The program must have passed [Validate].
func NewEngine(p *program.Program, device Device, group collective.Group, o Options) (*Engine, error) {
	if group.Size() != p.Settings.Ranks {
		err := fmt.Errorf("the program is compiled for %d ranks, and the group has %d", p.Settings.Ranks, group.Size())
		return nil, errors.Join(err, device.Close())
	}
	e := &Engine{
		program: p, device: device, group: group, seed: o.Seed, state: program.Start,
		routines: map[string][]instr{}, tensors: map[Key]*ir.Tensor{},
		inputs: Inputs(p), traffic: Traffic{}, reported: Traffic{},
	}
	for _, t := range p.Tensors {
		data := Bytes(device.Arena(), program.Span{Offset: t.Offset, Bytes: t.Bytes()})
		e.tensors[Key{t.Role, t.Name}] = &ir.Tensor{Type: t.Type, Data: data}
		if t.Role == ir.Input {
			e.batch = append(e.batch, data)
		}
	}
	for i, r := range p.Routines {
		var err error
		if e.routines[r.Name], err = bind(p, &p.Routines[i], device); err != nil {
			return nil, errors.Join(err, device.Close())
		}
	}
	return e, nil
}

// Rank is this engine's place in its group.
func (e *Engine) Rank() int { return e.group.Rank() }

// Settings gives the number of ranks, the batch sizes and the schedule.
func (e *Engine) Settings() program.Settings { return e.program.Settings }

// Close frees the engine's memory and threads. The group stays open.
func (e *Engine) Close() error {
	if e.tensors == nil {
		return nil
	}
	e.failure, e.tensors = ErrClosed, nil
	return e.device.Close()
}

// Forward runs the model on one micro-batch, and returns that micro-batch's own mean loss.
func (e *Engine) Forward(ctx context.Context, batch Batch) (loss float64, err error) {
	t, err := e.next(program.Forward)
	if err != nil {
		return 0, err
	}
	if e.stepDue {
		return 0, fmt.Errorf("%w: Forward after Backward; call Step after every micro-batch", ErrOrder)
	}
	samples, err := e.feed(batch)
	if err != nil {
		return 0, err
	}
	e.setInt(program.Samples, int64(samples))
	e.setInt(ir.RandomKey, int64(mix(mix(e.seed)+uint64(e.steps))))
	e.setInt(ir.MicroBatch, int64(e.Rank()*e.program.Settings.Accumulation+e.micro))
	if err := e.take(ctx, t); err != nil {
		return 0, err
	}
	if check := int(e.scalar(program.BadIndex)); check != 0 {
		return 0, e.fail(e.badIndex(check))
	}
	return e.scalar(program.Loss), nil
}

func (e *Engine) badIndex(check int) error {
	lookup := "a lookup"
	if checks := e.program.Settings.IndexChecks; 0 < check && check <= len(checks) {
		lookup = checks[check-1]
	}
	return badinput.Errorf("an index that the model computes from the data is out of range: %s; correct the data, or use a model with a larger table", lookup)
}

// Backward adds the last Forward's gradients to those of this step. On the step's last micro-batch
// it also sums them over the ranks.
func (e *Engine) Backward(ctx context.Context) error {
	t, err := e.next(backwardCall(&e.program.Settings, e.micro))
	if err != nil {
		return err
	}
	e.stepDue = true
	return e.take(ctx, t)
}

// Step ends a micro-batch. At an accumulation boundary it runs the optimizer and clears the gradients.
func (e *Engine) Step(ctx context.Context) (StepResult, error) {
	switch {
	case e.failure != nil:
		return StepResult{}, e.failure
	case !e.stepDue:
		return StepResult{}, fmt.Errorf("%w: Step needs a Backward before it", ErrOrder)
	case e.micro < e.program.Settings.Accumulation-1:
		e.micro, e.stepDue = e.micro+1, false
		return StepResult{}, nil
	}
	return e.update(ctx)
}

func (e *Engine) update(ctx context.Context) (StepResult, error) {
	t, err := e.next(program.Update)
	if err != nil {
		return StepResult{}, err
	}
	settings, n := &e.program.Settings, e.updates+1
	for _, s := range settings.Scalars(n) {
		if t := e.tensors[Key{ir.Control, s.Name}]; t != nil {
			t.SetFloat(0, s.Value)
		}
	}
	if err := e.take(ctx, t); err != nil {
		return StepResult{}, err
	}
	e.micro, e.stepDue, e.steps = 0, false, e.steps+1
	e.traffic, e.reported = e.reported, e.traffic
	clear(e.traffic)
	result := StepResult{
		Boundary: true, Step: e.steps, Loss: e.scalar(program.StepLoss), GradNorm: e.scalar(program.GradNorm),
		LR: settings.Schedule.LR(n), LossScale: 1, Skipped: e.scalar(program.Skipped) != 0, Traffic: e.reported,
	}
	if !result.Skipped {
		e.updates, e.skips = n, 0
	} else if e.skips++; e.skips >= MaxSkips {
		return result, NoProgress(e.skips)
	}
	return result, nil
}

// NoProgress is the [ErrNoProgress] for a number of steps in a row that were all skipped.
func NoProgress(steps int) error {
	return fmt.Errorf("%w: %d steps in a row were skipped, because the gradient was not finite or no label counted; "+
		"check the data and the weights, or lower the learning rate", ErrNoProgress, steps)
}

// next returns what a call would do now, or why it cannot be made.
func (e *Engine) next(call program.Call) (*program.Transition, error) {
	if e.failure != nil {
		return nil, e.failure
	}
	if t := transition(e.program, e.state, call); t != nil {
		return t, nil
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
	program.Load: "Load", program.Forward: "Forward", program.Backward: "Backward",
	program.BackwardNoSync: "Backward", program.Update: "Step",
}

func (e *Engine) take(ctx context.Context, t *program.Transition) error {
	for _, routine := range t.Run {
		if err := e.run(ctx, routine); err != nil {
			return e.fail(err)
		}
	}
	e.state = t.To
	return nil
}

// fail frees the other ranks, and takes back from the group whatever part of the arena it holds.
func (e *Engine) fail(err error) error {
	e.failure = err
	e.group.Abort(err)
	return err
}

// scalar reads a control scalar. One that the program lacks is zero.
func (e *Engine) scalar(name string) float64 {
	if t := e.tensors[Key{ir.Control, name}]; t != nil {
		return t.Float(0)
	}
	return 0
}

func (e *Engine) setInt(name string, value int64) {
	if t := e.tensors[Key{ir.Control, name}]; t != nil {
		t.SetInt(0, value)
	}
}

// mix is a step of SplitMix64.
func mix(x uint64) uint64 {
	x += 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
