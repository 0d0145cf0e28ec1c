package plan

import (
	"cmp"
	"math"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/plan/simulate"
	"github.com/dscc-dev/dscc/ir"
)

// Cluster is the speeds that an estimate assumes. One that is zero takes a round figure for the kind of device.
//
// CPU ranks that fit one node are taken to share this machine's cores. A cluster that
// describes the links between nodes and says nothing of a node has one rank in each.
type Cluster struct {
	FLOPS     float64 `json:"flops"`     // arithmetic operations that one rank sustains in a second, in a large matmul
	Bandwidth float64 `json:"bandwidth"` // bytes that one rank can send to another node in a second, while it receives as many
	Latency   float64 `json:"latency"`   // seconds that the smallest message takes to get there

	NodeRanks     int     `json:"node_ranks"` // the consecutive ranks that form a node
	NodeBandwidth float64 `json:"node_bandwidth"`
	NodeLatency   float64 `json:"node_latency"`
}

const usualNodeRanks = 8

// usualMachine is a GPU with a 200 Gb/s port, or a core with 10 Gb/s Ethernet.
func usualMachine(p *driver.Program) simulate.Model {
	if p.Target().IsGPU() {
		return simulate.Model{
			FLOPS: 150e12, MemoryBandwidth: 1.5e12, Launch: 5e-6, NodeRanks: usualNodeRanks,
			Network: simulate.Link{Bandwidth: 25e9, Latency: 10e-6}, Node: simulate.Link{Bandwidth: 200e9, Latency: 3e-6},
		}
	}
	const flopsPerLane = 12.5e9 // two multiply-adds in a cycle
	core := p.Target().CPU()
	flops := flopsPerLane * float64(core.Lanes)
	switch bf16 := p.Config().Precision == ir.BF16; {
	case bf16 && core.HasTiles:
		flops *= 5
	case bf16 && core.DotsBF16:
		flops *= 2
	}
	return simulate.Model{
		FLOPS: flops, MemoryBandwidth: 40e9, Launch: 0.5e-6, NodeRanks: usualNodeRanks, Copies: true,
		Network: simulate.Link{Bandwidth: 1.25e9, Latency: 50e-6}, Node: simulate.Link{Bandwidth: 10e9, Latency: 10e-6},
	}
}

// model fills in what c leaves open, for some ranks of p's target. Under a launcher it depends on nothing that the processes could differ in.
func (c Cluster) model(p *driver.Program, ranks int) (simulate.Model, error) {
	m := usualMachine(p)
	here, flops := !p.Target().IsGPU() && !launch.Several(), m.FLOPS
	switch describesNode := c.NodeBandwidth != 0 || c.NodeLatency != 0; {
	case c.NodeRanks != 0:
		m.NodeRanks = c.NodeRanks
	case !describesNode && (c.Bandwidth != 0 || c.Latency != 0):
		m.NodeRanks = 1
	case here:
		m.NodeRanks = max(m.NodeRanks, launch.Cores())
	}
	if m.Joint = here && ranks <= m.NodeRanks; m.Joint && c.FLOPS == 0 {
		m.Crowding = max(float64(ranks)/float64(launch.Cores()), 1)
		flops *= float64(max(launch.Cores()/ranks, 1)) / m.Crowding
		m.Node = simulate.Link{Bandwidth: m.Node.Bandwidth / m.Crowding, Latency: m.Node.Latency * m.Crowding}
	}
	speed := cmp.Or(c.FLOPS, flops) / m.FLOPS // a faster device is faster at everything
	m.FLOPS, m.MemoryBandwidth, m.Launch, m.Scale = cmp.Or(c.FLOPS, flops), m.MemoryBandwidth*speed, m.Launch/speed, 1
	m.Network = simulate.Link{Bandwidth: cmp.Or(c.Bandwidth, m.Network.Bandwidth), Latency: cmp.Or(c.Latency, m.Network.Latency)}
	m.Node = simulate.Link{Bandwidth: cmp.Or(c.NodeBandwidth, m.Node.Bandwidth), Latency: cmp.Or(c.NodeLatency, m.Node.Latency)}
	for _, link := range []simulate.Link{m.Network, m.Node} {
		if !(min(m.FLOPS, link.Bandwidth) >= 1 && max(m.FLOPS, link.Bandwidth) < math.Inf(1) && 0 < link.Latency && link.Latency <= 1e3) {
			return m, badinput.Errorf("no cluster does %g operations and %g bytes a second with a latency of %g s; give positive figures in those units",
				m.FLOPS, link.Bandwidth, link.Latency)
		}
	}
	if m.NodeRanks < 1 {
		return m, badinput.Errorf("a node cannot have %d ranks; give 1 or more", m.NodeRanks)
	}
	return m, nil
}

// clusterOf is the figures of a model that a user can give.
func clusterOf(m simulate.Model) Cluster {
	return Cluster{m.FLOPS, m.Network.Bandwidth, m.Network.Latency, m.NodeRanks, m.Node.Bandwidth, m.Node.Latency}
}
