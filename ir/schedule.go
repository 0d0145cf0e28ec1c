package ir

import (
	"fmt"
	"iter"
	"slices"
)

// Schedule is the order in which one stage of a pipeline calls its functions. The n-th call of a
// function is for micro-batch n. All stages run their schedules of one name at the same time.
type Schedule struct {
	Name  string `json:"name"`
	Loops []Loop `json:"loops"`
}

// Loop calls some functions in turn, several times over.
type Loop struct {
	Times int      `json:"times"`
	Funcs []string `json:"funcs"`
}

// MaxRepeats is the most times that a loop may run.
const MaxRepeats = 1 << 20

// Calls yields the name of each function that s calls.
func (s Schedule) Calls() iter.Seq[string] {
	return func(yield func(string) bool) {
		for _, loop := range s.Loops {
			for range loop.Times {
				for _, name := range loop.Funcs {
					if !yield(name) {
						return
					}
				}
			}
		}
	}
}

// Append adds a round of calls, as one more turn of the last loop if it is the same.
func (s *Schedule) Append(funcs ...string) {
	switch last := len(s.Loops) - 1; {
	case len(funcs) == 0:
	case last >= 0 && slices.Equal(s.Loops[last].Funcs, funcs):
		s.Loops[last].Times++
	default:
		s.Loops = append(s.Loops, Loop{1, funcs})
	}
}

// Parts lists the modules that ranks run: the stages of a pipeline, or else m itself.
func (m *Module) Parts() []*Module {
	if len(m.Stages) > 0 {
		return m.Stages
	}
	return []*Module{m}
}

// verifyPipeline proves that the stages cannot deadlock, by running their communication. A schedule
// is one such run. So is each function that no schedule calls, which all stages call at once.
func verifyPipeline(stages []*Module, mesh *Mesh) {
	var names []string
	runs, scheduled := map[string][]Schedule{}, map[string]bool{}
	add := func(name string, stage int, s Schedule) {
		if runs[name] == nil {
			names, runs[name] = append(names, name), make([]Schedule, len(stages))
		}
		runs[name][stage] = s
	}
	members := stagesOfGroups(stages, mesh)
	for i, stage := range stages {
		for _, s := range stage.Schedules {
			add("schedule "+symbol(s.Name), i, s)
			for _, loop := range s.Loops {
				for _, name := range loop.Funcs {
					scheduled[name] = true
				}
			}
		}
	}
	for i, stage := range stages {
		for _, f := range stage.Funcs {
			if !scheduled[f.Name] {
				add(symbol(f.Name), i, Schedule{Loops: []Loop{{1, []string{f.Name}}}})
			}
		}
	}
	for _, name := range names {
		if err := Try(func() { simulate(stages, runs[name], members) }); err != nil {
			Fail("%s: %v", name, err)
		}
	}
}

// stagesOfGroups lists the stages that meet in each group. Without a mesh, those are the ones that use it.
func stagesOfGroups(stages []*Module, mesh *Mesh) map[string][]int {
	members := map[string][]int{World: AxisRange(0, len(stages))}
	for i, stage := range stages {
		for _, f := range stage.Funcs {
			for _, v := range f.Values {
				switch {
				case v.Group == "" || slices.Contains(members[v.Group], i):
				case mesh == nil:
					members[v.Group] = append(members[v.Group], i)
				default:
					if members[v.Group] = mesh.StagesOf(v.Group); members[v.Group] != nil && !slices.Contains(members[v.Group], i) {
						Fail("stage %d takes no part in group %q", i, v.Group)
					}
				}
			}
		}
	}
	return members
}

// cursor is one stage's progress through its starts and waits.
type cursor struct {
	todo    []*Value
	started map[string][]*Value // by group
	turn    map[*Value]int      // a start's position in its group, the last time it ran
}

// simulate assumes the least of a transport: a wait returns only when every stage in the group has
// started the same collective. So not even a send is buffered.
func simulate(stages []*Module, schedules []Schedule, members map[string][]int) {
	all := make([]cursor, len(stages))
	for i, stage := range stages {
		all[i] = cursor{communication(stage, schedules[i]), map[string][]*Value{}, map[*Value]int{}}
	}
	for moved := true; moved; {
		moved = false
		for i := range all {
			for r := &all[i]; len(r.todo) > 0 && r.take(r.todo[0], all, members); r.todo = r.todo[1:] {
				moved = true
			}
		}
	}
	for i, r := range all {
		if len(r.todo) > 0 {
			start := r.todo[0].Args[0]
			Fail("deadlock: stage %d waits for its %v number %d in group %q, which another stage never starts", i, start.Op, r.turn[start], start.Group)
		}
	}
}

func communication(stage *Module, s Schedule) (all []*Value) {
	ofFunc := map[string][]*Value{}
	for _, f := range stage.Funcs {
		ofFunc[f.Name] = slices.DeleteFunc(slices.Clone(f.Values), func(v *Value) bool {
			return v.Group == "" && (v.Op != OpWait || v.Args[0].Group == "")
		})
	}
	for name := range s.Calls() {
		all = append(all, ofFunc[name]...)
	}
	return all
}

// take runs a start or a wait, unless it would block.
func (r *cursor) take(v *Value, all []cursor, members map[string][]int) bool {
	if v.Op != OpWait {
		r.turn[v], r.started[v.Group] = len(r.started[v.Group]), append(r.started[v.Group], v)
		return true
	}
	own := v.Args[0]
	turn, group := r.turn[own], members[own.Group]
	if (own.Op == OpSend || own.Op == OpRecv) && len(group) != 2 {
		Fail("%v needs two stages in group %q, which has %d", own.Op, own.Group, len(group))
	}
	for _, stage := range group {
		theirs := all[stage].started[own.Group]
		if len(theirs) <= turn {
			return false
		}
		if other := theirs[turn]; other != own && !meets(own, other) {
			Fail("in group %q, %s meets %s of stage %d", own.Group, gist(own), gist(other), stage)
		}
	}
	return true
}

func meets(a, b *Value) bool {
	want := a.Op
	if counterpart, ok := map[Op]Op{OpSend: OpRecv, OpRecv: OpSend}[a.Op]; ok {
		want = counterpart
	}
	return b.Op == want && slices.EqualFunc(a.Args, b.Args, func(x, y *Value) bool { return x.Type.Equal(y.Type) })
}

func gist(start *Value) string {
	var types []Type
	for _, arg := range start.Args {
		types = append(types, arg.Type)
	}
	return fmt.Sprintf("%v of %v", start.Op, types)
}
