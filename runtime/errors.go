package runtime

import (
	"errors"
	"fmt"
)

// ErrOrder means that a call is not legal at this point. The engine is unchanged.
var ErrOrder = errors.New("illegal order of calls")

// These are kinds of [ErrOrder], which matches them all.
var (
	// ErrUnreduced means that a call needs gradients that are summed over the ranks, and they are not.
	ErrUnreduced = fmt.Errorf("%w: the gradients are not reduced", ErrOrder)
	// ErrNoSyncIncompatible means that the program has no backward pass without reductions.
	ErrNoSyncIncompatible = fmt.Errorf("%w: NoSync is not available", ErrOrder)
	// ErrNoSyncReentry means that NoSync was called inside NoSync.
	ErrNoSyncReentry = fmt.Errorf("%w: no_sync context manager reentry is unsupported", ErrOrder)
	// ErrStepInNoSync means that Step was called inside NoSync.
	ErrStepInNoSync = fmt.Errorf("%w: It is illegal to call Engine.step() inside no_sync context manager", ErrOrder)
)

var (
	// ErrNoProgress means that step after step was skipped.
	ErrNoProgress = errors.New("training makes no progress")
	// ErrMinLossScale means that the gradients overflowed at the smallest loss scale. It is a kind of [ErrNoProgress].
	ErrMinLossScale = fmt.Errorf("%w: the gradients overflow even at the minimum loss scale", ErrNoProgress)
	// ErrClosed means that the engine has been closed.
	ErrClosed = errors.New("the engine is closed")
)

// MaxSkips is the number of steps in a row that may be skipped before Step gives up.
const MaxSkips = 100

// NoProgress is the [ErrNoProgress] for a number of steps in a row that were all skipped.
func NoProgress(steps int) error {
	return fmt.Errorf("%w: %d steps in a row were skipped, because the gradient was not finite or no label counted; "+
		"check the data and the weights, or lower the learning rate (in fp16, fp16.initial_scale_power)", ErrNoProgress, steps)
}
