package runtime

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/ir"
)

// outcome is what one rank made of a file operation. It may have come from another process.
type outcome[T any] struct {
	Value                 T
	Message               string
	Bad, Damaged, Changed bool
}

func (o outcome[T]) Error() string { return o.Message }

func (o outcome[T]) Is(target error) bool {
	return o.Bad && target == badinput.Err || o.Damaged && target == checkpoint.ErrDamaged || o.Changed && target == mapfile.ErrChanged
}

// share gives every rank the values of all. If any had an error, all get the lowest such rank's, and so all
// take the same turn next. That leaves the engine as it was: only a failure to communicate is final.
func share[T any](ctx context.Context, e *Engine, value T, failure error) ([]T, error) {
	if ctx.Err() != nil && e.failure == nil {
		return nil, e.fail(context.Cause(ctx))
	}
	own := outcome[T]{
		Value: value, Bad: errors.Is(failure, badinput.Err), Damaged: errors.Is(failure, checkpoint.ErrDamaged), Changed: errors.Is(failure, mapfile.ErrChanged),
	}
	if failure != nil {
		own.Message = failure.Error()
	}
	text, err := json.Marshal(own)
	if err != nil {
		return nil, e.fail(err)
	}
	texts, err := e.gatherTexts(ctx, text)
	if err != nil {
		return nil, err
	}
	values := make([]T, len(texts))
	for rank, text := range texts {
		var theirs outcome[T]
		if err := json.Unmarshal(text, &theirs); err != nil {
			return nil, e.fail(err)
		} else if theirs.Message != "" {
			return nil, theirs
		}
		values[rank] = theirs.Value
	}
	return values, nil
}

// fromFirst runs do on rank 0, and gives every rank its result.
func fromFirst[T any](ctx context.Context, e *Engine, do func() (T, error)) (value T, err error) {
	if e.Rank() == 0 && e.failure == nil {
		value, err = do()
	}
	values, err := share(ctx, e, value, err)
	if err != nil {
		return value, err
	}
	return values[0], nil
}

// gatherTexts returns each rank's text, which must not end in a zero byte.
func (e *Engine) gatherTexts(ctx context.Context, own []byte) (texts [][]byte, err error) {
	word := ir.I32.Size()
	words := binary.LittleEndian.AppendUint32(nil, uint32((len(own)+word-1)/word))
	if err := e.communicate(ctx, ir.World, &collective.Call{Kind: collective.AllMax, DType: ir.I32, In: [][]byte{words}}); err != nil {
		return nil, err
	}
	row := make([]byte, int(binary.LittleEndian.Uint32(words))*word)
	copy(row, own)
	all := make([]byte, len(row)*e.group.Size())
	err = e.communicate(ctx, ir.World, &collective.Call{Kind: collective.AllGather, DType: ir.I32, In: [][]byte{row}, Out: [][]byte{all}})
	for rank := range e.group.Size() {
		texts = append(texts, bytes.TrimRight(all[rank*len(row):][:len(row)], "\x00"))
	}
	return texts, err
}
