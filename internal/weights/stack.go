package weights

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
)

// A program holds the weights of a layer's experts as one parameter, a stack. Files of weights hold each of its members apart.

// Stack is a source with some sources of one shape along a new first axis. It is float32 unless they have one element type.
func Stack(members []ir.Source) ir.Source {
	t := members[0].Stored()
	excerpts := make([]Excerpt, len(members))
	for i, s := range members {
		if excerpts[i] = ExcerptOf(s, Run{0, i * t.Size(), t.Size()}); s.Stored().DType != t.DType {
			t.DType = ir.F32
		}
	}
	return stack{joined{ir.TypeOf(t.DType, slices.Concat([]int{len(members)}, t.Shape)...), excerpts}}
}

type stack struct{ joined }

func (s stack) origin() Origin {
	first := OriginOf(s.excerpts[0].source)
	if slices.ContainsFunc(s.excerpts, func(x Excerpt) bool { return OriginOf(x.source) != first }) {
		return Origin{}
	}
	return first
}

// Unstack gives each slice of the first axis of s under its name.
func Unstack(names []string, s ir.Source) map[string]ir.Source {
	members := make(map[string]ir.Source, len(names))
	for i, name := range names {
		t := ir.TypeOf(s.Stored().DType, s.Stored().Shape[1:]...)
		members[name] = Join(t, []Excerpt{ExcerptOf(s, Run{i * t.Size(), 0, t.Size()})})
	}
	return members
}

// FindStack stacks the tensors that have some names. It returns nil unless there are some, and all are there with one shape.
func FindStack(tensors map[string]ir.Source, names []string) ir.Source {
	var members []ir.Source
	for _, name := range names {
		s := tensors[name]
		if s == nil || members != nil && !s.Stored().Shape.Equal(members[0].Stored().Shape) {
			return nil
		}
		members = append(members, s)
	}
	if members == nil {
		return nil
	}
	return Stack(members)
}

// Restack replaces, among some tensors, the members of each of a model's stacks by that stack.
func Restack(tensors map[string]ir.Source, model []*ir.Global) {
	for _, g := range model {
		if s := FindStack(tensors, g.Members); s != nil {
			for _, name := range g.Members {
				delete(tensors, name)
			}
			tensors[g.Name] = s
		}
	}
}

// Unstacked lists some weights with each stack replaced by its members, which have only names and types.
func Unstacked(model ...*ir.Global) (apart []*ir.Global) {
	for _, g := range model {
		if g.Members == nil {
			apart = append(apart, g)
		}
		for _, name := range g.Members {
			whole := g.WholeType()
			apart = append(apart, &ir.Global{Role: g.Role, Name: name, Type: ir.TypeOf(whole.DType, whole.Shape[1:]...)})
		}
	}
	return apart
}

// asStored lists a model's weights as some tensors hold them. A checkpoint keeps a stack whole.
func asStored(model []*ir.Global, tensors map[string]ir.Source) (stored []*ir.Global) {
	for _, g := range model {
		if tensors[g.Name] != nil {
			stored = append(stored, g)
		} else {
			stored = append(stored, Unstacked(g)...)
		}
	}
	return stored
}

// restackTaken is [Restack] for the tensors that were taken from a file. It refuses a part of a stack.
func restackTaken(path string, taken map[string]ir.Source, model []*ir.Global) error {
	Restack(taken, model)
	for _, g := range model {
		if i := slices.IndexFunc(g.Members, func(name string) bool { return taken[name] != nil }); i >= 0 {
			return badinput.Errorf("%s has %q, but not the same weight of every other expert; give all of them, or keep the model's for all", path, g.Members[i])
		}
	}
	return nil
}
