//go:build !linux || !amd64

package target

func mayUseTiles() bool { return false }
