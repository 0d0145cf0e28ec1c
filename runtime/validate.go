package runtime

import (
	"errors"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Limits on a program. They keep sizes far from overflow.
const (
	maxBytes = 1 << 46
	maxCount = 1 << 20 // of ranks, of samples in a micro-batch, and of micro-batches in a step
)

// Validate checks that a program agrees with itself and with its final IR, so that running it stays
// inside the arena and cannot hang. Kernels trust their buffers, and a program may come from a file.
func Validate(p *program.Program, final *ir.Module) error {
	s := &p.Settings
	if n := []int{s.Ranks, s.MicroBatch, s.Accumulation}; slices.Min(n) < 1 || slices.Max(n) > maxCount {
		return fmt.Errorf("ranks, micro-batch and accumulation are %v; each must be from 1 to %d", n, maxCount)
	}
	if err := s.Check(); err != nil {
		return err
	}
	if n := len(p.Stages); n != s.Stages || n != len(final.Stages) || s.Ranks%max(n, 1) != 0 || slices.Contains(p.Stages, nil) {
		return fmt.Errorf("%d ranks, %d stages, and %d in the IR, do not make a pipeline", s.Ranks, n, len(final.Stages))
	}
	if err := p.Mesh.Check(); err != nil {
		return err
	} else if p.Mesh.Ranks() != s.Ranks || p.Mesh.Extent(ir.PipelineAxis) != max(s.Stages, 1) {
		return fmt.Errorf("the mesh %v does not hold %d ranks in %d stages", p.Mesh.Axes, s.Ranks, max(s.Stages, 1))
	} else if split := p.Mesh.Extent(ir.SequenceAxis) * p.Mesh.Extent(ir.TensorAxis); split != max(s.SplitRanks, 1) {
		return fmt.Errorf("the mesh %v does not give a replica's stage %d ranks", p.Mesh.Axes, max(s.SplitRanks, 1))
	}
	for stage, part := range p.Parts() {
		sameSchedule := func(t program.PipelineSchedule, s ir.Schedule) bool { return t.String() == s.String() }
		if !slices.EqualFunc(part.Schedules, final.Parts()[stage].Schedules, sameSchedule) {
			return fmt.Errorf("the schedules of stage %d are not the schedules that the IR proves", stage)
		}
		if err := validatePart(part, stage, &ir.Module{Globals: final.Parts()[stage].Globals, Kernels: final.Kernels}); err != nil {
			return err
		}
	}
	return nil
}

func validatePart(p *program.Program, stage int, final *ir.Module) error {
	if p.ArenaBytes < 0 || p.ArenaBytes > maxBytes {
		return fmt.Errorf("the arena has %d bytes; the limit is %d", p.ArenaBytes, maxBytes)
	}
	if err := validateCommon(p); err != nil {
		return err
	}
	if err := validateSchedules(p); err != nil {
		return err
	}
	v := validator{program: p, stage: stage}
	for _, check := range []func(*ir.Module) error{v.tensors, v.kernels, v.entries} {
		if err := check(final); err != nil {
			return err
		}
	}
	defined := map[[2]string]bool{}
	for _, r := range p.Routines {
		if defined[[2]string{r.Name, r.Entry}] {
			return fmt.Errorf("routine %q is defined twice", r.Name)
		}
		defined[[2]string{r.Name, r.Entry}] = true
		for _, a := range r.Agree {
			if v.placed[Key{ir.Control, a.Control}] == nil {
				return fmt.Errorf("routine %q compares control %q, which does not exist", r.Name, a.Control)
			}
		}
		if err := v.routine(r); err != nil {
			return fmt.Errorf("routine %q: %w", r.Name, err)
		}
	}
	for _, t := range p.Transitions {
		if i := slices.IndexFunc(t.Run, func(name string) bool { return p.Routine(name) == nil }); i >= 0 {
			return fmt.Errorf("call %q runs routine %q, which does not exist", t.Call, t.Run[i])
		}
	}
	for _, hook := range p.Hooks {
		if p.Routine(hook.Routine) == nil {
			return fmt.Errorf("a hook runs routine %q, which does not exist", hook.Routine)
		}
	}
	if err := validateGPU(p); err != nil {
		return err
	}
	_, err := StepCost(p)
	return err
}

func validateCommon(p *program.Program) error {
	switch n := p.CommonBytes; {
	case n < 0 || n > p.ArenaBytes || n%program.Alignment != 0:
		return fmt.Errorf("%d bytes of common state are not aligned, or not inside the arena of %d", n, p.ArenaBytes)
	case n > 0 && p.Settings.Stages > 0:
		return errors.New("the stages of a pipeline have no common state")
	}
	return nil
}

func validateSchedules(p *program.Program) error {
	for _, t := range p.Schedules {
		for _, loop := range t.Loops {
			if slices.ContainsFunc(loop.Funcs, func(name string) bool { return p.Routine(name) == nil }) {
				return fmt.Errorf("schedule %q runs a routine that does not exist", t.Name)
			}
		}
		if p.Mesh.Size(program.Pipeline) != p.Settings.Stages {
			return fmt.Errorf("a stage needs the group %q", program.Pipeline)
		}
	}
	for s := &p.Slots; s != nil && (p.Schedules != nil || *s != program.Slots{}); s = s.Fewer {
		if s.Count < 1 || s.Count > maxCount || s.Offset < 0 || s.Bytes < 0 || s.Bytes > (p.ArenaBytes-s.Offset)/s.Count {
			return fmt.Errorf("slots %+v are not inside the arena of %d: there are %d", s.Span, p.ArenaBytes, s.Count)
		}
	}
	return nil
}

type validator struct {
	program    *program.Program
	stage      int
	placed     map[Key]*program.Tensor
	signatures [][]int // for each kernel, the size of each buffer
	args       []int   // and how many of those are its arguments
	slots      int     // that the routine under check runs in
}

func (v *validator) span(s program.Span) error {
	if s.OnHost() {
		return v.hostSpan(s)
	}
	last := s
	if v.slots > 1 {
		last = v.program.Slots.Last(s)
	}
	if s.Offset < 0 || s.Bytes < 0 || s.Bytes > v.program.ArenaBytes-last.Offset {
		return fmt.Errorf("%d bytes at %d are not inside the arena of %d", s.Bytes, s.Offset, v.program.ArenaBytes)
	}
	if s.Offset%program.Alignment != 0 {
		return fmt.Errorf("offset %d is not a multiple of %d", s.Offset, program.Alignment)
	}
	return nil
}

func (v *validator) tensors(final *ir.Module) error {
	unplaced := map[Key]*ir.Global{}
	for _, g := range final.Globals {
		if g.Entry == "" {
			unplaced[Key{g.Role, g.Name}] = g
		}
	}
	v.placed = map[Key]*program.Tensor{}
	for i, t := range v.program.Tensors {
		v.placed[Key{t.Role, t.Name}] = &v.program.Tensors[i]
	}
	for _, t := range v.program.Tensors {
		key := Key{t.Role, t.Name}
		if g := unplaced[key]; g == nil || !g.Type.Equal(t.Type) || !g.Sharding.Matches(t.Sharding) {
			return fmt.Errorf("%v is placed twice, or the IR does not declare it as %v", key, t.Type)
		}
		delete(unplaced, key)
		if err := v.program.Mesh.CheckSharding(t.Sharding, t.Shape); err != nil {
			return fmt.Errorf("%v: %w", key, err)
		}
		if t.Scaled && !v.hasFactor(t) {
			return fmt.Errorf("%v is scaled, and has no factor", key)
		}
		if t.Role == ir.Control && t.Size() == 0 {
			return fmt.Errorf("%v is empty", key)
		}
		if err := v.span(program.Span{Offset: t.Offset, Bytes: t.Bytes()}); err != nil {
			return fmt.Errorf("%v: %w", key, err)
		}
	}
	return nil
}

func (v *validator) hasFactor(t program.Tensor) bool {
	factor := v.placed[Key{ir.Scaling, ir.FactorName(t.Role, t.Name)}]
	return factor != nil && factor.Size() == 1 && t.DType.IsFloat()
}

func (v *validator) kernels(final *ir.Module) error {
	definitions := map[string]*ir.Func{}
	for _, f := range final.Kernels {
		definitions[f.Name] = f
	}
	for _, k := range v.program.Kernels {
		f := definitions[k.Name]
		if f == nil {
			return fmt.Errorf("the IR does not define kernel %q", k.Name)
		}
		if n := []int{k.Tasks, k.Scratch}; slices.Min(n) < 0 || slices.Max(n) > maxBytes {
			return fmt.Errorf("kernel %q has %d tasks and %d bytes of scratch", k.Name, k.Tasks, k.Scratch)
		}
		var sizes []int
		for _, value := range slices.Concat(f.Args(), f.Results) {
			sizes = append(sizes, value.Bytes())
		}
		if err := k.CheckTensorMaps(sizes); err != nil {
			return fmt.Errorf("kernel %q: %w", k.Name, err)
		}
		v.signatures, v.args = append(v.signatures, sizes), append(v.args, len(f.Args()))
	}
	return nil
}

func (v *validator) routine(r program.Routine) error {
	inFlight := map[int]bool{}
	v.slots = slotsOf(v.program, r.Name)
	for i, in := range r.Instrs {
		err := v.instr(in, inFlight)
		if err == nil {
			err = v.spaces(in)
		}
		if err != nil {
			return fmt.Errorf("instruction %d: %w", i, err)
		}
	}
	if len(inFlight) > 0 {
		return errors.New("a collective has no wait")
	}
	return nil
}

func (v *validator) instr(in program.Instr, inFlight map[int]bool) error {
	var sizes []int
	for _, s := range in.Buffers {
		if err := v.span(s); err != nil {
			return err
		}
		sizes = append(sizes, s.Bytes)
	}
	switch in.Op {
	case ir.OpCall:
		if in.Kernel < 0 || in.Kernel >= len(v.signatures) {
			return fmt.Errorf("there is no kernel %d", in.Kernel)
		}
		if want := v.signatures[in.Kernel]; !slices.Equal(sizes, want) {
			return fmt.Errorf("kernel %q takes buffers of %v bytes, and is given %v", v.program.Kernels[in.Kernel].Name, want, sizes)
		}
		if in.Args != 0 && in.Args != v.args[in.Kernel] {
			return fmt.Errorf("kernel %q has %d arguments, not %d", v.program.Kernels[in.Kernel].Name, v.args[in.Kernel], in.Args)
		}
	case ir.OpCopy:
		if len(sizes) != 2 || sizes[0] != sizes[1] {
			return fmt.Errorf("a copy needs two buffers of one size, and is given %v", sizes)
		}
	case ir.OpWait:
		if !inFlight[in.Ticket] {
			return fmt.Errorf("no collective has ticket %d", in.Ticket)
		}
		delete(inFlight, in.Ticket)
	default:
		if inFlight[in.Ticket] {
			return fmt.Errorf("ticket %d is in use", in.Ticket)
		}
		if inFlight[in.Ticket] = true; in.Op.IsTransfer() {
			return validateTransfer(sizes)
		}
		return v.collective(in, sizes)
	}
	return nil
}

func (v *validator) collective(in program.Instr, sizes []int) error {
	size, stages := v.program.Mesh.Size(in.Group), v.program.Mesh.StagesOf(in.Group)
	switch {
	case !in.Op.IsCollective():
		return fmt.Errorf("%q is no instruction", in.Op)
	case (in.Op == ir.OpSend || in.Op == ir.OpRecv) && size != 2:
		return fmt.Errorf("%s needs a group of two, and %q is not one", in.Op, in.Group)
	case size == 0 || in.Group == "" || stages != nil && !slices.Contains(stages, v.stage):
		return fmt.Errorf("there is no group %q", in.Group)
	case in.Op == ir.OpRaggedAllToAll:
		if len(sizes) != 4 || in.DType == ir.Void || in.RowBytes <= 0 || sizes[1] != size*ir.I32.Size() || sizes[2] != sizes[1] {
			return fmt.Errorf("buffers of %v bytes are not rows of %d bytes and their counts for %d ranks", sizes, in.RowBytes, size)
		}
		return nil
	case in.DType == ir.Void || slices.ContainsFunc(sizes, func(n int) bool { return n%in.DType.Size() != 0 }):
		return fmt.Errorf("buffers of %v bytes cannot hold %v", sizes, in.DType)
	}
	wholes, shards := in.Operands()
	if in.Op == ir.OpAllGather {
		wholes, shards = shards, wholes
	}
	fits := func(whole, shard program.Span) bool {
		return shard.Bytes >= (whole.Bytes+size-1)/size && (in.Op != ir.OpShift && in.Op != ir.OpAllToAll || shard.Bytes == whole.Bytes)
	}
	if shards != nil && !slices.EqualFunc(wholes, shards, fits) {
		return fmt.Errorf("buffers of %v bytes are not tensors and their shards among %d ranks", sizes, size)
	}
	return nil
}
