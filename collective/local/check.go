package local

import (
	"fmt"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// check says what is wrong with a call in a group of that many ranks.
func check(call *collective.Call, ranks int) error {
	outputs := len(call.In)
	if inPlace(call.Kind) {
		outputs = 0
	}
	if len(call.Out) != outputs {
		return fmt.Errorf("%s of %d inputs needs %d outputs, not %d", call.Kind, len(call.In), outputs, len(call.Out))
	}
	if call.Root < 0 || call.Root >= ranks {
		return fmt.Errorf("a group of %d has no rank %d to be the root of %s", ranks, call.Root, call.Kind)
	}
	for _, buffers := range [...][][]byte{call.In, call.Out} {
		for _, b := range buffers {
			if call.DType == ir.Void || len(b)%call.DType.Size() != 0 {
				return fmt.Errorf("%d bytes are not a whole number of %v elements", len(b), call.DType)
			}
		}
	}
	for i, in := range call.In {
		var err error
		switch call.Kind {
		case collective.AllReduce, collective.AllMax, collective.Broadcast:
		case collective.ReduceScatter:
			err = cover(ranks, call.Out[i], in)
		case collective.AllGather:
			err = cover(ranks, in, call.Out[i])
		case collective.Shift:
			if len(in) != len(call.Out[i]) {
				err = fmt.Errorf("%w: %d bytes are sent and %d received", collective.ErrMismatch, len(in), len(call.Out[i]))
			}
		default:
			return fmt.Errorf("%q is not a kind of collective", call.Kind)
		}
		if err != nil {
			return fmt.Errorf("buffer %d of %s: %w", i, call.Kind, err)
		}
	}
	return nil
}

func cover(ranks int, shard, whole []byte) error {
	if ranks*len(shard) < len(whole) {
		return fmt.Errorf("%w: %d shards of %d bytes cannot cover a whole of %d", collective.ErrMismatch, ranks, len(shard), len(whole))
	}
	return nil
}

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
