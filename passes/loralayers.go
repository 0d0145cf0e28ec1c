package passes

import (
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// Adaptable is a layer that LoRA can adapt: a product with a matrix of weights, or a lookup in one.
type Adaptable struct {
	Module  string // its path
	Weight  string // the name by which it knows its parameter
	Kind    LayerKind
	In, Out int

	Head      bool // no linear layer follows it, and it is in no numbered block
	PerSample bool // it takes one row for each sample, as a classifier's head does
	Shared    bool // something else reads its parameter too
}

// LayerKind is how a layer uses its weight.
type LayerKind uint8

// The kinds of layer.
const (
	Linear    LayerKind = iota // x·Wᵀ, with a weight of [out, in]
	Conv1D                     // x·W, with a weight of [in, out], as in GPT-2
	Embedding                  // W[x], with a weight of [in, out]
)

// Factors names the parameters of l's adapter as PEFT does. A is [rank, in], and B is [out, rank].
func (l Adaptable) Factors() (a, b string) {
	if l.Kind == Embedding {
		return l.Module + ".lora_embedding_A", l.Module + ".lora_embedding_B"
	}
	return l.Module + ".lora_A.weight", l.Module + ".lora_B.weight"
}

func (l Adaptable) key() string {
	a, _ := l.Factors()
	return a
}

// AdaptableLayers lists the layers of a front end's model, in the order that it first runs them.
func AdaptableLayers(m *ir.Module) (layers []Adaptable) {
	f := m.Func(ir.Model)
	uses, reads := layerUses(f), map[*ir.Global]int{}
	var inputs []*ir.Value
	for _, v := range f.Values {
		for _, arg := range v.Args {
			if p, _ := matrixBeneath(arg); p != nil && v.Op != ir.OpTranspose && v.Op != ir.OpCast {
				reads[p]++
			}
		}
		if use, ok := uses[v]; ok && use.Kind != Embedding {
			inputs = append(inputs, v.Args[0])
		}
	}
	calls := map[string]int{}
	for _, use := range uses {
		calls[use.key()]++
	}
	followed, listed, samples := f.Upstream(nil, inputs...), map[string]bool{}, 0
	if all := m.WithRole(ir.Input); len(all) > 0 && all[0].Rank() > 0 {
		samples = all[0].Shape[0]
	}
	for _, v := range f.Values {
		if use, ok := uses[v]; ok && !listed[use.key()] {
			use.Head = use.Kind != Embedding && !followed[v] && !slices.ContainsFunc(withAncestors([]string{parent(use.Module)}), isNumbered)
			use.PerSample, use.Shared = v.Size() == samples*use.Out, reads[use.param] > calls[use.key()]
			layers, listed[use.key()] = append(layers, use.Adaptable), true
		}
	}
	return layers
}

// layerUse is one call of a layer.
type layerUse struct {
	Adaptable
	param *ir.Global
}

// layerUses finds the ops that are calls of layers.
func layerUses(f *ir.Func) map[*ir.Value]layerUse {
	uses := map[*ir.Value]layerUse{}
	for _, v := range f.Values {
		switch {
		case v.Op == ir.OpGather:
			if p, transposed := matrixBeneath(v.Args[0]); p != nil && !transposed {
				uses[v] = newLayerUse(v, p, Embedding, v.Args[0].Shape)
			}
		case v.Op == ir.OpMatMul && len(v.Args) == 2 && v.Triangle == "":
			if p, transposed := matrixBeneath(v.Args[1]); p != nil && transposed {
				uses[v] = newLayerUse(v, p, Linear, v.Args[1].Shape)
			} else if p != nil {
				uses[v] = newLayerUse(v, p, Conv1D, v.Args[1].Shape)
			}
		}
	}
	return uses
}

// NameTiedHeads gives the weight of an embedding an alias in the module of each linear layer that shares it.
// A front end may keep only the first name, and an adapter has to tell the two layers apart.
func NameTiedHeads(m *ir.Module) {
	f := m.Func(ir.Model)
	uses, tables := layerUses(f), map[*ir.Global]bool{}
	for _, use := range uses {
		tables[use.param] = tables[use.param] || use.Kind == Embedding
	}
	for _, v := range f.Values {
		use, name := uses[v], v.Scope+".weight"
		if tables[use.param] && use.Kind != Embedding && !within(use.Weight, v.Scope) && m.Global(ir.Param, name) == nil && !slices.Contains(use.param.Aliases, name) {
			use.param.Aliases = append(slices.Clip(use.param.Aliases), name)
		}
	}
}

func newLayerUse(v *ir.Value, p *ir.Global, kind LayerKind, shape ir.Shape) layerUse {
	name := p.Name
	if i := slices.IndexFunc(p.Aliases, func(alias string) bool { return parent(alias) == v.Scope }); i >= 0 {
		name = p.Aliases[i]
	}
	return layerUse{Adaptable{Module: strings.TrimSuffix(name, ".weight"), Weight: name, Kind: kind, In: shape[0], Out: shape[1]}, p}
}

// matrixBeneath is the parameter with two axes that v is, but for casts and transposes, or nil.
func matrixBeneath(v *ir.Value) (p *ir.Global, transposed bool) {
	for ; v.Rank() == 2 && (v.Op == ir.OpTranspose || v.Op == ir.OpCast); v = v.Args[0] {
		transposed = transposed != (v.Op == ir.OpTranspose && v.Axes[0] == 1)
	}
	if !v.LoadsParam() || v.Rank() != 2 || !v.DType.IsFloat() {
		return nil, false
	}
	return v.Global, transposed
}
