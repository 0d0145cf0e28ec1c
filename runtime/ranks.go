package runtime

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/dscc-dev/dscc/collective"
)

// RunRanks calls run on a goroutine for each member of a group, and closes each member when its call
// returns. When one fails, the context of the others is cancelled and their collectives end. The
// result is the error that started it, and not one of those that followed from it.
func RunRanks(ctx context.Context, members []collective.Group, run func(context.Context, collective.Group) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	errs := make([]error, len(members))
	var ranks sync.WaitGroup
	for rank, group := range members {
		ranks.Go(func() {
			if err := run(ctx, group); err != nil {
				errs[rank] = err
				group.Abort(err)
				cancel(fmt.Errorf("%w by rank %d: %w", collective.ErrAborted, group.Rank(), err))
			}
			errs[rank] = errors.Join(errs[rank], group.Close())
		})
	}
	ranks.Wait()
	var consequence error
	for _, err := range errs {
		switch {
		case err == nil:
		case !errors.Is(err, collective.ErrAborted) && !errors.Is(err, context.Canceled):
			return err
		case consequence == nil:
			consequence = err
		}
	}
	return consequence
}
