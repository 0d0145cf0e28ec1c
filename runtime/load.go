package runtime

import (
	"cmp"
	"context"
	"math"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// This file writes state to the arena. Each rank reads only its own slices of a source, a chunk at a time.

// Sources is state that need not be in memory.
type Sources struct {
	Values map[Key]ir.Source
	// Shared says that every rank gives the very same sources, as the ranks of one process can, so they need no comparing.
	Shared bool
	// Model is the model's own values of its parameters, by name, in case a checkpoint names those and Values has others.
	Model map[string]ir.Source

	borrowed bool // the caller may change them once they are loaded
}

// Load writes parameters, buffers, constants or optimizer state, and then derives what follows from
// them, such as 16-bit copies. An engine's first Load must give every parameter and constant.
// Every rank gives the same tensors, and but for constants rank 0's values count. If any is refused, none is written.
func (e *Engine) Load(ctx context.Context, state State) error {
	if _, err := e.next(program.Load); err != nil {
		return err
	} else if err := e.checkState(state, e.needsFirstValue); err != nil {
		return err
	}
	sources := Sources{Values: map[Key]ir.Source{}, borrowed: true}
	for key, value := range state {
		sources.Values[key] = weights.Mapped(value, weights.Origin{}, nil)
	}
	return e.LoadSources(ctx, sources)
}

// LoadSources is [Engine.Load] for lazy sources, which may keep floats in any width. The engine may read
// those of frozen parameters again until it is closed, so their values must not change.
func (e *Engine) LoadSources(ctx context.Context, sources Sources) error {
	if _, err := e.next(program.Load); err != nil {
		return err
	} else if err := e.checkSources(sources.Values, e.needsFirstValue, weights.Fits); err != nil {
		return err
	}
	for _, t := range e.catalogue {
		if source := sources.Values[t.key()]; source != nil {
			if err := e.loadTensor(ctx, t, source, sources); err != nil {
				return e.fail(err)
			}
		}
		if f := e.frozen[t.key()]; f != nil {
			f.model = cmp.Or(sources.Model[t.Name], f.model)
		}
	}
	if _, err := e.Any(ctx, false); err != nil { // no rank goes on if another could not read its slices
		return err
	}
	return e.finishLoad(ctx)
}

// finishLoad derives what follows from the state that has been written.
func (e *Engine) finishLoad(ctx context.Context) error {
	e.loads++
	// What loading sends is no part of a step.
	traffic := e.traffic
	e.traffic = Traffic{}
	defer func() { e.traffic = traffic }()
	return e.call(ctx, program.Load)
}

func (e *Engine) needsFirstValue(role ir.Role) bool {
	return e.state == program.Start && (role == ir.Param || role == ir.Constant)
}

func (e *Engine) checkState(state State, needed func(ir.Role) bool) error {
	sources := make(map[Key]ir.Source, len(state))
	for key, value := range state {
		if sources[key] = value; value == nil || len(value.Data) != value.Bytes() {
			return badinput.Errorf("the value given for %v is incomplete", key)
		}
	}
	return e.checkSources(sources, needed, func(s ir.Source, want ir.Type) bool { return s.Stored().Equal(want) })
}

func (e *Engine) checkSources(sources map[Key]ir.Source, needed func(ir.Role) bool, fits func(ir.Source, ir.Type) bool) error {
	for key, source := range sources {
		switch t, ok := e.named[key]; {
		case !ok:
			return badinput.Errorf("the program has no %v", key)
		case !persists(key.Role) && key.Role != ir.Constant:
			return badinput.Errorf("%v is the program's to write; give parameters, buffers and optimizer state", key)
		case source != nil && !fits(source, valueType(t.Tensor)):
			return badinput.Errorf("%v is %v, and the value given is %v", key, valueType(t.Tensor), source.Stored())
		}
	}
	for _, t := range e.catalogue {
		if key := t.key(); needed(t.Role) && sources[key] == nil {
			return badinput.Errorf("%v has no first value", key)
		} else if err := checkExact(t.Tensor, sources[key]); err != nil {
			return err
		}
	}
	return nil
}

// loadTensor gives each rank that holds a tensor its part of rank 0's value. A constant is part of this
// rank's program and stays its own, or ranks that compare their programs would all compare rank 0's.
func (e *Engine) loadTensor(ctx context.Context, t namedTensor, whole ir.Source, all Sources) error {
	var shard ir.Source
	if v, held := e.tensors[t.key()]; held {
		shard = weights.Shard(whole, ir.Type{DType: whole.Stored().DType, Shape: v.Shape}, e.slices(v))
	}
	if !all.Shared && t.Role != ir.Constant && e.group.Size() > 1 {
		same, err := e.sameAsFirst(ctx, t, whole, shard)
		if err == nil && !same {
			shard, err = e.receive(ctx, t, whole)
			all.borrowed = false
		}
		if err != nil {
			return err
		}
	}
	return e.setShard(ctx, t, shard, whole, all.borrowed)
}

// sameAsFirst reports, on every rank, whether each one's shard is what rank 0's source would have given it.
// Rank 0 reads its source once to find out, and sends only hashes.
func (e *Engine) sameAsFirst(ctx context.Context, t namedTensor, whole, shard ir.Source) (same bool, err error) {
	want := ir.NewTensor(ir.TypeOf(ir.I64, e.group.Size()))
	if e.Rank() == 0 {
		if err := e.hashShards(t, whole, want); err != nil {
			return false, err
		}
	}
	var own weights.Hash
	if shard != nil && e.Rank() != 0 {
		if own, err = weights.HashShard(weights.As(shard, valueType(t.Tensor).DType), e.slices(e.tensors[t.key()])); err != nil {
			return false, err
		}
	}
	if err := e.communicate(ctx, ir.World, &collective.Call{Kind: collective.Broadcast, DType: ir.I64, In: [][]byte{want.Data}}); err != nil {
		return false, err
	}
	differs, err := e.Any(ctx, e.Rank() != 0 && own != weights.Hash(want.Int(e.Rank())))
	return !differs, err
}

// hashShards finds the hash of what each other rank holds of a tensor.
func (e *Engine) hashShards(t namedTensor, whole ir.Source, hashes *ir.Tensor) (err error) {
	known := map[[2]int]weights.Hash{}
	for rank := 1; rank < e.group.Size(); rank++ {
		stage := e.program.Settings.StageOf(rank)
		layout := t.inStage[stage]
		if layout == nil {
			continue
		}
		slices := e.program.Slices(layout, rank)
		id := [2]int{stage, weights.Start(slices)}
		if _, ok := known[id]; !ok {
			if known[id], err = weights.HashShard(weights.Shard(whole, ir.Type{DType: valueType(layout).DType, Shape: layout.Shape}, slices), slices); err != nil {
				return err
			}
		}
		hashes.SetInt(rank, int64(known[id]))
	}
	return nil
}

// receive has rank 0 broadcast its source a chunk at a time, and returns the shard that this rank keeps of it, if any.
func (e *Engine) receive(ctx context.Context, t namedTensor, whole ir.Source) (ir.Source, error) {
	whole = weights.As(whole, valueType(t.Tensor).DType)
	stream := sourceFunc{whole.Stored(), func(dst []byte, first int) error {
		if e.Rank() == 0 {
			if err := whole.ReadAt(dst, first); err != nil {
				return err
			}
		}
		return e.communicate(ctx, ir.World, &collective.Call{Kind: collective.Broadcast, DType: whole.Stored().DType, In: [][]byte{dst}})
	}}
	v, held := e.tensors[t.key()]
	if !held {
		return nil, weights.Scan(stream, func(int, *ir.Tensor) error { return nil })
	}
	return weights.Sift(stream, v.Shape, e.slices(v))
}

// setShard writes this rank's shard of a tensor, which is nil if it is another stage's. Every rank calls it.
// The whole, which may be nil, gives its origin. If the shard is borrowed, the engine keeps no hold on it.
func (e *Engine) setShard(ctx context.Context, t namedTensor, shard, whole ir.Source, borrowed bool) error {
	if t.Role == ir.Param && t.Frozen {
		if changed, err := e.setFrozen(ctx, t, shard, whole, borrowed); err != nil || !changed {
			return err
		}
	}
	if shard == nil {
		return nil
	}
	v := e.tensors[t.key()]
	common := e.program.Joint && v.layout.Offset < e.program.CommonBytes
	if err := e.meetIf(ctx, common); err != nil || common && e.Rank() != 0 {
		return err
	}
	stored := shard
	switch value := weights.As(shard, valueType(v.layout).DType); {
	case v.layout.Scaled:
		scale, err := e.setScale(ctx, v, value)
		if err != nil {
			return err
		}
		stored = weights.Scaled(value, scale, v.DType)
	case v.DType.IsQuantized():
		stored = weights.As(shard, v.DType)
	case shard.Stored().DType != v.DType:
		stored = weights.As(value, v.DType)
	}
	return weights.Scan(stored, func(first int, part *ir.Tensor) error {
		e.writeDevice(v.layout.Offset+ir.TypeOf(v.DType, first).Bytes(), part.Data)
		return nil
	})
}

// setScale returns the power of two that stretches a float32 shard to fill the range of the type that it is stored in,
// and stores its inverse as the factor. The shards of a frozen parameter share one, since the model gathers them as they are.
func (e *Engine) setScale(ctx context.Context, v view, shard ir.Source) (float64, error) {
	largest := ir.NewTensor(ir.TypeOf(ir.F32))
	err := weights.Scan(shard, func(_ int, part *ir.Tensor) error {
		amax := largest.Float(0)
		for i := range part.Size() {
			amax = max(amax, math.Abs(part.Float(i)))
		}
		largest.SetFloat(0, math.Abs(amax))
		return nil
	})
	for _, group := range groupsOf(v.layout) {
		if err == nil && v.layout.Frozen { // magnitudes are ordered as their bits are, with NaN the largest
			err = e.communicate(ctx, group, &collective.Call{Kind: collective.AllMax, DType: ir.I32, In: [][]byte{largest.Data}})
		}
	}
	amax := largest.Float(0)
	scale := math.Ldexp(1, min(max(math.Ilogb(v.DType.Max()/amax), -100), 100))
	inverse, factor := 1/scale, e.factor(v)
	if v.layout.Frozen && !(amax < math.Inf(1)) { // an 8-bit cast saturates, which would hide it
		inverse = math.NaN()
	}
	e.store(factor, ir.TensorOf(factor.Type, inverse).Data)
	return scale, err
}
