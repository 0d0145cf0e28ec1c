package peft

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
)

// Fit matches an adapter with a front end's model, and refuses one that is for another. It returns what the passes
// are to add, and what a program then needs to load and save it.
func (a *Adapter) Fit(m *ir.Module, warn func(string)) (*passes.Adapter, *Binding, error) {
	f := &fitting{
		Adapter: a, match: newMatcher(a.Config), unused: maps.Clone(a.Tensors),
		fitted:  &passes.Adapter{Dropout: a.Config.Dropout, Values: map[string]ir.Source{}},
		binding: &Binding{Config: a.Config, Names: map[string]string{}, Scales: map[string]float64{}},
	}
	for _, l := range passes.AdaptableLayers(m) {
		f.fitLayer(l)
	}
	updated := map[*ir.Global]bool{}
	for _, v := range m.Func(ir.Model).Values {
		updated[v.Global] = updated[v.Global] || v.Op == ir.OpStore
	}
	for _, g := range slices.Concat(m.WithRole(ir.Param), m.WithRole(ir.Buffer)) {
		for _, name := range append([]string{g.Name}, g.Aliases...) {
			f.fitWeight(name, g, updated[g])
		}
	}
	if err := cmp.Or(f.match.err, f.verdict()); err != nil {
		return nil, nil, badinput.Errorf("the adapter %s: %w", cmp.Or(a.Path, "that dscc.lora describes"), err)
	}
	if f.ignored != nil {
		warn(fmt.Sprintf("the config of the adapter %s does not target %s, so as in PEFT their tensors are ignored", a.Path, show.Names(f.ignored)))
	}
	f.binding.Supplied = slices.Sorted(maps.Keys(f.fitted.Values))
	last := f.fitted.Updates[len(f.fitted.Updates)-1] // a fine-tuned model often keeps its first layers
	f.binding.Witness, f.binding.Base = last.Weight, parseSample(a.Metadata[baseKey])
	return f.fitted, f.binding, nil
}

type fitting struct {
	*Adapter
	match   *matcher
	fitted  *passes.Adapter
	binding *Binding

	unused           map[string]ir.Source
	missing, ignored []string
	misshapen        error
	hasExperts       bool // in a whole module
}

// allLinear is a target that PEFT expands before it saves a config, so only one that was edited has it.
const allLinear = "all-linear"

func (f *fitting) fitLayer(l passes.Adaptable) {
	down, up := l.Factors()
	switch stored := f.Tensors[down] != nil; {
	case f.match.targets(l.Module), stored && (f.Config.Targets.IsZero() || f.Config.Targets.pattern == allLinear):
		rank, scale := f.match.rankAndScale(l.Module)
		f.take(down, ir.TypeOf(ir.F32, rank, l.In), true)
		f.take(up, ir.TypeOf(ir.F32, l.Out, rank), true)
		f.binding.Names[down], f.binding.Names[up], f.binding.Scales[l.Module] = prefix+down, prefix+up, scale
		f.fitted.Updates = append(f.fitted.Updates, passes.Update{Adaptable: l, Rank: rank, Scale: scale})
	case stored:
		f.ignored = append(f.ignored, l.Module)
		delete(f.unused, down)
		delete(f.unused, up)
	}
}

// fitWeight takes one of the model's own tensors into the adapter if training changes it, or if the adapter has another value for it.
func (f *fitting) fitWeight(name string, g *ir.Global, updated bool) {
	whole := f.Config.wholeModule(name)
	if whole != "" && !slices.Contains(f.fitted.Whole, whole) {
		f.fitted.Whole = append(f.fitted.Whole, whole)
	}
	if whole == "" && !updated && f.Tensors[name] == nil {
		return
	}
	f.hasExperts = f.hasExperts || whole != "" && g.Members != nil
	f.take(name, g.Type, whole != "" && f.Path != "" && g.Role == ir.Param && f.Tensors[g.Name] == nil)
	f.binding.Names[name] = prefix + name
	module := strings.TrimSuffix(name, "."+lastPart(name))
	if _, adapted := f.binding.Scales[module]; adapted {
		f.binding.Names[name] = prefix + module + baseLayer + lastPart(name)
	}
}

func (f *fitting) take(name string, want ir.Type, needed bool) {
	delete(f.unused, name)
	switch s := f.Tensors[name]; {
	case s != nil && weights.Fits(s, want):
		f.fitted.Values[name] = s
	case s != nil:
		f.misshapen = cmp.Or(f.misshapen, fmt.Errorf("%q is %v, and by the model and the adapter's config it should be %v", name, s.Stored(), want.Shape))
	case needed:
		f.missing = append(f.missing, name)
	}
}

func (f *fitting) verdict() error {
	fix := "use the model that it was trained on"
	if base := f.Config.Base; base != nil && *base != "" {
		fix += fmt.Sprintf(", which was %.200q", *base)
	}
	switch unused := slices.Sorted(maps.Keys(f.unused)); {
	case f.hasExperts:
		return errors.New("its modules_to_save has experts, which an adapter cannot hold; leave those out")
	case f.misshapen != nil:
		return fmt.Errorf("%w; %s", f.misshapen, fix)
	case slices.ContainsFunc(unused, func(name string) bool { return strings.Contains(name, ".experts.") }):
		return fmt.Errorf("it adapts experts, which is not built; %s", mergeFix)
	case unused != nil:
		return fmt.Errorf("the model has no place for %s; %s", show.Names(unused), fix)
	case f.missing != nil:
		return fmt.Errorf("it lacks %s; %s", show.Names(f.missing), fix)
	case f.fitted.Updates == nil:
		return fmt.Errorf("its target_modules match none of the model's layers; %s", fix)
	}
	return nil
}
