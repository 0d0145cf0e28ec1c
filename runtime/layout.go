package runtime

import (
	"context"
	"iter"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// This file reads tensors in the model's form, whole, from the form that a program's layout gives them:
// in one stage or another, sharded, scaled. Each form is a source, so it can be read a chunk at a time.

// namedTensor is a tensor that every rank can name, and the first stage that holds it.
type namedTensor struct {
	*program.Tensor
	stage   int
	inStage []*program.Tensor // its layout in each stage, or nil
}

func (t namedTensor) key() Key { return Key{t.Role, t.Name} }

// catalogueOf lists the tensors of one stage, and the model state of the others.
func catalogueOf(parts []*program.Program, own int) (all []namedTensor, byKey map[Key]namedTensor) {
	byKey = map[Key]namedTensor{}
	for stage, part := range parts {
		for i := range part.Tensors {
			t := namedTensor{Tensor: &part.Tensors[i], stage: stage}
			if stage != own && !isModelState(t.Role) && t.Role != ir.Constant {
				continue
			} else if byKey[t.key()].Tensor == nil {
				t.inStage = make([]*program.Tensor, len(parts))
				all, byKey[t.key()] = append(all, t), t
			}
			byKey[t.key()].inStage[stage] = t.Tensor
		}
	}
	return all, byKey
}

func isModelState(role ir.Role) bool { return persists(role) || role == ir.Grad }

// valueType is the type in which a caller gives and gets a tensor.
func valueType(t *program.Tensor) ir.Type { return weights.ValueType(t.Role, t.WholeType()) }

// slices yields what this rank holds of a tensor.
func (e *Engine) slices(v view) iter.Seq[ir.Slice] { return e.program.Slices(v.layout, e.Rank()) }

// groupsOf lists the groups that a tensor is sharded over.
func groupsOf(t *program.Tensor) (groups []string) {
	for _, group := range append([]string{t.Group}, t.Split...) {
		if group != "" {
			groups = append(groups, group)
		}
	}
	return groups
}

func (e *Engine) factor(v view) view {
	return e.tensors[Key{ir.Scaling, ir.FactorName(v.layout.Role, v.layout.Name)}]
}

// sourceFunc is a source that a function reads.
type sourceFunc struct {
	ir.Type
	read func(dst []byte, first int) error
}

func (s sourceFunc) Stored() ir.Type                    { return s.Type }
func (s sourceFunc) ReadAt(dst []byte, first int) error { return s.read(dst, first) }

// shard is the values of this rank's shard of a tensor, in the elements of its [valueType]. It does not communicate.
func (e *Engine) shard(ctx context.Context, v view) (ir.Source, error) {
	dtype := valueType(v.layout).DType
	if f := e.frozen[Key{v.layout.Role, v.layout.Name}]; f != nil && f.exact != nil {
		return weights.As(f.exact, dtype), nil
	}
	stored := sourceFunc{v.Type, func(dst []byte, first int) error {
		if ctx.Err() != nil {
			return e.fail(context.Cause(ctx))
		} else if err := e.readDevice(ctx, v.layout.Offset+ir.TypeOf(v.DType, first).Bytes(), dst); err != nil {
			return e.fail(err)
		}
		return nil
	}}
	if !v.layout.Scaled {
		return weights.As(stored, dtype), nil
	}
	factor, err := e.clone(ctx, e.factor(v))
	if err != nil {
		return nil, err
	}
	return weights.Scaled(stored, factor.Float(0), dtype), nil
}

// unsharded is a whole tensor with this rank's elements in their positions, and zeros elsewhere.
func (e *Engine) unsharded(ctx context.Context, v view) (ir.Source, error) {
	shard, err := e.shard(ctx, v)
	if err != nil {
		return nil, err
	}
	return weights.Unshard(shard, valueType(v.layout), e.slices(v)), nil
}

// gathered is a tensor in the model's form. Every rank must read the same ranges of it in the same order:
// the ranks that hold it gather each range, and hand it to other stages.
func (e *Engine) gathered(ctx context.Context, t namedTensor) (ir.Source, error) {
	own := weights.Join(valueType(t.Tensor), nil)
	var groups []string
	if t.stage == e.Stage() {
		v := e.tensors[t.key()]
		var err error
		if own, err = e.unsharded(ctx, v); err != nil {
			return nil, err
		}
		groups = groupsOf(v.layout)
	}
	return sourceFunc{own.Stored(), func(dst []byte, first int) error {
		if err := own.ReadAt(dst, first); err != nil {
			return e.fail(err)
		}
		for _, group := range groups {
			if err := e.overlay(ctx, group, dst); err != nil {
				return err
			}
		}
		if !e.pipelined() || !isModelState(t.Role) {
			return nil
		}
		return e.communicate(ctx, program.Pipeline, &collective.Call{Kind: collective.Broadcast, DType: own.Stored().DType, In: [][]byte{dst}, Root: t.stage})
	}}, nil
}

// overlay combines the data of a group's ranks, where each byte is zero on all but one. A sum of integers does that
// exactly, in one collective whatever the sharding.
func (e *Engine) overlay(ctx context.Context, group string, data []byte) error {
	words := data
	if rest := -len(data) & (ir.I64.Size() - 1); rest > 0 {
		words = append(data[:len(data):len(data)], make([]byte, rest)...)
		defer copy(data, words)
	}
	return e.communicate(ctx, group, &collective.Call{Kind: collective.AllReduce, DType: ir.I64, In: [][]byte{words}})
}

// averaged is [Engine.gathered], except that a parameter of which each rank trains its own is their mean.
func (e *Engine) averaged(ctx context.Context, t namedTensor) (ir.Source, error) {
	whole, err := e.gathered(ctx, t)
	if err != nil || !t.Diverges {
		return whole, err
	}
	term := weights.Scaled(whole, 1/float64(e.group.Size()), ir.F32)
	return sourceFunc{term.Stored(), func(dst []byte, first int) error {
		if err := term.ReadAt(dst, first); err != nil {
			return err
		}
		return e.communicate(ctx, ir.World, &collective.Call{Kind: collective.AllReduce, DType: ir.F32, In: [][]byte{dst}})
	}}, nil
}
