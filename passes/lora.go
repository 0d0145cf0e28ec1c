package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// Adapter is a LoRA adapter that has been fitted to one model.
type Adapter struct {
	Updates []Update
	Dropout float64  // of each linear update's input
	Whole   []string // the paths of the modules that are trained whole

	// Values has the first value of each factor, and of any parameter or buffer in which the adapter differs from the model.
	Values map[string]ir.Source
}

// Update adds Scale·B·A to the map that a layer computes.
type Update struct {
	Adaptable
	Rank  int
	Scale float64
}

// holder is the whole module that a parameter's name lies in, or "".
func (a *Adapter) holder(name string) string {
	if i := slices.IndexFunc(a.Whole, func(module string) bool { return within(name, module) }); i >= 0 {
		return a.Whole[i]
	}
	return ""
}

// Trains reports whether a parameter is one that a trains. It is false if a is nil.
func (a *Adapter) Trains(name string) bool {
	return a != nil && (a.holder(name) != "" || a.Values[name] != nil && slices.ContainsFunc(a.Updates, func(u Update) bool {
		down, up := u.Factors()
		return name == down || name == up
	}))
}

// Unties reports whether an alias of p becomes a parameter of its own. As in PEFT, a whole module is a copy, which shares nothing.
func (a *Adapter) Unties(p *ir.Global, alias string) bool { return a.holder(alias) != a.holder(p.Name) }

// addAdapter gives each of the adapter's layers its low-rank update, and freezes all that the adapter does not train.
// The factors are ordinary parameters, so no later pass needs a case for them. Their product is never formed, which
// keeps the weight in whatever type it is stored in, and the cost of the update in proportion to its rank.
//
//	matmul(x, transpose(w))  →  add(matmul(x, transpose(w frozen)), matmul(mul(matmul(dropout(x), transpose(a)), scale), transpose(b)))
func addAdapter(c *compilation) {
	a := c.Adapter
	if a == nil {
		return
	}
	for _, p := range c.WithRole(ir.Param) {
		p.Frozen = a.holder(p.Name) == ""
	}
	updates := map[string]Update{}
	for _, u := range a.Updates {
		down, up := u.Factors()
		c.Declare(ir.Param, down, ir.TypeOf(ir.F32, u.Rank, u.In))
		c.Declare(ir.Param, up, ir.TypeOf(ir.F32, u.Out, u.Rank))
		updates[u.key()] = u
	}
	for _, f := range c.Funcs {
		adaptFunc(c.Module, f, updates, a.Dropout)
	}
	for _, p := range c.WithRole(ir.Param) {
		for _, alias := range p.Aliases {
			if a.Unties(p, alias) {
				untie(c.Module, p, alias).Frozen = a.holder(alias) == ""
			}
		}
	}
	for _, g := range slices.Concat(c.WithRole(ir.Param), c.WithRole(ir.Buffer)) {
		for _, name := range append([]string{g.Name}, g.Aliases...) {
			if value := a.Values[name]; value != nil {
				g.Init = value
			}
		}
	}
}

func adaptFunc(m *ir.Module, f *ir.Func, updates map[string]Update, dropout float64) {
	uses, stream := layerUses(f), 0
	for _, v := range f.Values {
		stream = max(stream, v.Stream)
	}
	f.Edit(m, func(b *ir.Builder, v *ir.Value) *ir.Value {
		use, isLayer := uses[v]
		u, adapted := updates[use.key()]
		if !isLayer || !adapted || u.Weight != use.Weight {
			return nil
		}
		first, second := u.Factors()
		factor := func(name string) *ir.Value { return b.Transpose(b.Load(m.Global(ir.Param, name)), 1, 0) }
		if use.Kind != u.Kind { // the weight is applied backwards here, as in a tied autoencoder, and so is its update
			first, second = second, first
			factor = func(name string) *ir.Value { return b.Load(m.Global(ir.Param, name)) }
		}
		times := func(x *ir.Value, name string) *ir.Value {
			return b.Emit(ir.Value{Op: ir.OpMatMul, Args: []*ir.Value{x, factor(name)}, Attrs: ir.Attrs{Float32: v.Float32}})
		}
		var low *ir.Value
		if u.Kind == Embedding {
			low = b.Reshape(b.Gather(factor(first), v.Args[1]), v.Args[1].Size(), u.Rank)
		} else {
			x := b.Cast(v.Args[0], ir.F32)
			if stream++; dropout > 0 { // the builder would choose a stream that a later op has
				x = b.Emit(ir.Value{Op: ir.OpDropout, Args: []*ir.Value{x}, Attrs: ir.Attrs{Rate: dropout, Stream: stream}})
			}
			low = times(x, first)
		}
		update := b.Cast(b.Reshape(times(b.Scale(low, u.Scale), second), v.Shape...), v.DType)
		return b.Add(b.Emit(*v), update)
	})
}

// untie makes an alias of p a parameter of its own, which the ops of the alias's module then read.
func untie(m *ir.Module, p *ir.Global, alias string) *ir.Global {
	own := m.Declare(ir.Param, alias, p.Type)
	own.Init, p.Aliases = p.Init, slices.DeleteFunc(slices.Clone(p.Aliases), func(name string) bool { return name == alias })
	for _, f := range m.Funcs {
		f.Edit(m, func(b *ir.Builder, v *ir.Value) *ir.Value {
			for i, arg := range v.Args {
				if arg.Op == ir.OpLoad && arg.Global == p && within(v.Scope, parent(alias)) {
					v.Args[i] = b.Load(own)
				}
			}
			return nil
		})
	}
	return own
}
