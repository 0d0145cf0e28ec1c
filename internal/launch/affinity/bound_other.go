//go:build !linux

package affinity

func bound() (mask []byte, known bool) { return nil, false }
