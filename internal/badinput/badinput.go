// Package badinput marks the errors that the user can fix by changing a file or a flag,
// so that they can be told from a run that failed.
package badinput

import (
	"errors"
	"fmt"
)

// Err matches, under [errors.Is], every error that this package marked.
var Err = errors.New("bad input")

type marked struct{ error }

func (m marked) Unwrap() error      { return m.error }
func (marked) Is(target error) bool { return target == Err }

// Errorf is [fmt.Errorf] for bad input. The message should name the cause and the fix.
func Errorf(format string, args ...any) error {
	return marked{fmt.Errorf(format, args...)}
}
