package collective

import (
	"errors"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// InPlace reports whether the kind leaves its result in In, and has no Out.
func (k Kind) InPlace() bool { return k == AllReduce || k == AllMax || k == Broadcast }

// Check says what is wrong with a call in a group of that many ranks.
func (call *Call) Check(ranks int) error {
	outputs := len(call.In)
	if call.Kind.InPlace() {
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
		case AllReduce, AllMax, Broadcast:
		case ReduceScatter:
			err = cover(ranks, call.Out[i], in)
		case AllGather:
			err = cover(ranks, in, call.Out[i])
		case Shift:
			if len(in) != len(call.Out[i]) {
				err = fmt.Errorf("%w: %d bytes are sent and %d received", ErrMismatch, len(in), len(call.Out[i]))
			}
		case AllToAll:
			err = call.checkBlocks(i, ranks)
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
		return fmt.Errorf("%w: %d shards of %d bytes cannot cover a whole of %d", ErrMismatch, ranks, len(shard), len(whole))
	}
	return nil
}

// CheckSubgroup says what is wrong with the list that one rank of a group gives to [Group.Subgroup].
func CheckSubgroup(ranks []int, asker, size int) error {
	listed := make([]bool, size)
	for _, rank := range ranks {
		if rank < 0 || rank >= size {
			return fmt.Errorf("a group of %d has no rank %d", size, rank)
		}
		if listed[rank] {
			return fmt.Errorf("rank %d is listed twice", rank)
		}
		listed[rank] = true
	}
	if !slices.Contains(ranks, asker) {
		return errors.New("it is not among them")
	}
	return nil
}
