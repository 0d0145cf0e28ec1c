package passes

import (
	"cmp"
	"reflect"
	"slices"
	"sort"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// AddLength compiles short, which is a model at a shorter sequence length, and links it into the
// final IR and the program of the same model and job at its full length.
//
// Only the functions that touch data are taken. They are moved onto the program's state, their inputs
// and outputs lie in the program's, and their activations and temporaries over the program's. So a
// length costs its kernels and its constants, and no other memory.
func AddLength(final *ir.Module, p *program.Program, short *ir.Module, job Job) error {
	if len(p.Stages) > 0 {
		return badinput.Errorf("a pipeline takes one sequence length; leave out --lengths, or pipeline.stages")
	}
	job.Warn, job.After = nil, nil
	if g := final.Global(ir.Constant, capacity); g != nil {
		job.labelSlots = int(g.Literal().Float(0)) / job.Config.Replicas()
	}
	own, err := Run(short, job)
	if err != nil {
		return err
	}
	l := linker{final: final, program: p, short: short, own: own, globals: map[*ir.Global]*ir.Global{}, kernels: map[*ir.Func]int{}}
	if err := ir.Try(l.link); err != nil {
		return err
	}
	return final.Verify()
}

type linker struct {
	final, short *ir.Module
	program, own *program.Program
	length       program.Length

	globals map[*ir.Global]*ir.Global // from short's to final's
	kernels map[*ir.Func]int          // from short's to places in final's
	moves   []move                    // of short's state, in order
	shift   int                       // of all that follows its state
}

type move struct {
	from program.Span
	to   int
}

// isData reports whether globals with this role may change shape with the length.
func isData(role ir.Role) bool {
	return role == ir.Input || role == ir.Output || role == ir.Cotangent || role == ir.Activation
}

func (l *linker) link() {
	l.length.Positions = l.positions()
	stateEnd, activationsEnd := l.ends(l.program)
	ownStateEnd, ownActivationsEnd := l.ends(l.own)
	l.shift = stateEnd - ownStateEnd
	if ownActivationsEnd+l.shift > activationsEnd || !reflect.DeepEqual(l.own.Transitions, l.program.Transitions) {
		refuse("at a length of %d, the model is not a smaller copy of itself at full length; leave that length out", l.length.Positions)
	}
	l.program.ArenaBytes = max(l.program.ArenaBytes, l.own.ArenaBytes+l.shift)
	for _, t := range l.own.Tensors {
		l.place(t)
	}
	slices.SortFunc(l.moves, func(a, b move) int { return cmp.Compare(a.from.Offset, b.from.Offset) })
	for _, f := range l.short.Funcs {
		if slices.ContainsFunc(f.Values, func(v *ir.Value) bool { return v.Global != nil && isData(v.Global.Role) }) {
			l.take(f)
		}
	}
	l.program.Lengths = append(l.program.Lengths, l.length)
	slices.SortFunc(l.program.Lengths, func(a, b program.Length) int { return a.Positions - b.Positions })
}

// positions checks that the inputs differ from the program's in their second axis alone.
func (l *linker) positions() (positions int) {
	inputs, full := l.short.WithRole(ir.Input), l.final.WithRole(ir.Input) // with any twins last
	for i, g := range inputs {
		switch {
		case i >= len(full) || full[i].Name != g.Name:
			refuse("the shorter model has %v, which the full one lacks; give the same model", g)
		case g.Type.Equal(full[i].Type):
		case g.Rank() > 1 && g.Shape[1] < full[i].Shape[1] && cmp.Or(positions, g.Shape[1]) == g.Shape[1] && full[i].Shape.With(1, g.Shape[1]).Equal(g.Shape):
			positions = g.Shape[1]
		default:
			refuse("%v is %v at full length and %v at another; only the second axis may change, and only by shrinking", g, full[i].Type, g.Type)
		}
	}
	if positions == 0 || slices.ContainsFunc(l.program.Lengths, func(other program.Length) bool { return other.Positions == positions }) {
		refuse("a sequence length is given twice; give each once")
	}
	return positions
}

// ends finds where the state that the memory pass laid out ends, and where the activations do.
func (l *linker) ends(p *program.Program) (state, activations int) {
	for _, t := range p.Tensors {
		switch end := t.Offset + footprint(t.Bytes()); {
		case t.Offset > p.ArenaBytes || t.Role == ir.Constant && l.isTwin(t.Name):
		case !t.Transient:
			state = max(state, end)
		case t.Role == ir.Activation:
			activations = max(activations, end)
		}
	}
	return state, max(state, activations)
}

func (l *linker) isTwin(name string) bool {
	return slices.ContainsFunc(l.program.Lengths, func(other program.Length) bool { return strings.HasSuffix(name, other.Twin("")) })
}

// place finds room for one of short's globals.
func (l *linker) place(t program.Tensor) {
	g, full, place := l.short.Global(t.Role, t.Name), l.final.Global(t.Role, t.Name), l.program.Tensor(t.Role, t.Name)
	from := program.Span{Offset: t.Offset, Bytes: t.Bytes()}
	switch {
	case t.Transient:
		t.Offset += l.shift
	case isData(t.Role) && place != nil && !place.Transient && t.Bytes() <= place.Bytes():
		t.Offset = place.Offset
	case place != nil && t.Type.Equal(place.Type) && t.Group == place.Group && (t.Role != ir.Constant || g.Literal().Equal(full.Literal())):
		l.globals[g], l.moves = full, append(l.moves, move{from, place.Offset})
		return
	case t.Role == ir.Constant:
		t.Name, t.Offset = l.length.Twin(t.Name), footprint(l.program.ArenaBytes)
		l.program.Tensors, l.program.ArenaBytes = append(l.program.Tensors, t), t.Offset+footprint(t.Bytes())
	default:
		refuse("%v is %v at a length of %d, and not at full length; the lengths of one run must share all their state", g, g.Type, l.length.Positions)
	}
	if isData(t.Role) && t.Role != ir.Activation {
		l.length.Tensors = append(l.length.Tensors, t)
	}
	if !t.Transient {
		l.moves = append(l.moves, move{from, t.Offset})
	}
	twin := *g
	twin.Name = l.length.Twin(g.Name)
	l.globals[g] = l.final.Add(&twin)
}

// take adds one of short's functions, its routine and its kernels.
func (l *linker) take(f *ir.Func) {
	routine := *l.own.Routine(f.Name)
	l.length.Routines = append(l.length.Routines, f.Name)
	f.Name, routine.Name = l.length.Twin(f.Name), l.length.Twin(f.Name)
	for _, v := range f.Values {
		v.Global = l.globals[v.Global]
	}
	for i := range routine.Instrs {
		in := &routine.Instrs[i]
		if in.Op == program.Launch {
			in.Kernel = l.kernel(l.short.Kernels[in.Kernel])
		}
		for j, span := range in.Buffers {
			in.Buffers[j].Offset = l.moved(span.Offset)
		}
	}
	l.final.Funcs, l.program.Routines = append(l.final.Funcs, f), append(l.program.Routines, routine)
}

func (l *linker) kernel(k *ir.Func) int {
	if _, taken := l.kernels[k]; !taken {
		k.Name, l.kernels[k] = l.length.Twin(k.Name), len(l.final.Kernels)
		l.final.Kernels = append(l.final.Kernels, k)
	}
	return l.kernels[k]
}

func (l *linker) moved(offset int) int {
	i := sort.Search(len(l.moves), func(i int) bool { return l.moves[i].from.Offset+l.moves[i].from.Bytes > offset })
	switch {
	case i < len(l.moves) && l.moves[i].from.Offset <= offset:
		return l.moves[i].to + offset - l.moves[i].from.Offset
	case offset > l.own.ArenaBytes: // in another arena, which no length changes
		return offset
	}
	return offset + l.shift
}
