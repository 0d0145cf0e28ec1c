package plan

import (
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// Mesh is how the ranks are arranged, and which of them talk to each other.
type Mesh struct {
	Axes   []ir.MeshAxis `json:"axes"` // from the outermost. Ranks count along the last
	Groups []Group       `json:"groups"`
}

// Group is the ranks that differ only along some axes of the mesh.
type Group struct {
	ir.Group
	Ranks       []int           `json:"ranks"`       // of the first such group
	Collectives runtime.Traffic `json:"collectives"` // of its first rank, in a steady step
}

// meshOf lists the groups that a step uses, in the order in which it first does.
func meshOf(whole *program.Program) (Mesh, error) {
	m := Mesh{Axes: append([]ir.MeshAxis{}, whole.Mesh.Axes...), Groups: []Group{}}
	for stage, part := range whole.Parts() {
		routines, err := runtime.StepRoutines(part)
		if err != nil {
			return m, err
		}
		earlier := len(m.Groups) // these have been counted in another stage
		for _, r := range routines {
			for i := range r.Instrs {
				in := &r.Instrs[i]
				if !in.Op.IsCollective() {
					continue
				}
				at := slices.IndexFunc(m.Groups, func(g Group) bool { return g.Name == in.Group })
				if at < 0 {
					g, _ := whole.Mesh.Group(in.Group)
					first := stage * whole.Mesh.Ranks() / len(whole.Parts())
					at, m.Groups = len(m.Groups), append(m.Groups, Group{g, whole.Mesh.Members(in.Group, first), runtime.Traffic{}})
				}
				if traffic, kind := m.Groups[at].Collectives, collective.KindOf(in.Op); at >= earlier {
					traffic[kind] = runtime.Count{Calls: traffic[kind].Calls + 1, Bytes: traffic[kind].Bytes + in.Payload()}
				}
			}
		}
	}
	return m, nil
}
