// Package affinity tells which cores a launcher has bound this process to.
package affinity

import "bytes"

const mostCores = 1024

// Mask has a bit for each core that this process may run on. Its length is the same on every machine.
func Mask() []byte {
	if mask, known := bound(); known {
		return mask
	}
	return bytes.Repeat([]byte{0xff}, mostCores/8)
}

// Overlap reports whether two masks have a core in common.
func Overlap(a, b []byte) bool {
	for i := range a {
		if a[i]&b[i] != 0 {
			return true
		}
	}
	return false
}
