package program

// HostBase is the offset at which a GPU program's second arena starts. That one is in host memory,
// and holds what is offloaded. So an offset alone says where a buffer is.
const HostBase = 1 << 60

// OnHost reports whether s lies in the host arena of a GPU program.
func (s Span) OnHost() bool { return s.Offset >= HostBase }

// HostPart is as much of a program as a CPU needs to run its host kernels: the host arena, as the only one.
func (p *Program) HostPart() *Program {
	return &Program{Target: p.HostTarget, Kernels: p.Kernels, ArenaBytes: p.HostBytes}
}
