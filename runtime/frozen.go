package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// A frozen parameter has no master, so the arena may hold only a rounded copy of it. This file keeps track of where
// its exact values are, for saving, and of their hash, by which a checkpoint names them.

// frozen is what an engine knows of one frozen parameter.
type frozen struct {
	origin   weights.Origin // rank 0's counts
	exact    ir.Source      // this rank's shard, if the arena has it rounded
	hash     *weights.Hash  // of this rank's shard, once it is known
	replaced bool           // it no longer has the values of the first load
}

// setFrozen takes note of a frozen parameter's new shard, which may be nil, and reports whether the ranks must write theirs.
// Values that are the same as before keep their origin, so that restoring a snapshot does not make checkpoints larger.
func (e *Engine) setFrozen(ctx context.Context, t entry, shard ir.Source, origin weights.Origin, borrowed bool) (changed bool, err error) {
	v, before := e.tensors[t.key()], e.frozen[t.key()]
	next := &frozen{origin: origin, replaced: before != nil}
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
			changed = err != nil || hash != *next.hash || !before.readable()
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

// check returns the error that reading the exact values would give, as it does once their file has changed.
func (f *frozen) check() error {
	if f == nil || f.exact == nil || f.exact.Stored().Size() == 0 {
		return nil
	}
	return f.exact.ReadAt(make([]byte, f.exact.Stored().DType.Size()), 0)
}

func (f *frozen) readable() bool { return f.check() == nil }

// hashFrozen is the hash of this rank's shard of a frozen parameter.
func (e *Engine) hashFrozen(ctx context.Context, t entry) (weights.Hash, error) {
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

// identity is a frozen parameter as a checkpoint would name it, and whether it may.
type identity struct {
	weights.Reference
	lasting bool
}

// identifyFrozen returns the identity of each frozen parameter. Only rank 0's have a File.
func (e *Engine) identifyFrozen(ctx context.Context) (map[string]identity, error) {
	var entries []entry
	for _, t := range e.entries {
		if e.frozen[t.key()] != nil {
			entries = append(entries, t)
		}
	}
	if entries == nil {
		return nil, nil
	}
	// Each has a row: the halves of its hash, whose sums cannot overflow, and whether its origin lasts.
	sums := ir.NewTensor(ir.TypeOf(ir.I64, len(entries), 3))
	var failure error
	for i, t := range entries {
		if e.holdsFirst(t) {
			hash, err := e.hashFrozen(ctx, t)
			failure = errors.Join(failure, err)
			sums.SetInt(3*i, int64(hash>>32))
			sums.SetInt(3*i+1, int64(uint32(hash)))
		}
		if e.Rank() == 0 && e.frozen[t.key()].origin.Lasting {
			sums.SetInt(3*i+2, 1)
		}
	}
	if _, err := share(ctx, e, true, failure); err != nil {
		return nil, err
	}
	if err := e.communicate(ctx, ir.World, &collective.Call{Kind: collective.AllReduce, DType: ir.I64, In: [][]byte{sums.Data}}); err != nil {
		return nil, err
	}
	identities := make(map[string]identity, len(entries))
	for i, t := range entries {
		hash := weights.Hash(sums.Int(3*i))<<32 + weights.Hash(sums.Int(3*i+1))
		reference := weights.Reference{Name: t.Name, Shape: t.WholeType().Shape, Hash: hash, File: e.frozen[t.key()].origin.File}
		identities[t.Name] = identity{reference, sums.Int(3*i+2) != 0}
	}
	return identities, nil
}

// holdsFirst reports whether this rank holds a shard of a tensor that no earlier rank does.
func (e *Engine) holdsFirst(t entry) bool {
	if t.stage != e.Stage() {
		return false
	}
	for rank := range weights.Distinct(e.Rank()-e.Replica(), e.Rank()+1, func(rank int) iter.Seq[ir.Slice] { return e.program.Slices(t.Tensor, rank) }) {
		if rank == e.Rank() {
			return true
		}
	}
	return false
}

// checkFrozen refuses a checkpoint that names other frozen values than the engine has.
func (e *Engine) checkFrozen(ctx context.Context, path string, named []weights.Reference) error {
	if len(named) == 0 {
		return nil
	}
	own, err := e.identifyFrozen(ctx)
	if err != nil {
		return err
	}
	names, files := weights.Describe(slices.DeleteFunc(slices.Clone(named), func(r weights.Reference) bool { return own[r.Name].Hash == r.Hash }))
	if names == nil {
		return nil
	}
	fix := fmt.Sprintf("they were the model's own, so resume with the model that the run began with, and without %v", option.Weights)
	if files != nil {
		fix = fmt.Sprintf("they came from %s, so give that to %v again", show.List(files), option.Weights)
	}
	return badinput.Errorf("%s was trained with other values of the frozen parameters %s, which it does not hold; %s", path, show.Names(names), fix)
}

// lostFrozen returns, on every rank, the frozen parameters whose exact values some rank can no longer read, and one reason.
func (e *Engine) lostFrozen(ctx context.Context) (lost map[Key]bool, reason, err error) {
	for _, t := range e.entries {
		reason = cmp.Or(reason, e.frozen[t.key()].check())
	}
	if _, reason = share(ctx, e, true, reason); reason == nil || e.failure != nil {
		return nil, nil, e.failure
	}
	lost = map[Key]bool{}
	for _, t := range e.entries {
		if f := e.frozen[t.key()]; f != nil {
			if lost[t.key()], err = e.Any(ctx, !f.readable()); err != nil {
				return nil, nil, err
			}
		}
	}
	return lost, reason, nil
}
