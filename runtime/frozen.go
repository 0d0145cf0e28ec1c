package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// A frozen parameter has no master, so the arena may hold only a rounded copy of it. This file keeps track of where
// its exact values are, for saving, and of their hash, by which a checkpoint names them.

// frozen is what an engine knows of one frozen parameter.
type frozen struct {
	origin   weights.Origin // when it was loaded; rank 0's counts
	source   ir.Source      // the whole, if that origin lasts
	model    ir.Source      // the model's own values, if they are known
	exact    ir.Source      // this rank's shard, if the arena has it rounded
	hash     *weights.Hash  // of this rank's shard, once it is known
	replaced bool           // it no longer has the values of the first load
}

// Inexact is the error for values of a frozen parameter that its storage would round, where nothing asked for that.
func Inexact(name string, stored ir.DType) error {
	return badinput.Errorf("the frozen parameter %q was compiled as %v, as the model's own values are, and those given need more bits; "+
		"compile the model with dscc.frozen_dtype set to fp32", name, stored)
}

// checkExact refuses a value, which may be nil, that a tensor must not round.
func checkExact(t *program.Tensor, value ir.Source) error {
	if !t.Exact || value == nil {
		return nil
	}
	exact, err := weights.Holds(t.DType, value)
	if err == nil && !exact {
		return Inexact(t.Name, t.DType)
	}
	return err
}

// setFrozen takes note of a frozen parameter's new shard and the whole that it is from, which may be nil, and reports whether the ranks must write theirs.
// Values that are the same as before keep their origin, so that restoring a snapshot does not make checkpoints larger.
func (e *Engine) setFrozen(ctx context.Context, t namedTensor, shard, whole ir.Source, borrowed bool) (changed bool, err error) {
	v, before := e.tensors[t.key()], e.frozen[t.key()]
	next := &frozen{origin: weights.OriginOf(whole), replaced: before != nil}
	if next.origin.Lasting {
		next.source = whole
	}
	if before != nil {
		next.model = before.model
	}
	rounded := shard != nil && v.DType != ir.F32 && (v.layout.Scaled || v.DType != shard.Stored().DType)
	if shard != nil && (before != nil || rounded && e.trains) { // now, so that checkpoints do not depend on the source
		hash, err := weights.HashShard(weights.As(shard, ir.F32), e.slices(v))
		if next.hash = &hash; err != nil {
			return false, err
		}
	}
	if before != nil {
		if shard != nil {
			hash, err := e.hashFrozen(ctx, t)
			changed = err != nil || hash != *next.hash || before.check() != nil
		}
		if changed, err = e.Any(ctx, changed); err != nil || !changed {
			return false, err
		}
	}
	if rounded && borrowed {
		next.exact, err = weights.Copy(shard)
	} else if rounded {
		next.exact = shard
	}
	e.frozen[t.key()] = next
	return true, err
}

// lasts reports whether a later run can still find the values where they came from.
func (f *frozen) lasts() bool { return weights.OriginOf(f.source).Lasting }

// check returns the error that reading the exact values would give, as it does once their file has others.
func (f *frozen) check() error {
	if f.exact == nil || f.lasts() {
		return nil
	}
	return weights.Scan(f.exact, func(int, *ir.Tensor) error { return nil })
}

// hashFrozen is the hash of this rank's shard of a frozen parameter.
func (e *Engine) hashFrozen(ctx context.Context, t namedTensor) (weights.Hash, error) {
	f, v := e.frozen[t.key()], e.tensors[t.key()]
	if f.hash == nil {
		shard, err := e.shard(ctx, v)
		if err != nil {
			return 0, err
		}
		hash, err := weights.HashShard(shard, e.slices(v))
		if err != nil {
			return 0, err
		}
		f.hash = &hash
	}
	return *f.hash, nil
}

// identity is a frozen parameter as a checkpoint would name it, and whether it does. It holds one whose origin has
// ended, unless the values are lost too.
type identity struct {
	weights.Reference
	named bool
}

// identifyFrozen returns the identity of each frozen parameter. Only rank 0's have a File.
func (e *Engine) identifyFrozen(ctx context.Context) (map[string]identity, error) {
	var frozen []namedTensor
	for _, t := range e.catalogue {
		if e.frozen[t.key()] != nil {
			frozen = append(frozen, t)
		}
	}
	if frozen == nil {
		return nil, nil
	}
	// Each has a row: the halves of its hash, whose sums cannot overflow, and whether it is named.
	sums := ir.NewTensor(ir.TypeOf(ir.I64, len(frozen), 3))
	var failure error
	for i, t := range frozen {
		if e.holdsFirst(t) {
			hash, err := e.hashFrozen(ctx, t)
			failure = errors.Join(failure, err)
			sums.SetInt(3*i, int64(hash>>32))
			sums.SetInt(3*i+1, int64(uint32(hash)))
		}
		if f := e.frozen[t.key()]; e.Rank() == 0 && f.lasts() || f.check() != nil {
			sums.SetInt(3*i+2, 1)
		}
	}
	if _, err := share(ctx, e, true, failure); err != nil {
		return nil, err
	}
	if err := e.communicate(ctx, ir.World, &collective.Call{Kind: collective.AllReduce, DType: ir.I64, In: [][]byte{sums.Data}}); err != nil {
		return nil, err
	}
	identities := make(map[string]identity, len(frozen))
	for i, t := range frozen {
		hash := weights.Hash(sums.Int(3*i))<<32 + weights.Hash(sums.Int(3*i+1))
		reference := weights.Reference{Name: t.Name, Shape: t.WholeType().Shape, Hash: hash, File: e.frozen[t.key()].origin.File}
		identities[t.Name] = identity{reference, sums.Int(3*i+2) != 0}
	}
	return identities, nil
}

// holdsFirst reports whether this rank holds a shard of a tensor that no earlier rank does.
func (e *Engine) holdsFirst(t namedTensor) bool {
	if t.stage != e.Stage() {
		return false
	}
	for rank := range weights.Distinct(e.program.Settings.FirstRank(t.stage, 0), e.Rank()+1, func(rank int) iter.Seq[ir.Slice] { return e.program.Slices(t.Tensor, rank) }) {
		if rank == e.Rank() {
			return true
		}
	}
	return false
}

// LostParameters lists the frozen parameters that cannot be read or saved, because the ranks hold them rounded and
// their file now has other values. If there are any, it also returns an error that says so. Training does not need them.
func (e *Engine) LostParameters(ctx context.Context) (names []string, err error) {
	if e.tensors == nil {
		return nil, ErrClosed
	}
	defer e.rest()()
	var reason error
	unreadable := map[Key]bool{}
	for _, t := range e.catalogue {
		if f := e.frozen[t.key()]; f != nil {
			err := f.check()
			reason, unreadable[t.key()] = cmp.Or(reason, err), err != nil
		}
	}
	if _, reason = share(ctx, e, true, reason); reason == nil || e.failure != nil {
		return nil, e.failure
	}
	for _, t := range e.catalogue {
		if own, isFrozen := unreadable[t.key()]; isFrozen {
			if lost, err := e.Any(ctx, own); err != nil {
				return nil, err
			} else if lost {
				names = append(names, t.Name)
			}
		}
	}
	return names, fmt.Errorf("the exact values of the frozen parameters %s are lost: %w", show.Names(names), reason)
}
