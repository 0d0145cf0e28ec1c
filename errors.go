package dscc

import (
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/parity"
	"github.com/dscc-dev/dscc/internal/train"
)

// Test for these errors with [errors.Is]. Those of an engine are in package runtime.
var (
	// ErrBadInput matches every error that a change to a file or an option would fix.
	ErrBadInput = badinput.Err
	// ErrDiffers means that a model does not compute what its record says that PyTorch did.
	ErrDiffers = parity.ErrDiffers
	// ErrDiverged means that training ended with weights far worse than earlier ones. They are not saved.
	ErrDiverged = train.ErrDiverged
	// ErrInputChanged means that a file of data or weights was written to while it was in use.
	ErrInputChanged = driver.ErrInputChanged
	// ErrNotFinite means that a loss or a prediction is NaN or infinite.
	ErrNotFinite = train.ErrNotFinite
)
