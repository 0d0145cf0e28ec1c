package driver

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/internal/glob"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/peft"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// This file gives a job its LoRA adapter: the one that it names, or a new one that its config describes.

// IsAdapter reports whether a file of weights, a checkpoint or a folder is an adapter's, which a job needs as its Adapter.
func IsAdapter(path string) bool { return peft.Is(path) }

// AdapterFiles lists the files that a job reads for its Adapter.
func AdapterFiles(path string) []string { return peft.Files(path) }

// SavedClasses names the classes of the classifier that an adapter or some weights were trained as, or is nil.
// An adapter that PEFT wrote has only their number.
func SavedClasses(path string) []string {
	if !peft.Is(path) {
		return SavedLayout(path).Classes
	}
	a, err := peft.Open(path)
	if err != nil { // compiling reports it
		return nil
	}
	classes := parseLayout(a.Metadata[layoutKey]).Classes
	for i := len(classes); i < a.Outputs(); i++ {
		classes = append(classes, fmt.Sprint("LABEL_", i))
	}
	return classes
}

// openAdapter returns the job's Adapter, if it has one, and takes from it the classes that the model's head needs.
func (j *Job) openAdapter(model frontend.Model) (*peft.Adapter, error) {
	if j.Adapter == "" {
		return nil, nil
	}
	a, err := peft.Open(j.Adapter)
	pretrained, isPretrained := model.(frontend.Pretrained)
	if err != nil || !isPretrained {
		return a, err
	}
	switch named := parseLayout(a.Metadata[layoutKey]).Classes; {
	case named != nil && j.Classes != nil && !slices.Equal(named, j.Classes):
		return nil, badinput.Errorf("the adapter %s is for the classes %s, and this job has %s; give data with the adapter's, or train a new one",
			j.Adapter, show.Names(named), show.Names(j.Classes))
	case j.Classes == nil && (named != nil || a.Outputs() != len(pretrained.Classes())):
		if j.Classes = SavedClasses(j.Adapter); len(j.Classes) == 1 { // transformers takes one output for a regression
			j.Loss = cmp.Or(j.Loss, passes.MSE)
		}
	}
	return a, nil
}

// fitAdapter fits a, or else the new adapter that the config asks for, to the model as it was built. The binding is nil if there is neither.
func (j *Job) fitAdapter(a *peft.Adapter, asked strategy.LoRA, model frontend.Model, m *ir.Module) (binding *peft.Binding, err error) {
	if j.adapter = nil; a == nil && asked.Rank == 0 {
		return nil, nil
	}
	passes.NameTiedHeads(m)
	if a == nil {
		a, err = peft.New(asked, m, j.baseOf(model, m))
	} else if asked.Rank > 0 {
		err = j.checkSameAdapter(a, asked)
	}
	if err == nil {
		j.adapter, binding, err = a.Fit(m, j.warn)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", model.Name(), err)
	}
	if id, was := hf.HubID(model.Name()), a.Config.Base; id != "" && was != nil && binding.Base == nil && !strings.EqualFold(filepath.Base(*was), filepath.Base(id)) {
		j.warn(fmt.Sprintf("the adapter %s says that it is for %.200q, and the model is %s", a.Path, *was, id))
	}
	if a.Path == "" && slices.ContainsFunc(m.WithRole(ir.Param), func(p *ir.Global) bool { return p.Members != nil }) {
		j.warn("the adapter leaves out the experts and their routers")
	}
	if len(j.Trainable) > 0 && !j.Inference {
		j.warn(fmt.Sprintf("%v trains nothing beside an adapter; dscc.lora.modules_to_save does", option.Trainable))
	}
	return binding, nil
}

// checkSameAdapter lets a job keep the config that it made an adapter with. That adapter's own settings count.
func (j *Job) checkSameAdapter(a *peft.Adapter, asked strategy.LoRA) error {
	c := a.Config
	own := strategy.LoRA{Rank: c.Rank, Alpha: 2 * float64(c.Rank)}
	if asked.Rank != c.Rank {
		return badinput.Errorf("dscc.lora.r is %d, and the adapter %s has a rank of %d; leave one out, or for a new adapter on top of it, export the merged model first",
			asked.Rank, a.Path, c.Rank)
	} else if !reflect.DeepEqual(asked, own) && (asked.Alpha != c.Alpha || asked.Dropout != c.Dropout || asked.RankStabilized != c.RSLoRA) {
		return badinput.Errorf("the adapter %s has lora_alpha = %v, lora_dropout = %v and use_rslora = %v, and dscc.lora asks for others; leave one out",
			a.Path, c.Alpha, c.Dropout, c.RSLoRA)
	}
	return nil
}

var peftTasks = map[hf.Task]peft.Task{
	hf.CausalLM: peft.CausalLM, hf.Classification: peft.Classification, hf.TokenClassification: peft.TokenClassification, hf.Embedding: peft.FeatureExtraction,
}

