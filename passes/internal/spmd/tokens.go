package spmd

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// This file splits the tokens. That is all of sequence parallelism, and under tensor parallelism it is how the norms and the
// residual stream between two regions are shared out.

// splitTokens gives the ops that have no form the one that follows the tokens.
func (p *plan) splitTokens() {
	if p.Tokens == NoTokens {
		return
	}
	following, gathered := p.followTokens(), map[*ir.Value]bool{}
	for v, f := range p.forms {
		for i, x := range v.Operands() {
			gathered[x] = gathered[x] || p.isActivation(x) && f.operands[i].is(whole)
		}
	}
	p.keepRoutesTogether(following)
	stays := map[*ir.Value]bool{} // whole, since splitting it again would only cost a second gather
	for _, v := range p.ops() {
		if f, planned := p.forms[v]; planned || !p.isActivation(v) {
			stays[v] = planned && f.result.is(whole)
			continue
		}
		onWhole := func(x *ir.Value) bool { return stays[x] || multiplies(v) && gathered[x] }
		activations := slices.DeleteFunc(slices.Clone(v.Operands()), func(x *ir.Value) bool { return !p.isActivation(x) })
		stays[v] = len(activations) > 0 && !slices.ContainsFunc(activations, func(x *ir.Value) bool { return !onWhole(x) })
		if f, follows := following[v]; follows && v.Op == ir.OpAttention {
			p.forms[v], stays[v] = p.attentionForm(v, f), false
		} else if follows && !stays[v] {
			p.forms[v] = f
		}
	}
}

// followTokens finds the form of each op that the tokens pass through, as if no weight were split.
func (p *plan) followTokens() map[*ir.Value]form {
	following := map[*ir.Value]form{}
	var back func(v *ir.Value, l layout)
	back = func(v *ir.Value, l layout) {
		if _, reached := following[v]; reached || !l.isSplit() || p.origins[v]&fromData == 0 {
			return
		}
		if v.Op == ir.OpLoad {
			following[v] = form{result: l}
		} else if f, ok := follow(v, theResult, l); ok {
			following[v] = f
			for i, x := range v.Operands() {
				back(x, f.operands[i])
			}
		}
	}
	for _, seed := range tokenAxes(p.f, p.Tokens) {
		n := seed.of.Dim(seed.axis)
		if p.Tokens == ByPosition && n%p.Periods == 0 && n > p.Periods {
			n /= p.Periods
		}
		back(seed.of, along(seed.axis, n, n, p.ranks()))
	}
	for _, v := range p.ops() {
		_, reached := following[v]
		for i, x := range v.Operands() {
			if l := following[x].result; l.isSplit() && !reached {
				if f, ok := follow(v, i, l); ok && (f.result.isSplit() || following[v].operands == nil) {
					following[v], reached = f, f.result.isSplit()
				}
			}
		}
	}
	return following
}

// tokenAxis is the annotation that an axis of a value counts tokens.
type tokenAxis struct {
	of   *ir.Value
	axis int
}

// tokenAxes finds the samples in the inputs. A sequence is what an attention's queries run along, or else the second axis of the inputs.
func tokenAxes(f *ir.Func, tokens Tokens) []tokenAxis {
	var queries, inputs []tokenAxis
	for _, v := range f.Values {
		isInput := v.Op == ir.OpLoad && v.Global.Role == ir.Input
		switch {
		case v.Size() == 0:
		case tokens == BySample:
			if isInput && v.Rank() > 0 && v.Dim(0) > 1 {
				inputs = append(inputs, tokenAxis{v, 0})
			}
		case (v.Op == ir.OpAttention || v.Op == ir.OpSoftmax && v.Rank() > 2) && v.Dim(-2) > 1:
			queries = append(queries, tokenAxis{v, v.Rank() - 2})
		case isInput && (v.Rank() == 3 || v.Rank() == 2 && v.DType.IsInt()) && v.Dim(1) > 1:
			inputs = append(inputs, tokenAxis{v, 1})
		}
	}
	if queries != nil {
		return queries
	}
	return inputs
}

// Length is the number of positions in the first sequence that f works on, or 0 if it has none.
func Length(f *ir.Func) int {
	if axes := tokenAxes(f, ByPosition); axes != nil {
		return axes[0].of.Dim(axes[0].axis)
	}
	return 0
}

// attentionForm chooses how to run an attention whose tokens are split. Trading them for heads or samples, as Ulysses does, moves the
// least. With too few of those for the ranks, each keeps its queries and gathers the keys, and the last has twice a causal share.
func (p *plan) attentionForm(v *ir.Value, byToken form) form {
	queries := v.Rank() - 2
	if byToken.result.axis != queries {
		return byToken
	}
	best, least := byToken, byToken.result.share(p.ranks())
	if v.Causal {
		least *= 2
	}
	for axis, n := range v.Shape[:queries] {
		if l := along(axis, n, n, p.ranks()); n > 1 && (l.share(p.ranks()) < least || !l.isPadded(p.ranks())) {
			best, _ = follow(v, theResult, l)
			least = l.share(p.ranks())
		}
	}
	return best
}

func routes(v *ir.Value) bool {
	return v.Op == ir.OpPermute || v.Op == ir.OpUnpermute || v.Op == ir.OpGroupEnds
}

// keepRoutesTogether plans the ops between a permute and its unpermute. Each rank may sort its own rows only if they all
// follow those rows, and meet no others. Otherwise they take all the rows.
func (p *plan) keepRoutesTogether(following map[*ir.Value]form) {
	keysOf, sections := map[*ir.Value]*ir.Value{}, map[*ir.Value][]*ir.Value{}
	for _, v := range p.ops() {
		for _, x := range v.Operands() {
			if keysOf[x] != nil && x.Op != ir.OpUnpermute {
				keysOf[v] = keysOf[x]
			}
		}
		if routes(v) {
			keysOf[v] = v.Args[len(v.Args)-1]
		}
		if keys := keysOf[v]; keys != nil {
			sections[keys] = append(sections[keys], v)
		}
	}
	strays := func(v *ir.Value) bool {
		f, follows := following[v]
		if _, planned := p.forms[v]; planned || !follows || f.result.partial != (v.Op == ir.OpGroupEnds) {
			return true
		}
		for i, x := range v.Operands() {
			l, sorted := f.operands[i], keysOf[x] == keysOf[v] && x.Op != ir.OpUnpermute
			if sorted || x == keysOf[v] {
				if l.is(whole) || !l.is(following[x].result) {
					return true
				}
			} else if l.isSplit() && !routes(v) {
				return true
			}
		}
		return false
	}
	for _, section := range sections {
		local := !slices.ContainsFunc(section, strays)
		for _, v := range section {
			if local {
				p.forms[v] = following[v]
			} else {
				p.forms[v] = p.formOf(v)
			}
		}
	}
}
