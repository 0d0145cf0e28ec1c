package acceptance

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
)

// slowMo is the algorithm in float64, for the loss Σ a·(w-c)²/2 under SGD with momentum.
type slowMo struct {
	nodes, nodeRanks  int
	algorithm         string
	frequency, period int
	beta, alpha       float64

	x, moment [][]float64 // of each node
	x0, u     []float64
}

const (
	bowlSize     = 3
	bowlLR       = 0.0625
	bowlMomentum = 0.5
)

// bowl has a loss whose curvature and centre are data, so that nodes drift apart and do not commute.
var bowl = job{define: func(b *nn.Builder, _ int) {
	miss := b.Sub(b.Param("w", nn.Constant(1), bowlSize), b.Input("c", ir.F32, 1, bowlSize))
	a := b.Add(b.Input("a", ir.F32, 1, bowlSize), b.Scalar(ir.F32, 1))
	b.Output("loss", b.Scale(b.Total(b.Mul(a, b.Mul(miss, miss))), 0.5))
}}.with(fmt.Sprint("dscc.ddp_backend=slow_mo optimizer.type=SGD optimizer.params.lr=", bowlLR, " optimizer.params.momentum=", bowlMomentum))

func (s *slowMo) start() {
	s.x0, s.u = slices.Repeat([]float64{1}, bowlSize), make([]float64, bowlSize)
	for range s.nodes {
		s.x, s.moment = append(s.x, slices.Clone(s.x0)), append(s.moment, make([]float64, bowlSize))
	}
}

func (s *slowMo) mean() []float64 {
	mean := make([]float64, bowlSize)
	for _, x := range s.x {
		for i := range mean {
			mean[i] += x[i] / float64(s.nodes)
		}
	}
	return mean
}

// update takes update t, from 1.
func (s *slowMo) update(t int, inputs []program.Tensor) {
	for node, x := range s.x {
		batch := samples(inputs, ((t-1)*s.nodes+node)*s.nodeRanks, s.nodeRanks)
		for i := range x {
			g := 0.0
			for at := i; at < s.nodeRanks*bowlSize; at += bowlSize {
				g += (batch["a"].Float(at) + 1) * (x[i] - batch["c"].Float(at)) / float64(s.nodeRanks)
			}
			s.moment[node][i] = bowlMomentum*s.moment[node][i] + g
			x[i] -= bowlLR * s.moment[node][i]
		}
	}
	next := make([][]float64, s.nodes)
	switch mean := s.mean(); {
	case t%s.period == 0 && (s.beta != 0 || s.alpha != 1):
		for i := range mean {
			s.u[i] = s.beta*s.u[i] + (s.x0[i]-mean[i])/bowlLR
			s.x0[i] -= s.alpha * bowlLR * s.u[i]
		}
		for node := range next {
			next[node] = slices.Clone(s.x0)
		}
	case s.algorithm == "SGP":
		rounds := int(math.Log2(float64(s.nodes-1))) + 1
		for sender, sent := range s.x {
			receiver := (sender + 1<<((t-1)%rounds)) % s.nodes
			for i := range sent {
				next[receiver] = append(next[receiver], (s.x[receiver][i]+sent[i])/2)
			}
		}
	case t%s.frequency == 0:
		for node := range next {
			next[node] = slices.Clone(mean)
		}
	default:
		return
	}
	s.x = next
}

// Slow momentum first shows in the second slow step, so each run has two, and ends while the nodes differ.
func TestSlowMoMatchesFloat64(t *testing.T) {
	for name, c := range map[string]struct {
		slowMo
		settings string
	}{
		"LocalSGD":    {slowMo{nodes: 4, nodeRanks: 2, algorithm: "LocalSGD", frequency: 3, period: 48, beta: 0.5, alpha: 1}, ""},
		"SGP":         {slowMo{nodes: 4, nodeRanks: 2, algorithm: "SGP", period: 48, beta: 0.5, alpha: 1}, ""},
		"no momentum": {slowMo{nodes: 4, nodeRanks: 2, algorithm: "SGP", period: 48, alpha: 1}, ""},
		"five nodes":  {slowMo{nodes: 5, nodeRanks: 1, algorithm: "SGP", period: 4, beta: 0.25, alpha: 0.5}, "dscc.slowmo_frequency=4 dscc.slowmo_lr=0.5"},
		"other frequency": {
			slowMo{nodes: 2, nodeRanks: 3, algorithm: "LocalSGD", frequency: 2, period: 5, beta: 0.25, alpha: 1},
			"dscc.localsgd_frequency=2 dscc.slowmo_frequency=5 prescale_gradients=true",
		},
	} {
		subtest(t, name, func(t *testing.T) {
			p := bowl.on(c.nodes*c.nodeRanks, 1, 1).with(c.settings,
				fmt.Sprintf("dscc.nprocs_per_node=%d dscc.slowmo_algorithm=%s dscc.slowmo_momentum=%v", c.nodeRanks, c.algorithm, c.beta)).compile(t)
			steps, want := 2*c.period+1, make([][][]float64, c.nodes)
			c.start()
			for update := 1; update <= steps; update++ {
				c.update(update, p.Inputs())
				for node, x := range c.x {
					want[node] = append(want[node], slices.Clone(x))
				}
			}
			run(t, p, func(r rank) {
				var got [][]float64
				for range steps {
					deepSpeedPattern(r)
					got = append(got, r.probeWeights())
				}
				wantNear(t, fmt.Sprint("the weights of rank ", r.Rank()), got, want[r.Rank()/c.nodeRanks])
				wantNear(t, "saved weights", must(r.Weights(r.ctx))["w"].Floats(), c.mean())
			})
		})
	}
}

func TestSlowMoSkipsAStepOnEveryNode(t *testing.T) {
	t.Parallel()
	run(t, probe.on(4, 1, 1).with(sgd, "dscc.ddp_backend=slow_mo dscc.nprocs_per_node=2 dscc.localsgd_frequency=2").compile(t), func(r rank) {
		node := float64(r.Rank() / 2)
		r.passAndStep(gradient(8*node, 0))
		wantSame(t, "skipped", r.passAndStep(gradient(1/float64(r.Rank()), 0)).Skipped, true)
		wantSame(t, "weights after the skip", r.probeWeights(), []float64{1 - node, 1})
		r.passAndStep(gradient(0, 0))
		wantSame(t, "weights after the second update", r.probeWeights(), []float64{0.5, 1})
	})
}

// Averaging after every update of plain SGD is DDP, so the 16-bit copies must follow the mixed masters.
func TestSlowMoRefreshesWorkingCopies(t *testing.T) {
	t.Parallel()
	j := regression.on(4, 2, 2).with(sgd, bf16)
	want := train(t, j.compile(t), 3, deepSpeedPattern)
	run(t, j.with("dscc.ddp_backend=slow_mo dscc.nprocs_per_node=2 dscc.localsgd_frequency=1").compile(t), func(r rank) {
		got := r.train(3, paddlePattern)
		wantNear(t, "losses", got.Losses, want.Losses)
		wantNear[dscc.Weights](t, "weights", got.Weights, want.Weights)
	})
}
