package runtime

import (
	"context"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/store/weightfile"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// findFrozen returns sources for those frozen parameters of a checkpoint of which the engine has other values. They are
// the model's own or those of the recorded file, and it refuses the checkpoint if rank 0 finds the right hash in neither.
func (e *Engine) findFrozen(ctx context.Context, path string, named []weights.Reference) (map[Key]ir.Source, error) {
	if len(named) == 0 {
		return nil, nil
	}
	own, err := e.identifyFrozen(ctx)
	if err != nil {
		return nil, err
	}
	found, bases := map[Key]ir.Source{}, weightfile.Bases{}
	var absent []weights.Reference
	for _, r := range named {
		if own[r.Name].Hash == r.Hash {
			continue
		}
		key := Key{ir.Param, r.Name}
		// A source that cannot be read is as good as absent.
		if found[key], _, _ = bases.Find(r, slices.Concat([]string{r.Name}, e.named[key].Aliases), e.named[key].Members, e.frozen[key].model); found[key] == nil {
			absent = append(absent, r)
			found[key] = weights.Join(ir.Type{DType: ir.F32, Shape: r.Shape}, nil) // rank 0's values count
		}
	}
	_, err = fromFirst(ctx, e, func() (bool, error) { return true, refuseAbsent(path, absent) })
	return found, err
}

func refuseAbsent(path string, absent []weights.Reference) error {
	names, files := weights.Describe(absent)
	if names == nil {
		return nil
	}
	fix := "they were the model's own, so resume with the model that the run began with"
	if files != nil {
		fix = fmt.Sprintf("they came from %s, which no longer has them; put that file back, or load a copy of it with %v", show.List(files), option.Weights)
	}
	return badinput.Errorf("%s was trained with other values of the frozen parameters %s, which it does not hold; %s", path, show.Names(names), fix)
}