func (j *Job) baseOf(model frontend.Model, m *ir.Module) (base peft.Base) {
	pretrained, ok := model.(frontend.Pretrained)
	if !ok {
		if j.Loss == passes.CausalLM {
			base.Task = peft.CausalLM
		}
		return base
	}
	base.Name, base.Task = baseName(pretrained.Dir()), peftTasks[pretrained.Task()]
	if j.Classes != nil && base.Task != peft.TokenClassification {
		base.Task = peft.Classification
	}
	base.Untrained = untrainedModules(m.WithRole(ir.Param))
	return base
}

// baseName is the name by which PEFT finds the model at a path.
func baseName(path string) string {
	path, _ = filepath.Abs(path)
	return cmp.Or(hf.HubID(path), path)
}

// rebase records that the adapter now lies on the weights at a path. With the model's name, PEFT would put it on the wrong ones.
func (p *Program) rebase(path string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.origin.base = path
}

// RefuseAdapter explains a folder that is given as a model, and holds only an adapter. It is nil for any other path.
func RefuseAdapter(path string) error {
	if _, err := os.Stat(filepath.Join(path, peft.ConfigFile)); err != nil || hf.IsModel(path) {
		return nil
	}
	a, err := peft.Open(path)
	if err != nil {
		return err
	}
	model := "its model"
	if base := a.Config.Base; base != nil && *base != "" {
		model += fmt.Sprintf(", which was %.200q,", *base)
	}
	return badinput.Errorf("%s is a LoRA adapter, not a whole model; give %s and add %v", path, model, option.Adapter.Taking(path))
}

// untrainedModules lists those of a pretrained model whose weights are drawn from a seed, since no file has them.
func untrainedModules(params []*ir.Global) (modules []string) {
	for _, p := range params {
		if weights.OriginOf(p.Init) == weights.Model {
			modules = append(modules, strings.TrimSuffix(p.Name, filepath.Ext(p.Name)))
		}
	}
	return asSet(modules)
}

// noteUntrained says once that a pretrained model's head is new, unless an adapter or other weights have replaced it. The caller holds mu.
func (p *Program) noteUntrained() {
	if modules := untrainedModules(p.WeightGlobals()); p.origin.pretrained != nil && len(modules) > 0 && !p.origin.noted {
		p.origin.noted = true
		p.job.warn("the classifier starts with new weights in " + show.Names(modules))
		frozen := slices.DeleteFunc(p.WeightGlobals(), func(g *ir.Global) bool { return !g.Frozen })
		if modules := untrainedModules(frozen); len(modules) > 0 && !p.job.Inference {
			p.job.warn(fmt.Sprintf("those in %s are frozen, so they stay random; name them with %v, and not with %v", show.Names(modules), option.TrainOnly, option.Freeze))
		}
	}
}

// expectedIn lists the weights that a file must have, and gives an adapter's tensors in it the program's names. The caller holds mu.
func (p *Program) expectedIn(file *weights.File) ([]*ir.Global, error) {
	all := p.WeightGlobals()
	if p.origin.adapter == nil {
		if peft.Describes(file) {
			return nil, badinput.Errorf("%s is a LoRA adapter, and %s was compiled with none; compile the model with it as %v", file.Path, p.source, option.Adapter)
		}
		return all, nil
	}
	expected, err := p.origin.adapter.Select(file)
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(all, func(g *ir.Global) bool { return !slices.ContainsFunc(namesOf(g), expected) }), nil
}

// loadAdapter gives a compiled folder's adapter the values of the job's.
func (p *Program) loadAdapter() error {
	a, err := peft.Open(p.job.Adapter)
	if err != nil {
		return err
	}
	return p.setWeights(a.File())
}

// checkBase refuses an adapter that is known to have been trained on other weights than some.
func checkBase(b *peft.Binding, weight func(name string) ir.Source, allowMismatch []string) error {
	if b == nil || b.Base == nil || glob.Compile(allowMismatch...)(b.Base.Name) {
		return nil
	}
	return b.Base.Check(weight(b.Base.Name), b.Config.Base)
}

// weight is the first value of a parameter under any of its names, or nil. The caller holds mu.
func (p *Program) weight(name string) ir.Source {
	for _, g := range p.WeightGlobals() {
		if slices.Contains(namesOf(g), name) {
			return p.firstValue(g)
		}
	}
	return nil
}

// Expect shapes the job for some weights that will be loaded: they may be an adapter's, or have a classifier's head.
func (j *Job) Expect(model, weights string) {
	if j.Adapter == "" && IsAdapter(weights) {
		j.Adapter = weights
	} else if j.Classes == nil && weights != "" && hf.IsModel(model) {
		j.Classes = SavedClasses(weights)
	}
}
