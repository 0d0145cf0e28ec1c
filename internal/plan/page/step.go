package page

import (
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/plan/simulate"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// maxEvents is the most instructions of a stage whose times a page holds. The middle of a longer step is left out.
const maxEvents = 200_000

// stage is a steady step of one rank of a stage.
type stage struct {
	Arena    int            `json:"arena"`
	State    map[string]int `json:"state"` // bytes that are always in use, by role
	Routines []*routine     `json:"routines"`
	Runs     []run          `json:"runs"`
	Omitted  int            `json:"omitted"` // runs
}

type routine struct {
	Name   string  `json:"name"`
	Instrs []instr `json:"instrs"`

	takes, leaves map[*ir.Global]bool // the activations that it loads, and stores
}

type instr struct {
	Op      collective.Kind `json:"op"`
	Kernel  int             `json:"kernel"`
	Scope   string          `json:"scope,omitempty"`
	Group   string          `json:"group,omitempty"`
	DType   ir.DType        `json:"dtype,omitempty"`
	Bytes   int             `json:"bytes,omitempty"`
	Members []member        `json:"members,omitempty"`
	Live    [uses]int       `json:"live"`
}

// member is a parameter in a bucket.
type member struct {
	Name  string `json:"name"`
	Shape string `json:"shape"`
	Bytes int    `json:"bytes"`
}

// run is one call of a routine.
type run struct {
	Routine int       `json:"routine"`
	Held    int       `json:"held"`  // bytes of other micro-batches' activations
	Times   []float32 `json:"times"` // the begin and the end of each instruction
}

func (p *Page) stages() (stages []*stage, err error) {
	times := make([]map[*program.Instr][]float32, len(p.Program.Parts())) // of each time that it runs
	for i := range times {
		times[i] = map[*program.Instr][]float32{}
	}
	last := 0.0
	p.Cluster.Record = func(stage int, _ string, in *program.Instr, begin, end float64) {
		times[stage][in], last = append(times[stage][in], float32(begin), float32(end)), max(last, end)
	}
	step, _, err := p.Cluster.Step(p.Program)
	if err != nil {
		return nil, err
	}
	pace := float32(min(step/last, 1)) // ranks that share a core run faster while others idle
	for i, part := range p.Program.Parts() {
		called, err := runtime.StepRoutines(part)
		if err != nil {
			return nil, err
		}
		s := &stage{Arena: part.ArenaBytes, State: map[string]int{}}
		for _, t := range part.Tensors {
			if t.Role != ir.Activation && !t.Transient && t.Offset < part.ArenaBytes {
				s.State[t.Role.String()] += t.Bytes()
			}
		}
		for _, r := range called {
			at := slices.IndexFunc(s.Routines, func(known *routine) bool { return known.Name == r.Name })
			if at < 0 {
				at, s.Routines = len(s.Routines), append(s.Routines, p.describe(part, p.Final.Parts()[i], r))
			}
			s.Runs = append(s.Runs, run{Routine: at, Times: timesOf(r, times[i], pace)})
		}
		s.hold()
		stages = append(stages, s)
	}
	return stages, nil
}

// hold finds what each run holds for others. An activation lasts from its store until the last routine that loads it.
func (s *stage) hold() {
	lastUser, copies, held := map[*ir.Global]*routine{}, map[*ir.Global]int{}, 0
	for _, r := range s.Routines {
		for g := range r.takes {
			lastUser[g] = r
		}
	}
	for i, run := range s.Runs {
		r := s.Routines[run.Routine]
		s.Runs[i].Held = held
		for g := range r.takes {
			if copies[g] > 0 && !r.leaves[g] {
				if s.Runs[i].Held -= g.Bytes(); lastUser[g] == r {
					copies[g], held = copies[g]-1, held-g.Bytes()
				}
			}
		}
		for g := range r.leaves {
			if lastUser[g] != nil && lastUser[g] != r {
				copies[g], held = copies[g]+1, held+g.Bytes()
			}
		}
	}
}

// timesOf takes the next time of each of a routine's instructions. One that takes none has zeros.
func timesOf(r *program.Routine, recorded map[*program.Instr][]float32, pace float32) []float32 {
	times := make([]float32, 2*len(r.Instrs))
	for i := range r.Instrs {
		if next := recorded[&r.Instrs[i]]; len(next) > 0 {
			times[2*i], times[2*i+1], recorded[&r.Instrs[i]] = pace*next[0], pace*next[1], next[2:]
		}
	}
	return times
}

func (s *stage) thin() {
	first, last := 0, len(s.Runs)
	for events := 0; first < last-1 && events < maxEvents; first, last = first+1, last-1 {
		events += (len(s.Runs[first].Times) + len(s.Runs[last-1].Times)) / 2
	}
	if last-first > 1 {
		s.Runs, s.Omitted = slices.Delete(s.Runs, first, last), last-first
	}
}

func (p *Page) describe(part *program.Program, m *ir.Module, r *program.Routine) *routine {
	f := m.Func(r.Name)
	out := &routine{Name: r.Name, Instrs: []instr{}, takes: map[*ir.Global]bool{}, leaves: map[*ir.Global]bool{}}
	for _, v := range f.Values {
		if v.Op == ir.OpLoad && v.Global.Role == ir.Activation {
			out.takes[v.Global] = true
		} else if v.Op == ir.OpStore && v.Global.Role == ir.Activation {
			out.leaves[v.Global] = true
		}
	}
	starts, live := simulate.Collectives(f), p.liveBytes(part, f, r)
	for i, in := range r.Instrs {
		next := instr{Op: collective.KindOf(in.Op), Kernel: in.Kernel, Scope: in.Scope, Live: live[i]}
		if in.Op.IsCollective() {
			next.Group, next.DType, next.Bytes = in.Group, in.DType, in.Payload()
			blocks, gathered := in.Operands()
			if in.Op == ir.OpAllGather {
				blocks = gathered
			}
			for j, name := range starts[in.Ticket].Params {
				next.Members = append(next.Members, member{name, m.Global(ir.Param, name).WholeType().Shape.String(), blocks[j].Bytes})
			}
		}
		out.Instrs = append(out.Instrs, next)
	}
	return out
}
