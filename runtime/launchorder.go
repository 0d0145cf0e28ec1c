package runtime

import (
	"fmt"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// CheckLaunchOrder proves that the ranks of a valid program start their collectives in one global order, which NCCL needs of communicators
// that share a GPU. The ranks of a stage run the same routines, so only the groups that join stages can disagree. All stages
// run a schedule at the same time, and so they do a routine that no schedule calls.
func CheckLaunchOrder(p *program.Program) error {
	runs := map[string][][]string{} // the groups of each stage's starts
	for stage, part := range p.Stages {
		add := func(run string, groups []string) {
			if runs[run] == nil {
				runs[run] = make([][]string, len(p.Stages))
			}
			runs[run][stage] = append(runs[run][stage], groups...)
		}
		starts, scheduled := map[string][]string{}, map[string]bool{}
		for _, r := range part.Routines {
			for _, in := range r.Instrs {
				if in.Op.IsCollective() && len(p.Mesh.StagesOf(in.Group)) > 1 {
					starts[r.Name] = append(starts[r.Name], in.Group)
				}
			}
		}
		for _, s := range part.Schedules {
			for name := range s.Calls() {
				add("schedule "+s.Name, starts[name])
				scheduled[name] = true
			}
		}
		for name, groups := range starts {
			if !scheduled[name] {
				add("routine "+name, groups)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(runs)) {
		if err := mergeStarts(runs[name], &p.Mesh); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

// mergeStarts takes a collective whenever it is the next of all its stages.
func mergeStarts(todo [][]string, mesh *ir.Mesh) error {
	for moved := true; moved; {
		moved = false
		for stage := range todo {
			if len(todo[stage]) == 0 {
				continue
			}
			group := todo[stage][0]
			members := mesh.StagesOf(group)
			if slices.ContainsFunc(members, func(s int) bool { return len(todo[s]) == 0 || todo[s][0] != group }) {
				continue
			}
			for _, s := range members {
				todo[s], moved = todo[s][1:], true
			}
		}
	}
	if stage := slices.IndexFunc(todo, func(groups []string) bool { return len(groups) > 0 }); stage >= 0 {
		return fmt.Errorf("stage %d starts a collective in group %q, and another stage starts a different one first, which could deadlock NCCL", stage, todo[stage][0])
	}
	return nil
}
