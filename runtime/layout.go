package runtime

import (
	"context"
	"math"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// This file moves tensors between the model's form, whole, and the form that a program's layout gives
// them: in one stage or another, sharded, scaled.

// entry is a tensor that every rank can name, and the first stage that holds it.
type entry struct {
	*program.Tensor
	stage int
}

func (t entry) key() Key { return Key{t.Role, t.Name} }

// catalogue lists the tensors of one stage, and the model state of the others.
func catalogue(parts []*program.Program, own int) (all []entry, byKey map[Key]entry) {
	byKey = map[Key]entry{}
	for stage, part := range parts {
		for i := range part.Tensors {
			t := entry{&part.Tensors[i], stage}
			if byKey[t.key()].Tensor == nil && (stage == own || isModelState(t.Role) || t.Role == ir.Constant) {
				all, byKey[t.key()] = append(all, t), t
			}
		}
	}
	return all, byKey
}

func isModelState(role ir.Role) bool { return persists(role) || role == ir.Grad }

// write gives each rank that holds a tensor its part of rank 0's value. A constant is part of this
// rank's program and stays its own, or ranks that compare their programs would all compare rank 0's.
func (e *Engine) write(ctx context.Context, t entry, value *ir.Tensor) error {
	place, held := e.tensors[t.key()]
	if t.Role == ir.Constant {
		if held {
			e.store(place, value.Data)
		}
		return nil
	}
	whole := place.Data
	if whole == nil || t.Sharded() || t.Scaled {
		whole = make([]byte, len(value.Data))
	}
	if e.Rank() == 0 {
		copy(whole, value.Data)
	}
	err := e.communicate(ctx, ir.World, &collective.Call{Kind: collective.Broadcast, DType: value.DType, In: [][]byte{whole}})
	if err != nil || !held {
		return err
	}
	own := ir.Tensor{Type: ir.Type{DType: value.DType, Shape: place.Shape}, Data: whole}
	if group := place.layout.Group; group != "" {
		first := e.groups[group].Rank() * own.Bytes()
		own.Data = make([]byte, own.Bytes())
		copy(own.Data, whole[min(first, len(whole)):])
	}
	if t.Scaled {
		e.writeScaled(place, &own)
	} else {
		e.store(place, own.Data)
	}
	return nil
}

// writeScaled stretches a value, by a power of two, to fill the range of the type that it is stored in.
func (e *Engine) writeScaled(place view, value *ir.Tensor) {
	amax := 0.0
	for i := range value.Size() {
		amax = max(amax, math.Abs(value.Float(i)))
	}
	scale := math.Ldexp(1, min(max(math.Ilogb(place.DType.Max()/amax), -100), 100))
	stored, factor := ir.NewTensor(place.Type), e.factor(place)
	for i := range value.Size() {
		stored.SetFloat(i, value.Float(i)*scale)
	}
	e.store(place, stored.Data)
	e.store(factor, ir.TensorOf(factor.Type, 1/scale).Data)
}

func (e *Engine) factor(place view) view {
	return e.tensors[Key{ir.Scaling, ir.FactorName(place.layout.Role, place.layout.Name)}]
}

// read returns a copy of a tensor in the model's form. The ranks that hold it gather it, and hand it to other stages.
func (e *Engine) read(ctx context.Context, t entry) (whole *ir.Tensor, err error) {
	if t.stage == e.Stage() {
		whole, err = e.gather(ctx, e.tensors[t.key()])
	} else {
		whole = ir.NewTensor(ownType(t.WholeType()))
	}
	if err == nil && e.pipelined() && isModelState(t.Role) {
		call := &collective.Call{Kind: collective.Broadcast, DType: whole.DType, In: [][]byte{whole.Data}, Root: t.stage}
		err = e.communicate(ctx, program.Pipeline, call)
	}
	if err != nil {
		return nil, err
	}
	return whole, nil
}

func (e *Engine) gather(ctx context.Context, place view) (*ir.Tensor, error) {
	own, err := e.clone(ctx, place)
	if err != nil {
		return nil, err
	}
	if place.layout.Scaled {
		factor, err := e.clone(ctx, e.factor(place))
		if err != nil {
			return nil, err
		}
		own = scaled(own, factor.Float(0))
	}
	if !place.layout.Sharded() {
		return own, nil
	}
	whole := ir.NewTensor(ownType(place.layout.WholeType()))
	call := &collective.Call{Kind: collective.AllGather, DType: own.DType, In: [][]byte{own.Data}, Out: [][]byte{whole.Data}}
	return whole, e.communicate(ctx, place.layout.Group, call)
}

// ownType is a copy of t that a caller may change.
func ownType(t ir.Type) ir.Type { return ir.TypeOf(t.DType, append([]int(nil), t.Shape...)...) }
