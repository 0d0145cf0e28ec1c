package local

import (
	"fmt"

	"github.com/dscc-dev/dscc/collective"
)

// difference names the first thing on which two calls disagree, if any, and gives both values.
func difference(a, b *collective.Call) (what string, inA, inB any) {
	switch {
	case a.Kind != b.Kind:
		return "the kind", a.Kind, b.Kind
	case a.DType != b.DType:
		return "the element type", a.DType, b.DType
	case a.Distance != b.Distance:
		return "the distance", a.Distance, b.Distance
	case a.Root != b.Root:
		return "the root", a.Root, b.Root
	case a.RowBytes != b.RowBytes:
		return "the size in bytes of a row", a.RowBytes, b.RowBytes
	}
	if what, inA, inB = sizeDifference("input", a.In, b.In); what != "" {
		return what, inA, inB
	}
	return sizeDifference("output", a.Out, b.Out)
}

func sizeDifference(role string, a, b [][]byte) (what string, inA, inB any) {
	if len(a) != len(b) {
		return "the number of " + role + "s", len(a), len(b)
	}
	for i := range a {
		if len(a[i]) != len(b[i]) {
			return fmt.Sprintf("the size in bytes of %s %d", role, i), len(a[i]), len(b[i])
		}
	}
	return "", nil, nil
}
