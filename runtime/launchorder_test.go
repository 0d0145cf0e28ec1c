package runtime

import (
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

func TestStagesMustStartCollectivesInOneGlobalOrder(t *testing.T) {
	mesh := ir.Mesh{Axes: []ir.MeshAxis{{Name: ir.PipelineAxis, Size: 3}, {Name: ir.DataAxis, Size: 2}}}
	for name, stages := range map[string][]int{"a": {0, 1}, "b": {1, 2}, "c": {0, 2}} {
		mesh.Declare(ir.Group{Name: name, Axes: []string{ir.PipelineAxis}, Stages: stages})
	}
	mesh.Declare(ir.Group{Name: "replicas", Axes: []string{ir.DataAxis}})
	for starts, ordered := range map[[3]string]bool{
		{"a c", "a b", "b c"}:                            true,
		{"replicas a c", "a replicas b", "b c replicas"}: true,
		{"c a", "a b", "b c"}:                            false, // each two stages agree, and yet they wait in a ring
		{"a world", "world a", "world"}:                  false,
	} {
		for _, scheduled := range []bool{false, true} {
			p := &program.Program{Mesh: mesh}
			for _, groups := range starts {
				stage, whole := new(program.Program), program.Routine{Name: "reduce"}
				for _, group := range strings.Fields(groups) {
					start := program.Instr{Op: ir.OpAllReduce, Group: group}
					whole.Instrs, stage.Routines = append(whole.Instrs, start), append(stage.Routines, program.Routine{Name: group, Instrs: []program.Instr{start}})
				}
				if scheduled {
					stage.Schedules = []program.PipelineSchedule{{Schedule: ir.Schedule{Loops: []ir.Loop{{Times: 2, Funcs: strings.Fields(groups)}}}}}
				} else {
					stage.Routines = []program.Routine{whole}
				}
				p.Stages = append(p.Stages, stage)
			}
			if err := CheckLaunchOrder(p); (err == nil) != ordered {
				t.Errorf("%q, scheduled %v: the error is %v", starts, scheduled, err)
			}
		}
	}
}
