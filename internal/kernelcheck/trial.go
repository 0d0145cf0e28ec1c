// Package kernelcheck compares a GPU's kernels with what their IR says, on seeded inputs.
//
// It runs the very code that a program will, with the same launch, on the same buffers of the arena. Those may be
// gigabytes, so each input repeats a short pattern, and the CPU evaluates only a sample of each result. For an element
// it finds bounds that every right kernel is within, in whatever order it adds, and whichever way it rounds a near tie.
package kernelcheck

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Device has a program's arena and its kernels. All that it is asked takes effect in order, and the next call
// reports a failure of Write.
type Device interface {
	Write(offset int, data []byte)
	Read(ctx context.Context, offset int, data []byte) error
	Copy(to, from program.Span) error
	Run(ctx context.Context, kernel int, buffers []program.Span) error
}

// Trial is one launch of a kernel, as its program makes it. It is for one goroutine at a time.
type Trial struct {
	Kernel program.Kernel
	Func   *ir.Func
	Call   program.Instr
	Origin string // where in the model it is first used

	rounds []round // nil until [Trial.Expect]
}

// round is one set of inputs, and what they should give.
type round struct {
	inputs []*ir.Tensor // the pattern that each argument repeats
	want   [][]sample   // of each result, in the order of its elements
}

// Trials lists one for each GPU kernel that a rank's valid program launches, and for each way in which its buffers overlap.
func Trials(part *program.Program, final *ir.Module) []*Trial {
	funcs, listed := map[string]*ir.Func{}, map[string]bool{}
	for _, f := range final.Kernels {
		funcs[f.Name] = f
	}
	var trials []*Trial
	for _, r := range part.Routines {
		for _, in := range r.Instrs {
			if in.Op != ir.OpCall {
				continue
			}
			k := part.Kernels[in.Kernel]
			t := &Trial{Kernel: k, Func: funcs[k.Name], Call: in}
			if id := fmt.Sprint(k.Name, t.owners()); !listed[id] && !k.Host && t.Func.Domain.Size() > 0 {
				listed[id], t.Origin, trials = true, originOf(part, r.Name, in), append(trials, t)
			}
		}
	}
	return trials
}

// owners gives for each buffer the first one that lies in the same place.
func (t *Trial) owners() []int {
	owners := make([]int, len(t.Call.Buffers))
	for i, span := range t.Call.Buffers {
		owners[i] = slices.Index(t.Call.Buffers, span)
	}
	return owners
}

// originOf names the module that a call came from. The optimizer and a model's outermost ops have none, so it falls back
// on a parameter that the call works on, and then on its routine.
func originOf(part *program.Program, routine string, call program.Instr) string {
	if call.Scope != "" {
		return fmt.Sprintf("module %q", call.Scope)
	}
	for _, t := range part.Tensors {
		ofParameter := t.Role == ir.Param || t.Role == ir.Working || t.Role == ir.Grad
		if ofParameter && slices.Contains(call.Buffers, program.Span{Offset: t.Offset, Bytes: t.Bytes()}) {
			return fmt.Sprintf("parameter %q", t.Name)
		}
	}
	return fmt.Sprintf("routine %q", routine)
}

func (t *Trial) String() string { return "kernel " + t.Kernel.Name + " of " + t.Origin }

// poison is a NaN or a huge number in every type, and is no bool.
const poison = 0x7f

// fill writes the kernel's inputs, and poisons its results unless they lie over those.
func (t *Trial) fill(d Device, inputs []*ir.Tensor) error {
	poisoned := bytes.Repeat([]byte{poison}, pageBytes)
	for i, owner := range t.owners() {
		pattern := poisoned
		switch {
		case owner != i:
			continue
		case i < len(inputs):
			pattern = inputs[i].Data
		case t.Func.Nest == ir.NestScatter: // the program copies the table there first
			pattern = inputs[0].Data
		}
		if err := repeat(d, t.Call.Buffers[i], pattern); err != nil {
			return err
		}
	}
	return nil
}

// pageBytes is about as much as can be moved to or from a GPU in the time that it takes to ask.
const pageBytes = 64 << 10

// repeat fills a span with a pattern, which only crosses to the device once.
func repeat(d Device, span program.Span, pattern []byte) error {
	done := min(len(pattern), span.Bytes)
	for d.Write(span.Offset, pattern[:done]); done < span.Bytes; done *= 2 {
		n := min(done, span.Bytes-done)
		if err := d.Copy(program.Span{Offset: span.Offset + done, Bytes: n}, program.Span{Offset: span.Offset, Bytes: n}); err != nil {
			return err
		}
	}
	return nil
}

// Clear returns an arena of some size to zeros, as it was before any trial.
func Clear(d Device, arenaBytes int) error {
	return repeat(d, program.Span{Bytes: arenaBytes}, make([]byte, pageBytes))
}

