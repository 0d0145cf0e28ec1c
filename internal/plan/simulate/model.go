package simulate

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Model is the machines, and how many more of them there are than the program was compiled for. Its rates are one rank's.
type Model struct {
	FLOPS           float64
	MemoryBandwidth float64 // bytes that kernels read and write in a second
	Launch          float64 // seconds that the smallest kernel takes

	NodeRanks     int  // the consecutive ranks that form a node
	Network, Node Link // between nodes, and within one

	Copies   bool    // within a node the ranks move the bytes themselves, as CPUs do, so no kernel runs meanwhile
	Joint    bool    // the ranks are in one process, and share out the writes to their common state
	Crowding float64 // the ranks for each core, if there is more than one. The rates allow for it

	Filled map[int]float64 // by kernel: the share of its rows that it works on, if it skips some

	Scale int // multiplies the replicas

	// Record, if not nil, hears of each kernel and collective. The instruction is one of the routine's.
	Record func(stage int, routine string, in *program.Instr, begin, end float64)
}

// Link is the bytes that a rank sends in a second, while it receives as many, and the seconds of the smallest message.
type Link struct{ Bandwidth, Latency float64 }

// Cost is the seconds that a rank works at something, and those for which it is then in flight, beside other work.
type Cost struct{ Work, Flight float64 }

// Seconds is the time of something that the rank waits for at once.
func (c Cost) Seconds() float64 { return c.Work + c.Flight }

// Plus is the cost of both.
func (c Cost) Plus(d Cost) Cost { return Cost{c.Work + d.Work, c.Flight + d.Flight} }

// Kernel gives the seconds of a call: its launch, its arithmetic, and a pass over its buffers. The
// last is what makes a small micro-batch slow, as each one reads the weights and adds to their gradients.
func (m Model) Kernel(p *program.Program, in *program.Instr) float64 {
	const widest = 8 // bytes of an element. A lookup reads no more of a table than it has work for
	work, bytes := float64(p.Kernels[in.Kernel].Work), 0.0
	for _, span := range in.Buffers {
		bytes += min(float64(span.Bytes), widest*work)
	}
	filled := cmp.Or(m.Filled[in.Kernel], 1)
	if p.Kernels[in.Kernel].Schedule.TileRows == 0 { // a matmul reads all its weights, however few its rows
		bytes *= filled
	}
	seconds := filled*work/m.FLOPS + bytes/m.MemoryBandwidth
	if m.Joint && in.WritesCommon {
		seconds /= float64(p.Settings.Ranks)
	}
	return m.Launch + seconds
}

// Spread is the Ranks of a group, and how many of them are in one node.
type Spread struct{ Ranks, InNode int }

// Spaced is the spread of a group whose ranks are stride apart, in a world of some size.
func (m Model) Spaced(ranks, stride, world int) Spread {
	s := Spread{ranks, ranks}
	if world > m.NodeRanks && m.NodeRanks%(ranks*stride) != 0 { // some group has ranks in two nodes
		s.InNode = min(max(m.NodeRanks/stride, 1), (ranks+1)/2)
	}
	return s
}

// SpreadOf is the spread of a group once the replicas have been multiplied. A node and a pipeline stay as they are.
func (m Model) SpreadOf(mesh *ir.Mesh, group string) Spread {
	grows := ir.DataAxis
	if mesh.Extent(ir.NodeAxis) > 1 {
		grows = ir.NodeAxis
	}
	g, _ := mesh.Group(group)
	ranks, world, stride := mesh.Size(group), mesh.Ranks()*m.Scale, 1
	if group == ir.World || slices.Contains(g.Axes, grows) {
		ranks *= m.Scale
	}
	for _, axis := range slices.Backward(mesh.Axes) {
		if slices.Contains(g.Axes, axis.Name) {
			if axis.Name == ir.PipelineAxis && world > m.NodeRanks { // the slowest link paces a pipeline
				return Spread{ranks, 1}
			}
			break
		}
		stride *= axis.Size
	}
	return m.Spaced(ranks, stride, world)
}

// Collective is the cost of some calls that carry so many bytes in all. It is that of
// the best known algorithms: the latency of a tree, and the bytes of a ring.
func (m Model) Collective(op ir.Op, calls, bytes float64, s Spread) Cost {
	if s.Ranks <= 1 {
		return Cost{}
	}
	local, link := s.InNode == s.Ranks, m.Node
	if !local {
		link = m.Network
	}
	hops, ranks := float64(bits.Len(uint(s.Ranks-1))), float64(s.Ranks)
	sent := bytes * (ranks - 1) / ranks
	switch op {
	case ir.OpSend, ir.OpRecv, ir.OpShift:
		hops, sent = 1, bytes
	case ir.OpAllToAll, ir.OpRaggedAllToAll:
		if !local {
			sent = bytes * (ranks - float64(s.InNode)) / ranks
		}
	case ir.OpReduceScatter, ir.OpAllGather:
		link.Bandwidth = m.ring(s)
	default: // it scatters, then gathers
		hops, sent, link.Bandwidth = 2*hops, 2*sent, m.ring(s)
	}
	if local && m.Copies {
		if !op.InPlace() { // the rank's own part is copied too
			sent = bytes
		}
		return Cost{Work: calls*hops*link.Latency + sent/link.Bandwidth}
	}
	return Cost{Flight: calls*hops*link.Latency + sent/link.Bandwidth}
}

// ring is the bandwidth of a group's rings. Each of its ranks in a node adds one, through its own port.
func (m Model) ring(s Spread) float64 {
	switch s.InNode {
	case s.Ranks:
		return m.Node.Bandwidth
	case 1:
		return m.Network.Bandwidth
	}
	return min(m.Node.Bandwidth, float64(s.InNode)*m.Network.Bandwidth)
}

// Elapsed is the time in which the mean rank works and idles for so long. On a crowded core, one that idles lends the others its share.
func (m Model) Elapsed(working, idle float64) float64 { return working + idle/max(m.Crowding, 1) }
