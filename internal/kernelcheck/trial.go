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

	patterns []*ir.Tensor // see [Trial.inputs]
	want     [][]sample   // of each result, in the order of its elements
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
			if id := fmt.Sprint(k.Name, t.owners()); !listed[id] && !k.Host && k.Tasks > 0 {
				listed[id], trials = true, append(trials, t)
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

// String names the kernel and the module that it came from.
func (t *Trial) String() string {
	scope := t.Call.Scope
	if named := slices.IndexFunc(t.Func.Values, func(v *ir.Value) bool { return v.Scope != "" }); scope == "" && named >= 0 {
		scope = t.Func.Values[named].Scope
	}
	if scope == "" {
		return "kernel " + t.Kernel.Name
	}
	return fmt.Sprintf("kernel %s of module %q", t.Kernel.Name, scope)
}

// poison is a NaN or a huge number in every type, and is no bool.
const poison = 0x7f

// Fill writes the kernel's inputs, and poisons its results unless they lie over those.
func (t *Trial) Fill(d Device) error {
	var inputs []*ir.Tensor
	if err := ir.Try(func() { inputs = t.inputs() }); err != nil {
		return err
	}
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

// Expect does the CPU's part of [Trial.Check] ahead of it.
func (t *Trial) Expect() error {
	if t.want != nil {
		return nil
	}
	return ir.Try(func() { t.want = takeSamples(newEvaluator(t.Func, t.inputs()), t.Kernel.Schedule) })
}

// Coverage says how much a trial shows.
type Coverage struct {
	Compared, Elements int   // over all results
	Vacuous            []int // the results that would have passed had they been all zeros, although they follow from the inputs
}

// Check runs the kernel and compares its results. If an element is wrong, the error is a [*Mismatch].
func (t *Trial) Check(ctx context.Context, d Device) (Coverage, error) {
	err := t.Expect()
	if err == nil {
		err = t.Fill(d)
	}
	if err == nil {
		err = d.Run(ctx, t.Call.Kernel, t.Call.Buffers)
	}
	if err != nil {
		return Coverage{}, fmt.Errorf("%v: %w", t, err)
	}
	for i := range t.want {
		if err := t.compare(ctx, d, i); err != nil {
			return t.coverage(), err
		}
	}
	return t.coverage(), nil
}

func (t *Trial) coverage() (c Coverage) {
	for i, result := range t.Func.Results {
		c.Compared, c.Elements = c.Compared+len(t.want[i]), c.Elements+result.Size()
		upstream := t.Func.Upstream(nil, result)
		varies := slices.ContainsFunc(t.Func.Args(), func(arg *ir.Value) bool { return upstream[arg] })
		isFlag := !result.DType.IsFloat() && result.Size() == 1 && t.want[i][0].isExact() // it may well be zero
		if varies && !isFlag && !slices.ContainsFunc(t.want[i], func(s sample) bool { return s.isTelling() }) {
			c.Vacuous = append(c.Vacuous, i)
		}
	}
	return c
}

// compare reads the samples of a result, with one read for those that lie close together.
func (t *Trial) compare(ctx context.Context, d Device, result int) error {
	samples, of := t.want[result], t.Func.Results[result].Type
	offset, size := t.Call.Buffers[len(t.patterns)+result].Offset, of.DType.Size()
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
	m := &Mismatch{Kernel: t.String(), Result: result, Type: of, Want: want.text(of.DType), Compared: len(t.want[result])}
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

func (m *Mismatch) Error() string {
	return fmt.Sprintf("%s is wrong: element %v of its result %d, %v, is %s on the GPU and %s on the CPU (%d of %d compared elements differ)",
		m.Kernel, ir.Shape(m.Element), m.Result, m.Type, m.Got, m.Want, m.Wrong, m.Compared)
}
