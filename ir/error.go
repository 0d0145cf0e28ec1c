package ir

import "fmt"

// malformed carries an error out of a chain of builder calls, which would be unreadable if each returned one.
type malformed struct{ error }

// Fail abandons the IR being built. The nearest [Try] returns the message as an error.
func Fail(format string, args ...any) { panic(malformed{fmt.Errorf(format, args...)}) }

// Try runs code that builds IR, and returns the first mistake in it as an error.
func Try(build func()) (err error) {
	defer func() {
		switch r := recover().(type) {
		case nil:
		case malformed:
			err = r.error
		default:
			panic(r)
		}
	}()
	build()
	return nil
}
