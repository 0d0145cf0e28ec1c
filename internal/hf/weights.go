package hf

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/store/weightfile"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// tensors is what a model's files hold, under the names that they use.
type tensors map[string]ir.Source

// weightsPath is the file or the index that transformers would load, or "" if there is neither.
func weightsPath(dir string) string {
	for _, name := range []string{WeightsFile, indexFile} {
		if _, err := os.Lstat(filepath.Join(dir, name)); err == nil {
			return filepath.Join(dir, name)
		}
	}
	return ""
}

// opened is a model's weights, which all its builds share.
type opened struct {
	stored   tensors  // nil if the folder has no weights
	compared sync.Map // for a pair of names, what [opened.equal] calls
}

func openWeights(dir string) (*opened, error) {
	path := weightsPath(dir)
	if path == "" {
		return &opened{}, nil
	}
	file, err := weightfile.Open(path, nil)
	if err != nil {
		return nil, err
	}
	return &opened{stored: file.Tensors}, nil
}

// equal reports whether two stored tensors have the same values. It reads each pair only once.
func (o *opened) equal(a, b string) (bool, error) {
	once, _ := o.compared.LoadOrStore([2]string{a, b}, sync.OnceValues(func() (bool, error) { return weights.Equal(o.stored[a], o.stored[b]) }))
	return once.(func() (bool, error))()
}

var tensorFlowNames = strings.NewReplacer("LayerNorm.weight", "LayerNorm.gamma", "LayerNorm.bias", "LayerNorm.beta")

// find returns the name that a parameter is stored under, or "". A model with no head is stored without the
// name of its base, and the first BERTs have TensorFlow's names for their norms.
func (t tensors) find(name, base string) string {
	for _, path := range []string{name, strings.TrimPrefix(name, base+"."), base + "." + name} {
		for _, stored := range []string{path, tensorFlowNames.Replace(path)} {
			if t[stored] != nil {
				return stored
			}
		}
	}
	return ""
}

// storedApart reports whether the files have different values for two weights that the config ties.
// transformers then leaves them untied.
func (g *graph) storedApart(a, b string) bool {
	first := g.stored.find(a, g.family.base)
	if first == "" || g.stored[b] == nil {
		return false
	}
	same, err := g.equal(first, b)
	if err != nil {
		ir.Fail("%v", err)
	} else if !same {
		g.warn("tie_word_embeddings is true, but the stored %q and %q differ, so they are left untied, as in transformers", a, b)
	}
	return !same
}

// bindWeights gives each parameter its stored value, unless it is of a new head. It refuses files that do not suit the config.
func (g *graph) bindWeights() error {
	unread := maps.Clone(g.stored)
	var missing []string
	params, values := g.Module.WithRole(ir.Param), map[string]ir.Source{}
	for _, p := range weights.Unstacked(params...) {
		stored := ""
		for _, name := range append([]string{p.Name}, p.Aliases...) {
			found := g.stored.find(name, g.family.base)
			stored = cmp.Or(stored, found)
			delete(unread, found)
		}
		module := p.Name[:max(strings.LastIndexByte(p.Name, '.'), 0)]
		switch s := g.stored[stored]; {
		case s != nil && weights.Fits(s, p.Type):
			values[p.Name] = s
		case slices.Contains(g.fresh, module):
		case g.stored == nil:
			values[p.Name] = absent{ir.Type{DType: g.config.storedType(), Shape: p.Shape}, g.model.dir}
		case s == nil:
			missing = append(missing, p.Name)
		default:
			return fmt.Errorf("%q is %v, and by %s it should be %v; use the config and the weights of one model", stored, s.Stored(), ConfigFile, p.Shape)
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("the weights lack %s; use the config and the weights of one model", show.Names(missing))
	}
	maps.DeleteFunc(unread, func(name string, _ ir.Source) bool { return !inLayer.MatchString(name) || derived.MatchString(name) })
	if len(unread) > 0 {
		return fmt.Errorf("by %s the model has no place for %s; use the config and the weights of one model", ConfigFile, show.Names(slices.Sorted(maps.Keys(unread))))
	}
	weights.Restack(values, params)
	for _, p := range params {
		p.Init = cmp.Or(values[p.Name], p.Init)
	}
	return nil
}

var (
	// A tensor outside the layers that nothing reads belongs to a head for another task.
	inLayer = regexp.MustCompile(`\.\d+\.`)
	// Earlier versions of transformers saved these masks and tables, which follow from the config.
	derived = regexp.MustCompile(`\.((attn|attention)\.(masked_)?bias|rotary_emb\.\w+)$`)
)

func (c *config) storedType() ir.DType {
	switch cmp.Or(c.DType, c.TorchDType) {
	case "bfloat16":
		return ir.BF16
	case "float16":
		return ir.F16
	}
	return ir.F32
}

// absent is a weight of a folder that has only a config. It can be planned with, and replaced.
type absent struct {
	ir.Type
	dir string
}

func (a absent) Stored() ir.Type { return a.Type }

func (a absent) ReadAt([]byte, int) error {
	return badinput.Errorf("%s has no model.safetensors, and dscc opens no pickle such as pytorch_model.bin; "+
		"save the model again with save_pretrained, or give its weights with %v", a.dir, option.Weights.Taking("PATH"))
}
