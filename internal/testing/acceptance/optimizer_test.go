package acceptance

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/runtime"
)

// linearLoss has the inputs for gradients. The bias starts at zero, where Lamb's ratio is undefined.
var linearLoss = job{define: func(b *nn.Builder, _ int) {
	weight := b.Mul(b.Param("weight", nn.Uniform(1), 3, 3), b.Input("weight", ir.F32, 1, 3, 3))
	bias := b.Mul(b.Param("bias", nn.Constant(0), 3), b.Input("bias", ir.F32, 1, 3))
	b.Output("loss", b.Add(b.Total(weight), b.Total(bias)))
}}

// reference is one parameter under an optimizer that is written out in float64. Adam, SGD and
// Adagrad are as in torch.optim; Lamb is DeepSpeed's FusedLamb, and Lion its paper's.
type reference struct {
	p, m, v   []float64
	t         float64 // counts updates from 1
	lr, decay float64
}

const (
	beta1, beta2 = 0.8, 0.95
	epsilon      = 0.01 // large enough for its place to matter
)

type rule func(s *reference, g []float64)

func adam(decoupled, corrected bool) rule {
	return func(s *reference, g []float64) {
		for i, g := range g {
			if decoupled {
				s.p[i] *= 1 - s.lr*s.decay
			} else {
				g += s.decay * s.p[i]
			}
			m, v := s.moments(i, g)
			if corrected {
				m, v = m/(1-math.Pow(beta1, s.t)), v/(1-math.Pow(beta2, s.t))
			}
			s.p[i] -= s.lr * m / (math.Sqrt(v) + epsilon)
		}
	}
}

func (s *reference) moments(i int, g float64) (m, v float64) {
	s.m[i], s.v[i] = beta1*s.m[i]+(1-beta1)*g, beta2*s.v[i]+(1-beta2)*g*g
	return s.m[i], s.v[i]
}

func descent(momentum float64, nesterov bool) rule {
	return func(s *reference, g []float64) {
		for i, g := range g {
			g += s.decay * s.p[i]
			if s.m[i] = momentum*s.m[i] + g; nesterov {
				s.p[i] -= s.lr * (g + momentum*s.m[i])
			} else {
				s.p[i] -= s.lr * s.m[i]
			}
		}
	}
}

func adagrad(start float64) rule {
	return func(s *reference, g []float64) {
		for i, g := range g {
			g += s.decay * s.p[i]
			s.v[i] += g * g
			s.p[i] -= s.lr * g / (math.Sqrt(start+s.v[i]) + epsilon)
		}
	}
}

func lion(s *reference, g []float64) {
	for i, g := range g {
		s.p[i] = s.p[i]*(1-s.lr*s.decay) - math.Copysign(s.lr, beta1*s.m[i]+(1-beta1)*g)
		s.m[i] = beta2*s.m[i] + (1-beta2)*g
	}
}

func lamb(least, most float64, corrected, insideRoot bool) rule {
	return func(s *reference, g []float64) {
		update, rate := make([]float64, len(g)), s.lr
		for i, g := range g {
			m, v := s.moments(i, g)
			root := math.Sqrt(v) + epsilon
			if insideRoot {
				root = math.Sqrt(v + epsilon)
			}
			update[i] = m/root + s.decay*s.p[i]
		}
		if norm(s.p) != 0 && norm(update) != 0 {
			rate *= min(max(norm(s.p)/norm(update), least), most)
		}
		if corrected {
			rate *= math.Sqrt(1-math.Pow(beta2, s.t)) / (1 - math.Pow(beta1, s.t))
		}
		for i, u := range update {
			s.p[i] -= rate * u
		}
	}
}

const (
	referenceLR, referenceDecay = 0.1, 0.25
	referenceSteps              = 6
)

// optimizer is the settings for a type with some parameters, beside the rate and the decay.
func optimizer(name string, params ...string) string {
	params = append(params, fmt.Sprint("lr=", referenceLR), fmt.Sprint("weight_decay=", referenceDecay))
	return strings.Join(append([]string{"optimizer.type=" + name}, params...), " optimizer.params.")
}

var betas, eps = fmt.Sprintf("betas=[%v,%v]", beta1, beta2), fmt.Sprint("eps=", epsilon)

// wantReference trains with the same gradients on every rank. A parameter's group may change its reference.
func wantReference(t *testing.T, j job, step rule, group func(name string, s *reference)) {
	t.Helper()
	p := j.compile(t)
	got := train(t, p, referenceSteps, func(r rank) runtime.StepResult {
		return r.passAndStep(samples(r.inputs, r.Progress().Steps, 1))
	})
	for _, param := range j.model().WithRole(ir.Param) {
		s := &reference{p: must(ir.ReadAll(param.Init)).Floats(), m: make([]float64, param.Size()), v: make([]float64, param.Size()), lr: referenceLR, decay: referenceDecay}
		if group != nil {
			group(param.Name, s)
		}
		for i := range referenceSteps {
			s.t++
			step(s, samples(p.Inputs(), i, 1)[param.Name].Floats())
		}
		wantNear(t, param.Name, got.Weights[param.Name].Floats(), s.p)
	}
}

