package peft

import (
	"cmp"
	"errors"
	"fmt"
	"hash/fnv"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// Base is what a new adapter must know of its model, beyond the graph.
type Base struct {
	Name      string // by which PEFT finds it, if it can
	Task      Task
	Untrained []string // the modules that its files lack, such as a new head, which the adapter must bring with it
}

// New makes an adapter that leaves a model as it is, until it is trained.
func New(asked strategy.LoRA, m *ir.Module, base Base) (*Adapter, error) {
	c := &Config{
		Type: lora, Rank: asked.Rank, Alpha: asked.Alpha, Dropout: asked.Dropout, RSLoRA: asked.RankStabilized,
		Targets: selector{asked.Targets, asked.Pattern}, Whole: slices.Clone(asked.Whole),
	}
	if base.Task != "" {
		c.Task = &base.Task
	}
	if base.Name != "" {
		c.Base = &base.Name
	}
	match, layers, names := newMatcher(c), passes.AdaptableLayers(m), paramNames(m)
	for _, name := range asked.Whole {
		if !slices.ContainsFunc(names, func(param string) bool { return enclosing(param, []string{name}) != "" }) {
			return nil, badinput.Errorf("dscc.lora.modules_to_save %q matches no module; give the last parts of a path, such as %s", name, show.Names(lastParts(modulesOf(names))))
		}
	}
	match.keepHeadsWhole(layers, base.Untrained)
	if c.Targets.IsZero() {
		c.Targets.names = match.allLinear(layers, modulesOf(names))
	}
	a := &Adapter{Config: c, Tensors: map[string]ir.Source{}}
	var adapted []string
	for _, l := range layers {
		if match.targets(l.Module) {
			a.initialise(l)
			adapted, c.FanIn = append(adapted, l.Module), c.FanIn || l.Kind == passes.Conv1D
		}
	}
	if err := cmp.Or(match.err, checkTargets(c.Targets, adapted, layers)); err != nil {
		return nil, badinput.Errorf("dscc.lora.target_modules: %w", err)
	}
	return a, nil
}

// keepHeadsWhole adds to the whole modules those that are untrained, and a classifier's head unless it is a target.
func (m *matcher) keepHeadsWhole(layers []passes.Adaptable, untrained []string) {
	add := func(module string) {
		if enclosing(module, m.Whole) == "" {
			m.Whole = append(m.Whole, cmp.Or(enclosing(module, classifierNames), module))
		}
	}
	for _, module := range untrained {
		add(module)
	}
	for _, l := range layers {
		if classifies := l.PerSample || enclosing(l.Module, classifierNames) != ""; l.Head && classifies && !l.Shared && !m.is(CausalLM) && !m.targets(l.Module) {
			add(l.Module)
		}
	}
}

// allLinear names every linear layer but the head, and but experts and their routers. A last part stands for all the
// paths that end in it, unless another of the model's modules does too.
func (m *matcher) allLinear(layers []passes.Adaptable, modules []string) (names []string) {
	var mixtures []string
	for _, module := range modules {
		if mixture, ok := strings.CutSuffix(module, ".experts"); ok {
			mixtures = append(mixtures, mixture)
		}
	}
	chosen, ambiguous := map[string]bool{}, map[string]bool{}
	for _, l := range layers {
		if l.Kind != passes.Embedding && !l.Head && m.wholeModule(l.Module) == "" && enclosing(l.Module, mixtures) == "" {
			chosen[l.Module], names = true, append(names, l.Module)
		}
	}
	for _, module := range modules {
		if !chosen[module] && m.wholeModule(module) == "" {
			ambiguous[lastPart(module)] = true
		}
	}
	for i, name := range names {
		if !ambiguous[lastPart(name)] {
			names[i] = lastPart(name)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

func checkTargets(targets selector, adapted []string, layers []passes.Adaptable) error {
	var all []string
	for _, l := range layers {
		all = append(all, l.Module)
	}
	const nothing = "%q matches no linear layer or embedding that can be adapted, which experts and modules_to_save cannot; "
	switch {
	case adapted == nil && targets.pattern != "":
		return fmt.Errorf(nothing+"a regular expression must match a whole path, such as %s", targets.pattern, show.Names(all))
	case adapted == nil && targets.names == nil:
		return errors.New("the model has no linear layer but its head, so there is nothing to adapt; train it without LoRA")
	}
	for _, name := range targets.names {
		if !slices.ContainsFunc(adapted, func(module string) bool { return endsIn(module, name) }) {
			return fmt.Errorf(nothing+"the model has %s", name, show.FirstNames(lastParts(all), 12))
		}
	}
	return nil
}

// initialise starts one factor at zero and the other as PEFT does. The values follow from the factor's name alone.
func (a *Adapter) initialise(l passes.Adaptable) {
	seeded := func(name string, draw func(*rand.Rand) float64, shape ...int) {
		hash := fnv.New64a()
		hash.Write([]byte(name))
		a.Tensors[name] = held{weights.Seeded(ir.TypeOf(ir.F32, shape...), *rand.NewPCG(0, hash.Sum64()), draw)}
	}
	zero := func(*rand.Rand) float64 { return 0 }
	drawA, drawB := func(r *rand.Rand) float64 { return (2*r.Float64() - 1) / math.Sqrt(float64(l.In)) }, zero
	if l.Kind == passes.Embedding {
		drawA, drawB = zero, (*rand.Rand).NormFloat64
	}
	down, up := l.Factors()
	seeded(down, drawA, a.Config.Rank, l.In)
	seeded(up, drawB, l.Out, a.Config.Rank)
}

// paramNames lists every name of every parameter.
func paramNames(m *ir.Module) (names []string) {
	for _, p := range m.WithRole(ir.Param) {
		names = append(append(names, p.Name), p.Aliases...)
	}
	return names
}

// modulesOf lists the modules that hold some parameters, at any depth.
func modulesOf(params []string) (modules []string) {
	seen := map[string]bool{}
	for _, name := range params {
		for end, r := range name {
			if r == '.' && !seen[name[:end]] {
				modules, seen[name[:end]] = append(modules, name[:end]), true
			}
		}
	}
	return modules
}

func lastPart(module string) string { return module[strings.LastIndexByte(module, '.')+1:] }

func lastParts(modules []string) (parts []string) {
	for _, module := range modules {
		if !slices.Contains(parts, lastPart(module)) {
			parts = append(parts, lastPart(module))
		}
	}
	return parts
}
