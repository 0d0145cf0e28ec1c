// Package simulate estimates how long a step takes, by following its instructions on a model of a cluster.
//
// One rank stands for each stage. It runs its kernels one after another, and stops at a
// wait until that collective has ended. A collective begins when every stage in its group has started it,
// and the group's last one has ended. So overlap and a pipeline's bubble follow from the real schedule.
package simulate

import (
	"errors"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// Step gives the seconds of a steady step, and those in which the busiest stage computes.
func (m Model) Step(whole *program.Program) (step, compute float64, err error) {
	s := &simulation{Model: m, lines: map[lineKey]*line{}}
	for i, part := range whole.Parts() {
		routines, err := Routines(part)
		if err != nil {
			return 0, 0, err
		}
		s.stages = append(s.stages, &stage{Program: part, index: i, routines: routines, costs: map[*program.Routine][]cost{}, tickets: map[int]*transfer{}})
	}
	for moved := true; moved; {
		moved = false
		for _, st := range s.stages {
			for len(st.routines) > 0 && s.advance(st) {
				moved = true
			}
		}
	}
	working := 0.0
	for _, st := range s.stages {
		if len(st.routines) > 0 {
			return 0, 0, errors.New("the stages wait for one another for ever")
		}
		step, compute, working = max(step, st.now), max(compute, st.computing), working+st.working/float64(len(s.stages))
	}
	step = m.Elapsed(working, step-working)
	return step, min(compute, step), nil
}

// Routines lists what a part runs in a steady step. The step of a program that cannot train is an evaluation.
func Routines(part *program.Program) ([]*program.Routine, error) {
	if slices.ContainsFunc(part.Transitions, func(t program.Transition) bool { return t.Call == program.Update }) {
		return runtime.StepRoutines(part)
	}
	var names []string
	if i := slices.IndexFunc(part.Transitions, func(t program.Transition) bool { return t.Call == program.Evaluate }); i >= 0 {
		names = part.Transitions[i].Run
	}
	for _, schedule := range part.Schedules {
		if schedule.Name == string(program.EvalBatch) {
			names = slices.Collect(schedule.Calls())
		}
	}
	routines := make([]*program.Routine, len(names))
	for i, name := range names {
		routines[i] = part.Routine(name)
	}
	return routines, nil
}

// Collectives lists those that a function of the final IR starts, by their tickets in its routine.
func Collectives(f *ir.Func) []*ir.Value {
	return slices.DeleteFunc(slices.Clone(f.Values), func(v *ir.Value) bool { return v.Op.Class() != ir.Collective })
}

type simulation struct {
	Model
	stages []*stage
	lines  map[lineKey]*line
}

type stage struct {
	*program.Program
	index    int
	routines []*program.Routine // those still to run
	next     int                // in the first of them
	running  []cost             // of its instructions
	costs    map[*program.Routine][]cost
	tickets  map[int]*transfer

	now, computing float64
	working        float64 // computing, or moving the bytes of a collective
}

// cost is what is known of an instruction before it runs.
type cost struct {
	Cost
	line *line // of a collective
}

// line carries the collectives of one group, one at a time.
type line struct {
	stages    int               // that take part
	started   []int             // collectives, by stage
	transfers map[int]*transfer // those that some stage has yet to start, by number
	free      float64
}

type lineKey struct {
	group string
	stage int // -1 if the group has ranks of several
}

type transfer struct {
	absent     int // stages
	begin, end float64
	starts     []start
}

type start struct {
	stage   int
	routine string
	*program.Instr
}

// advance runs a stage's next instruction, unless it must wait for another stage to get further.
func (s *simulation) advance(st *stage) bool {
	routine := st.routines[0]
	if st.next == len(routine.Instrs) {
		st.routines, st.next = st.routines[1:], 0
		return true
	} else if st.next == 0 {
		st.running = s.costsOf(st, routine)
	}
	in, c := &routine.Instrs[st.next], st.running[st.next]
	st.now, st.working = st.now+c.Work, st.working+c.Work
	switch {
	case in.Op == ir.OpCall:
		s.record(start{st.index, routine.Name, in}, st.now-c.Work, st.now)
		st.computing += c.Work
	case c.line != nil:
		st.tickets[in.Ticket] = s.join(st, start{st.index, routine.Name, in}, c)
	case in.Op.IsTransfer(): // the model has no link to the host
		st.tickets[in.Ticket] = &transfer{}
	case in.Op == ir.OpWait:
		t := st.tickets[in.Ticket]
		if t.absent > 0 {
			return false
		}
		st.now = max(st.now, t.end)
	}
	st.next++
	return true
}

func (s *simulation) costsOf(st *stage, r *program.Routine) []cost {
	if st.costs[r] == nil {
		spreads := map[string]Spread{}
		st.costs[r] = make([]cost, len(r.Instrs))
		for i := range r.Instrs {
			switch in := &r.Instrs[i]; {
			case in.Op == ir.OpCall:
				st.costs[r][i].Work = s.Kernel(st.Program, in)
			case in.Op.IsCollective():
				if _, known := spreads[in.Group]; !known {
					spreads[in.Group] = s.SpreadOf(&st.Mesh, in.Group)
				}
				st.costs[r][i] = cost{s.Collective(in.Op, 1, float64(in.Payload()), spreads[in.Group]), s.lineOf(st, in.Group)}
			}
		}
	}
	return st.costs[r]
}

func (s *simulation) lineOf(st *stage, group string) *line {
	stages, key := len(st.Mesh.StagesOf(group)), lineKey{group, -1}
	if stages == 0 {
		stages, key.stage = 1, st.index
	}
	if s.lines[key] == nil {
		s.lines[key] = &line{stages: stages, started: make([]int, len(s.stages)), transfers: map[int]*transfer{}}
	}
	return s.lines[key]
}

func (s *simulation) join(st *stage, in start, c cost) *transfer {
	l := c.line
	number := l.started[st.index]
	l.started[st.index]++
	t := l.transfers[number]
	if t == nil {
		t = &transfer{absent: l.stages}
		l.transfers[number] = t
	}
	t.absent, t.begin, t.starts = t.absent-1, max(t.begin, st.now, l.free), append(t.starts, in)
	if t.absent == 0 {
		t.end = t.begin + c.Flight
		l.free = t.end
		delete(l.transfers, number)
		for _, in := range t.starts {
			s.record(in, t.begin-c.Work, t.end)
		}
	}
	return t
}

func (s *simulation) record(in start, begin, end float64) {
	if s.Record != nil {
		s.Record(in.stage, in.routine, in.Instr, begin, end)
	}
}