func TestOptimizersMatchTheirDefinitions(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		settings string
		rule     rule
		state    []string
	}{
		"AdamW":        {optimizer("AdamW", betas, eps), adam(true, true), []string{"exp_avg", "exp_avg_sq"}},
		"Adam":         {optimizer("Adam", betas, eps), adam(true, true), []string{"exp_avg", "exp_avg_sq"}},
		"Adam with L2": {optimizer("Adam", betas, eps, "adam_w_mode=false", "bias_correction=false"), adam(false, false), []string{"exp_avg", "exp_avg_sq"}},
		"SGD":          {optimizer("SGD"), descent(0, false), nil},
		"momentum":     {optimizer("SGD", "momentum=0.7"), descent(0.7, false), []string{"momentum_buffer"}},
		"Nesterov":     {optimizer("SGD", "momentum=0.7", "nesterov=true"), descent(0.7, true), []string{"momentum_buffer"}},
		"Adagrad":      {optimizer("Adagrad", eps, "initial_accumulator_value=0.3"), adagrad(0.3), []string{"sum"}},
		"Lion":         {optimizer("Lion", betas), lion, []string{"exp_avg"}},
		"Lamb":         {optimizer("Lamb", betas, eps), lamb(0.01, 10, true, false), []string{"exp_avg", "exp_avg_sq"}},
		"bounded Lamb": {
			optimizer("Lamb", betas, eps, "min_coeff=0.3", "max_coeff=0.6", "bias_correction=false", "eps_inside_sqrt=true"),
			lamb(0.3, 0.6, false, true), []string{"exp_avg", "exp_avg_sq"},
		},
	} {
		subtest(t, name, func(t *testing.T) {
			j := linearLoss.with(c.settings)
			wantReference(t, j, c.rule, nil)
			sharded := j.on(2, 1, 1).with(zero(3))
			wantReference(t, sharded, c.rule, nil)
			wantSame(t, "the kinds of state", agreed(t, sharded.compile(t), func(r rank) []string {
				return slices.Sorted(maps.Keys(must(r.OptimizerState(r.ctx, "weight"))))
			}), c.state)
		})
	}
}

func TestParameterGroups(t *testing.T) {
	t.Parallel()
	j := linearLoss.on(2, 1, 1).with(zero(1), optimizer("AdamW", betas, eps)) // a shard of a matrix has one axis, and must still decay
	wantReference(t, j.with("dscc.no_decay=true"), adam(true, true), func(name string, s *reference) {
		if name == "bias" {
			s.decay = 0
		}
	})
	const groups = `dscc.param_groups=[{"params":["w*"],"lr_scale":3},{"params":["*"],"weight_decay":2}]`
	wantReference(t, j.with(groups), adam(true, true), func(name string, s *reference) {
		if name == "weight" {
			s.lr *= 3
		} else {
			s.decay = 2
		}
	})
}

func TestAGroupThatWouldHaveNoEffectIsRefused(t *testing.T) {
	t.Parallel()
	for groups, phrase := range map[string]string{
		`[{"params":"up.wieght"}]`:                                  `"up.wieght" matches no parameter`,
		`[{"params":"*"},{"params":"*.bias","weight_decay":0}]`:     `"*.bias" in dscc.param_groups[1] matches only parameters that an earlier group has taken`,
		`[{"params":"up.*"},{"params":["gain","up.bias"]}]`:         `as dscc.param_groups[0] has "up.bias"`,
		`[{"params":"embed.*"},{"params":"e*.weight"}]`:             `as dscc.param_groups[0] has "embed.weight"`,
		`[{"params":"frozen.*","lr_scale":2}]`:                      "dscc.param_groups[0] has no parameter that is trained",
		`[{"params":["gain","up.*","embed.*"]},{"params":"*"}]`:     "dscc.param_groups[1] has no parameter that is trained",
		`[{"params":["up.*","up.bias","frozen.*"]},{"params":"*"}]`: "",
	} {
		for _, j := range []job{awkward.alone(), awkward.alone().inStages(2)} {
			if j = j.with("dscc.param_groups=" + groups); phrase == "" {
				j.compile(t)
			} else {
				wantError(t, errorOf(j.tryCompile()), dscc.ErrBadInput, phrase)
			}
		}
	}
	evaluation := awkward.alone().with(`dscc.param_groups=[{"params":"up.*"}]`)
	evaluation.Inference = true // which freezes everything
	evaluation.compile(t)
}

func TestSchedulesSetTheRateOfEachUpdate(t *testing.T) {
	t.Parallel()
	const warmup = "warmup_num_steps=2 warmup_type=linear "
	for name, c := range map[string]struct {
		params string
		rates  []float64
	}{
		"WarmupLR":       {warmup + "warmup_min_lr=0.5 warmup_max_lr=1", []float64{0.5, 0.5, 0.75, 1, 1}},
		"WarmupDecayLR":  {warmup + "warmup_max_lr=1 total_num_steps=4", []float64{0, 0, 0.5, 1, 0.5, 0}},
		"WarmupCosineLR": {warmup + "total_num_steps=4 warmup_min_ratio=0.5 cos_min_ratio=0", []float64{0, 0.0625, 0.09375, 0.0625, 0}},
		"LRRangeTest":    {"lr_range_test_min_lr=0.25 lr_range_test_step_size=2", []float64{0.25, 0.375, 0.5, 0.625}},
		"OneCycle":       {"cycle_min_lr=0.5 cycle_max_lr=1 cycle_first_step_size=2", []float64{0.5, 0.75, 1, 0.75, 0.5}},
	} {
		j := twoByTwo.with(zero(2), "scheduler.type="+name+strings.ReplaceAll(" "+c.params, " ", " scheduler.params."))
		run(t, j.compile(t), func(r rank) {
			var moves []float64
			for range c.rates {
				before := r.probeWeights()[0]
				r.passAndStep(gradient(1, 0))
				r.passAndStep(gradient(1, 0))
				moves = append(moves, before-r.probeWeights()[0])
			}
			wantNear(t, name, moves, c.rates)
		})
	}
}
