// Package simulate estimates how long a step takes, by following its instructions on a model of a cluster.
//
// One rank stands for each stage. It runs its kernels one after another at a fixed rate, and stops at a
// wait until that collective has ended. A collective begins when every stage in its group has started it,
// and the group's last one has ended. So overlap and a pipeline's bubble follow from the real schedule.
package simulate

import (
	"errors"
	"math/bits"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// Model is the machines, and how many more of them there are than the program was compiled for.
type Model struct {
	FLOPS, Bandwidth, Latency float64
	Scale                     int // multiplies the replicas

	// Record, if not nil, hears of each kernel and collective. The instruction is one of the routine's.
	Record func(stage int, routine string, in *program.Instr, begin, end float64)
}

// Step gives the seconds of a steady step, and those in which the busiest stage computes.
func (m Model) Step(whole *program.Program) (step, compute float64, err error) {
	s := &simulation{Model: m, lines: map[lineKey]*line{}}
	for i, part := range whole.Parts() {
		routines, err := runtime.StepRoutines(part)
		if err != nil {
			return 0, 0, err
		}
		s.stages = append(s.stages, &stage{Program: part, index: i, routines: routines, started: map[string]int{}, tickets: map[int]*transfer{}})
	}
	for moved := true; moved; {
		moved = false
		for _, st := range s.stages {
			for len(st.routines) > 0 && s.advance(st) {
				moved = true
			}
		}
	}
	for _, st := range s.stages {
		if len(st.routines) > 0 {
			return 0, 0, errors.New("the stages wait for one another for ever")
		}
		step, compute = max(step, st.now), max(compute, st.busy)
	}
	return step, compute, nil
}

type simulation struct {
	Model
	stages []*stage
	lines  map[lineKey]*line
}

type stage struct {
	*program.Program
	index     int
	routines  []*program.Routine // those still to run
	next      int                // in the first of them
	now, busy float64
	started   map[string]int // collectives, by group
	tickets   map[int]*transfer
}

// line carries the collectives of one group, one at a time.
type line struct {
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
	}
	switch in := &routine.Instrs[st.next]; {
	case in.Op == ir.OpCall:
		seconds := float64(st.Kernels[in.Kernel].Work) / s.FLOPS
		s.record(start{st.index, routine.Name, in}, st.now, st.now+seconds)
		st.now, st.busy = st.now+seconds, st.busy+seconds
	case in.Op.IsCollective():
		st.tickets[in.Ticket] = s.join(st, start{st.index, routine.Name, in})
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

func (s *simulation) join(st *stage, in start) *transfer {
	stages, key := len(st.Mesh.StagesOf(in.Group)), lineKey{in.Group, -1}
	if stages == 0 {
		stages, key.stage = 1, st.index
	}
	if s.lines[key] == nil {
		s.lines[key] = &line{transfers: map[int]*transfer{}}
	}
	l, number := s.lines[key], st.started[in.Group]
	st.started[in.Group]++
	if l.transfers[number] == nil {
		l.transfers[number] = &transfer{absent: stages}
	}
	t := l.transfers[number]
	t.absent, t.begin, t.starts = t.absent-1, max(t.begin, st.now, l.free), append(t.starts, in)
	if t.absent == 0 {
		t.end = t.begin + s.seconds(in.Instr, s.size(&st.Mesh, in.Group))
		l.free = t.end
		delete(l.transfers, number)
		for _, in := range t.starts {
			s.record(in, t.begin, t.end)
		}
	}
	return t
}

func (s *simulation) record(in start, begin, end float64) {
	if s.Record != nil {
		s.Record(in.stage, in.routine, in.Instr, begin, end)
	}
}

// size is that of a group once the replicas have been multiplied. A node and a pipeline stay as they are.
func (m Model) size(mesh *ir.Mesh, group string) int {
	grows := ir.DataAxis
	if mesh.Extent(ir.NodeAxis) > 1 {
		grows = ir.NodeAxis
	}
	if g, _ := mesh.Group(group); group == ir.World || slices.Contains(g.Axes, grows) {
		return mesh.Size(group) * m.Scale
	}
	return mesh.Size(group)
}

// seconds is the cost of the best known algorithms: the latency of a tree, and the bytes of a ring.
func (m Model) seconds(in *program.Instr, ranks int) float64 {
	whole := float64(in.Payload()) / m.Bandwidth
	pass := float64(bits.Len(uint(ranks-1)))*m.Latency + whole*float64(ranks-1)/float64(ranks)
	switch in.Op {
	case ir.OpSend, ir.OpRecv, ir.OpShift:
		return m.Latency + whole
	case ir.OpReduceScatter, ir.OpAllGather:
		return pass
	}
	return 2 * pass // it scatters, then gathers
}