// Expect does the CPU's part of [Trial.Check] ahead of it. While a result is vacuous it tries other inputs, and adds those that help.
func (t *Trial) Expect() error {
	if t.rounds != nil {
		return nil
	}
	return ir.Try(func() {
		var rounds []round
		vacuous := math.MaxInt
		for attempt := 0; attempt < t.attempts() && vacuous > 0; attempt++ {
			inputs := t.inputs(attempt)
			more := append(rounds[:len(rounds):len(rounds)], round{inputs, takeSamples(newEvaluator(t.Func, inputs), t.Kernel.Schedule)})
			if left := len(t.coverage(more).Vacuous); left < vacuous {
				rounds, vacuous = more, left
			}
		}
		t.rounds = rounds
	})
}

// Coverage says how much a trial shows.
type Coverage struct {
	Compared, Elements int   // over all results
	Vacuous            []int // the results that would have passed had they been all zeros, although they follow from the inputs
}

func (t *Trial) coverage(rounds []round) (c Coverage) {
	for i, result := range t.Func.Results {
		c.Compared, c.Elements = c.Compared+len(rounds[0].want[i]), c.Elements+result.Size()
		isFlag := !result.DType.IsFloat() && result.Size() == 1 // it may well be zero
		tells := func(r round) bool {
			return slices.ContainsFunc(r.want[i], func(s sample) bool { return s.isTelling() || isFlag && s.isExact() })
		}
		upstream := t.Func.Upstream(nil, result)
		if slices.ContainsFunc(t.Func.Args(), func(arg *ir.Value) bool { return upstream[arg] }) && !slices.ContainsFunc(rounds, tells) {
			c.Vacuous = append(c.Vacuous, i)
		}
	}
	return c
}

// Check runs the kernel and compares its results. If an element is wrong, the error is a [*Mismatch].
func (t *Trial) Check(ctx context.Context, d Device) (Coverage, error) {
	if err := t.Expect(); err != nil {
		return Coverage{}, fmt.Errorf("%v: %w", t, err)
	}
	coverage := t.coverage(t.rounds)
	for _, r := range t.rounds {
		err := t.fill(d, r.inputs)
		if err == nil {
			err = d.Run(ctx, t.Call.Kernel, t.Call.Buffers)
		}
		if err != nil {
			return coverage, fmt.Errorf("%v: %w", t, err)
		}
		for i, samples := range r.want {
			if err := t.compare(ctx, d, i, samples); err != nil {
				return coverage, err
			}
		}
	}
	return coverage, nil
}

// compare reads the samples of a result, with one read for those that lie close together.
func (t *Trial) compare(ctx context.Context, d Device, result int, samples []sample) error {
	of := t.Func.Results[result].Type
	offset, size := t.Call.Buffers[len(t.Func.Args())+result].Offset, of.DType.Size()
	var first *Mismatch
	for rest := samples; len(rest) > 0; {
		n := 1
		for n < len(rest) && (rest[n].at-rest[n-1].at)*size <= pageBytes && (rest[n].at-rest[0].at)*size <= 64*pageBytes {
			n++
		}
		start := rest[0].at
		got := ir.NewTensor(ir.TypeOf(of.DType, rest[n-1].at+1-start))
		if err := d.Read(ctx, offset+start*size, got.Data); err != nil {
			return fmt.Errorf("%v: %w", t, err)
		}
		for _, s := range rest[:n] {
			if s.admits(got, s.at-start) {
				continue
			}
			if first == nil {
				first = t.mismatch(result, s, &ir.Tensor{Type: ir.TypeOf(of.DType), Data: got.Element(s.at - start)})
			}
			first.Wrong++
		}
		rest = rest[n:]
	}
	if first != nil {
		first.Compared = len(samples)
		return first
	}
	return nil
}

// Mismatch is the first wrong element that a trial found.
type Mismatch struct {
	Kernel          string // see [Trial.String]
	Result          int
	Type            ir.Type
	Element         []int
	Got, Want       string
	Wrong, Compared int // of that result's elements
}

func (t *Trial) mismatch(result int, want sample, got *ir.Tensor) *Mismatch {
	of := t.Func.Results[result].Type
	m := &Mismatch{Kernel: t.String(), Result: result, Type: of, Want: want.text(of.DType)}
	for axis, stride := range of.Shape.Strides() {
		m.Element = append(m.Element, want.at/stride%of.Shape[axis])
	}
	switch {
	case bytes.Count(got.Data, []byte{poison}) == len(got.Data) && of.DType.Size() > 1:
		m.Got = "left unwritten"
	case of.DType == ir.Bool:
		m.Got = fmt.Sprint(got.Data[0])
	default:
		m.Got = elementOf(got, 0).text(of.DType)
	}
	return m
}

const isWrong = " is wrong: "

func (m *Mismatch) Error() string {
	return m.Kernel + isWrong + fmt.Sprintf("element %v of its result %d, %v, is %s on the GPU and %s on the CPU (%d of %d compared elements differ)",
		ir.Shape(m.Element), m.Result, m.Type, m.Got, m.Want, m.Wrong, m.Compared)
}
