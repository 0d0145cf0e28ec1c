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

// Complete adds to a checkpoint's tensors the frozen parameters that it only names. It takes each from the model, or
// else from the file that the run read it from, and only if the hashes agree. It refuses a checkpoint with any that it
// cannot find, unless a glob allows the model's own values for them.
func Complete(file *weights.File, model []*ir.Global, globs []string, warn func(string)) error {
	globals := map[string]*ir.Global{}
	for _, g := range model {
		for _, name := range append([]string{g.Name}, g.Aliases...) {
			globals[name] = g
		}
	}
	allowed, bases := glob.Compile(globs...), map[string]map[string]ir.Source{}
	var absent, elsewhere []weights.Reference
	for _, r := range file.Frozen {
		g := cmp.Or(globals[r.Name], &ir.Global{Name: r.Name})
		names := append([]string{r.Name, g.Name}, g.Aliases...)
		source, err := firstMatch(r, g.Init)
		if source == nil && err == nil && r.File != "" {
			if _, opened := bases[r.File]; !opened {
				bases[r.File] = openBase(r.File)
			}
			var candidates []ir.Source
			for _, name := range slices.Compact(names) {
				candidates = append(candidates, bases[r.File][name])
			}
			if source, err = firstMatch(r, candidates...); source != nil {
				elsewhere = append(elsewhere, r)
			}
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

func firstMatch(r weights.Reference, candidates ...ir.Source) (ir.Source, error) {
	for _, s := range candidates {
		if matches, err := r.Matches(s); err != nil {
			return nil, err
		} else if matches {
			return s, nil
		}
	}
	return nil, nil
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
		fix = fmt.Sprintf("they came from %s, which no longer has them; put that back, or resume the run with a copy of it as %v and write whole weights with %v",
			show.List(files), option.Weights, option.Save)
	}
	return badinput.Errorf("%s does not hold the frozen parameters %s, and the model does not have the values that it was trained with; %s", path, show.Names(names), fix)
}
