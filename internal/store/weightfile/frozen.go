package weightfile

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/glob"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// Complete adds to a checkpoint's tensors the frozen parameters that it only names. It takes each from the model,
// from original, which may be nil and is the weights that the model came with, or else from the file that the run read
// it from, and only if the hashes agree. It refuses a checkpoint with any that it cannot find, unless a glob allows
// the model's own values for them.
func Complete(file *weights.File, model []*ir.Global, original map[string]ir.Source, globs []string, warn func(string)) error {
	globals := map[string]*ir.Global{}
	for _, g := range model {
		for _, name := range append([]string{g.Name}, g.Aliases...) {
			globals[name] = g
		}
	}
	allowed, bases := glob.Compile(globs...), Bases{}
	var absent, elsewhere []weights.Reference
	for _, r := range file.Frozen {
		g := cmp.Or(globals[r.Name], &ir.Global{Name: r.Name})
		names := append([]string{r.Name, g.Name}, g.Aliases...)
		source, inBase, err := bases.Find(r, names, g.Members, g.Init, original[g.Name])
		if inBase {
			elsewhere = append(elsewhere, r)
		}
		switch {
		case err != nil:
			return err
		case source != nil:
			file.Tensors[r.Name] = source
		case !slices.ContainsFunc(names, allowed):
			absent = append(absent, r)
		}
	}
	if absent != nil {
		return refuseAbsent(file.Path, absent)
	}
	if _, files := weights.Describe(elsewhere); files != nil {
		warn(fmt.Sprintf("the frozen parameters of %s are those of %s", file.Path, show.List(files)))
	}
	return nil
}

// Bases holds the tensors of the files that checkpoints name, by path, so that each is opened once.
type Bases map[string]map[string]ir.Source

// Find returns the first source with the values that r names, or nil. It tries some candidates, which may be nil, and
// then the tensors of r's file that have one of some names, or are the members of a stack. One that cannot be read is an error only if none matches.
func (b Bases) Find(r weights.Reference, names, members []string, candidates ...ir.Source) (found ir.Source, inBase bool, err error) {
	if found, err = firstMatch(r, candidates); found != nil || r.File == "" {
		return found, false, err
	}
	if _, opened := b[r.File]; !opened {
		b[r.File] = openBase(r.File)
	}
	stored := []ir.Source{weights.FindStack(b[r.File], members)}
	for _, name := range slices.Compact(slices.Clone(names)) {
		stored = append(stored, b[r.File][name])
	}
	found, unreadable := firstMatch(r, stored)
	if found != nil {
		return found, true, nil
	}
	return nil, false, cmp.Or(err, unreadable)
}

func firstMatch(r weights.Reference, candidates []ir.Source) (_ ir.Source, unreadable error) {
	for _, s := range candidates {
		matches, err := r.Matches(s)
		if matches {
			return s, nil
		}
		unreadable = cmp.Or(unreadable, err)
	}
	return nil, unreadable
}

// openBase returns the tensors of a file that a checkpoint names, or nil if that is gone or is something else now.
func openBase(path string) map[string]ir.Source {
	if !isRegular(path) {
		return nil
	}
	file, err := Open(path, nil)
	if err != nil {
		return nil
	}
	return file.Tensors
}

func refuseAbsent(path string, absent []weights.Reference) error {
	names, files := weights.Describe(absent)
	fix := "they were the model's own, so use the model that the run began with"
	if files != nil {
		fix = fmt.Sprintf("they came from %s, which no longer has them; put that file back, or load a copy of it with %v, resume the run, and write whole weights with %v",
			show.List(files), option.Weights, option.Save)
	}
	return badinput.Errorf("%s does not hold the frozen parameters %s, and the model does not have the values that it was trained with; %s", path, show.Names(names), fix)
}
