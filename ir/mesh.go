package ir

import "slices"

// World is the group of all ranks. Every mesh has it, without declaring it.
const World = "world"

// The axes of a mesh, from the outermost.
const (
	PipelineAxis = "pipeline" // the stages
	NodeAxis     = "node"     // a factor of the replicas, for strategies that treat a node's own ranks differently
	DataAxis     = "data"     // the replicas, or those of one node
	ExpertAxis   = "expert"   // the innermost factor of the replicas, which share out a layer's experts
	SequenceAxis = "sequence" // the ranks of a replica that share out its tokens
	TensorAxis   = "tensor"   // the ranks of a replica that share out its weights
)

// Rank names the control global, an i32, that holds the rank in the world. It is all that tells one rank's code from another's.
const Rank = "rank"

// MaxRanks is the most ranks that a mesh may have.
const MaxRanks = 1 << 20

// Mesh arranges the ranks along named axes, in row-major order, and declares the groups that they communicate in.
// The zero value is one rank. A front end's model has none, and suits any number.
type Mesh struct {
	Axes   []MeshAxis `json:"axes,omitempty"`
	Groups []Group    `json:"groups,omitempty"`
}

// MeshAxis is one axis of a [Mesh].
type MeshAxis struct {
	Name string `json:"name"`
	Size int    `json:"size"`
}

// Group is a set of mesh axes: a rank communicates with those that differ from it along these alone. Its name is
// only a handle, as a communicator is in MPI: collectives keep their order within a group, and not between two.
type Group struct {
	Name   string   `json:"name"`
	Axes   []string `json:"axes"`
	Stages []int    `json:"stages,omitempty"` // the part of the pipeline axis that takes part, if not all of it does
}

// Ranks is the size of the world.
func (m *Mesh) Ranks() int {
	n := 1
	for _, axis := range m.Axes {
		n *= axis.Size
	}
	return n
}

// Extent is the size of an axis, which is 1 if the mesh lacks it.
func (m *Mesh) Extent(axis string) int {
	if i := slices.IndexFunc(m.Axes, func(a MeshAxis) bool { return a.Name == axis }); i >= 0 {
		return m.Axes[i].Size
	}
	return 1
}

// Group returns the group with this name.
func (m *Mesh) Group(name string) (g Group, declared bool) {
	if name == World {
		for _, axis := range m.Axes {
			g.Axes = append(g.Axes, axis.Name)
		}
		g.Name = World
		return g, true
	}
	if i := slices.IndexFunc(m.Groups, func(g Group) bool { return g.Name == name }); i >= 0 {
		return m.Groups[i], true
	}
	return g, false
}

// Declare adds a group, unless the mesh has it, and returns its name.
func (m *Mesh) Declare(g Group) string {
	if _, declared := m.Group(g.Name); !declared {
		m.Groups = append(m.Groups, g)
	}
	return g.Name
}

// Size is the number of ranks that communicate in a group. It is 1 for the empty name, and 0 for an unknown one.
func (m *Mesh) Size(group string) int {
	g, declared := m.Group(group)
	if !declared && group != "" {
		return 0
	}
	n := 1
	for _, axis := range g.Axes {
		if axis == PipelineAxis && g.Stages != nil {
			n *= len(g.Stages)
		} else {
			n *= m.Extent(axis)
		}
	}
	return n
}

// Members lists, in order, the ranks that a rank communicates with in a group, itself included.
// It is nil if the rank's stage takes no part.
func (m *Mesh) Members(group string, rank int) []int {
	g, _ := m.Group(group)
	members, stride := []int{rank}, m.Ranks()
	for _, axis := range m.Axes {
		if stride /= axis.Size; !slices.Contains(g.Axes, axis.Name) {
			continue
		}
		own, positions := rank/stride%axis.Size, g.along(axis)
		if !slices.Contains(positions, own) {
			return nil
		}
		spread := make([]int, 0, len(members)*len(positions))
		for _, member := range members {
			for _, position := range positions {
				spread = append(spread, member+(position-own)*stride)
			}
		}
		members = spread
	}
	return members
}

// Index is a rank's position among the [Mesh.Members] of a group that it takes part in.
func (m *Mesh) Index(group string, rank int) (index int) {
	g, _ := m.Group(group)
	stride := m.Ranks()
	for _, axis := range m.Axes {
		stride /= axis.Size
		switch own := rank / stride % axis.Size; {
		case !slices.Contains(g.Axes, axis.Name):
		case axis.Name == PipelineAxis && g.Stages != nil:
			index = index*len(g.Stages) + slices.Index(g.Stages, own)
		default:
			index = index*axis.Size + own
		}
	}
	return index
}

// Position is this rank's position along an axis of a mesh, as an i32 scalar.
func (b *Builder) Position(m *Mesh, axis string) *Value {
	stride := 1
	for _, inner := range m.Axes[1+slices.IndexFunc(m.Axes, func(a MeshAxis) bool { return a.Name == axis }):] {
		stride *= inner.Size
	}
	rank := b.Load(b.Module.Declare(Control, Rank, TypeOf(I32)))
	return b.Op(OpRem, b.Div(rank, b.Like(rank, float64(stride))), b.Like(rank, float64(m.Extent(axis))))
}

// StagesOf lists the stages that meet in a group. It is nil if each stage has the group to itself.
func (m *Mesh) StagesOf(group string) []int {
	if g, _ := m.Group(group); slices.Contains(g.Axes, PipelineAxis) {
		return g.along(MeshAxis{PipelineAxis, m.Extent(PipelineAxis)})
	}
	return nil
}

// along lists the positions on one of its axes that g takes.
func (g Group) along(axis MeshAxis) []int {
	if axis.Name == PipelineAxis && g.Stages != nil {
		return g.Stages
	}
	return AxisRange(0, axis.Size)
}

// Clone returns a copy of m in which groups can be declared.
func (m *Mesh) Clone() *Mesh {
	if m == nil {
		return nil
	}
	return &Mesh{m.Axes, slices.Clone(m.Groups)}
}

// Check refuses a mesh whose axes or groups are ill formed.
func (m *Mesh) Check() error {
	return Try(func() {
		axes, ranks := map[string]bool{}, 1
		for i, axis := range m.Axes {
			if axes[axis.Name] || axis.Size < 1 || axis.Size > MaxRanks/ranks || axis.Name == PipelineAxis && i > 0 {
				Fail("mesh axis %q must be declared once, and leave from 1 to %d ranks; the pipeline comes first", axis.Name, MaxRanks)
			}
			axes[axis.Name], ranks = true, ranks*axis.Size
		}
		groups := map[string]bool{"": true, World: true}
		for _, g := range m.Groups {
			if groups[g.Name] {
				Fail("group %q is declared twice", g.Name)
			}
			groups[g.Name] = true
			for i, axis := range g.Axes {
				if !axes[axis] || slices.Contains(g.Axes[:i], axis) {
					Fail("group %q must name axes of the mesh, each once, and it names %q", g.Name, axis)
				}
			}
			for i, stage := range g.Stages {
				if stage < 0 || stage >= m.Extent(PipelineAxis) || i > 0 && stage <= g.Stages[i-1] || !slices.Contains(g.Axes, PipelineAxis) {
					Fail("group %q lists stages, so it must span the pipeline and list some of its stages in rising order", g.Name)
				}
			}
		}
	})
}
