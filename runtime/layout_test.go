package runtime_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/device/interpreter"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// These tests lay out programs by hand, on a mesh of two rows by three
// columns. Each has a trained matrix, and a frozen one in bf16. The matrix is longer than a chunk, and nothing divides it evenly.

var matrix = ir.Shape{601, 445}

type gridLayout struct {
	name     string
	sharding ir.Sharding
	shard    ir.Shape
}

var gridLayouts = []gridLayout{
	{"replicated", ir.Sharding{}, matrix},
	{"flat", ir.Sharding{Whole: matrix, Group: ir.World}, ir.Shape{44575}},
	{"by columns", ir.Sharding{Whole: matrix, Split: []string{"", "columns"}}, ir.Shape{601, 149}},
	{"by both axes", ir.Sharding{Whole: matrix, Split: []string{"rows", "columns"}}, ir.Shape{301, 149}},
	{"by columns, then flat", ir.Sharding{Whole: matrix, Split: []string{"", "columns"}, Group: "rows"}, ir.Shape{44775}},
	{"dealt by columns, then flat", ir.Sharding{Whole: matrix, Split: []string{"", "columns"}, Deals: []ir.Deal{{}, {Units: 5, Widths: []int{69, 10, 10}}}, Group: "rows"}, ir.Shape{53489}},
}

var trainedKey, frozenKey = runtime.Key{Role: ir.Param, Name: "trained"}, runtime.Key{Role: ir.Param, Name: "frozen"}

func (l gridLayout) program() *program.Program {
	room := (4*l.shard.Size()/program.Alignment + 1) * program.Alignment
	return &program.Program{
		Mesh: ir.Mesh{
			Axes:   []ir.MeshAxis{{Name: "rows", Size: 2}, {Name: "columns", Size: 3}},
			Groups: []ir.Group{{Name: "rows", Axes: []string{"rows"}}, {Name: "columns", Axes: []string{"columns"}}},
		},
		Settings: program.Settings{Ranks: 6, MicroBatch: 1, Accumulation: 1}, ArenaBytes: 2 * room,
		Tensors: []program.Tensor{
			{Role: ir.Param, Name: trainedKey.Name, Type: ir.Type{DType: ir.F32, Shape: l.shard}, Sharding: l.sharding},
			{Role: ir.Param, Name: frozenKey.Name, Type: ir.Type{DType: ir.BF16, Shape: l.shard}, Sharding: l.sharding, Offset: room, Frozen: true},
		},
		Transitions: []program.Transition{
			{From: program.Start, Call: program.Load, To: "ready"}, {From: "ready", Call: program.Load, To: "ready"}, {From: "ready", Call: program.Clear, To: "ready"},
		},
	}
}

// run calls rank with each rank's engine, not yet loaded, and its arena.
func (l gridLayout) run(t *testing.T, rank func(ctx context.Context, e *runtime.Engine, arena []byte) error) {
	t.Helper()
	l.runProgram(t, l.program(), rank)
}

func (l gridLayout) runProgram(t *testing.T, p *program.Program, rank func(ctx context.Context, e *runtime.Engine, arena []byte) error) {
	t.Helper()
	err := runtime.RunRanks(t.Context(), local.New(6, local.Options{}), func(ctx context.Context, g collective.Group) error {
		device := interpreter.New(p, &ir.Module{})
		e, err := runtime.NewEngine(p, device, g, runtime.Options{})
		if err != nil {
			return err
		}
		defer e.Close()
		return rank(ctx, e, device.Arena())
	})
	if err != nil {
		t.Errorf("%s: %v", l.name, err)
	}
}

// counting is a matrix whose elements count up from start, so most need more bits than bf16 has.
func counting(start int) *ir.Tensor {
	t := ir.NewTensor(ir.Type{DType: ir.F32, Shape: matrix})
	for i := range t.Size() {
		t.SetFloat(i, float64(start+i))
	}
	return t
}

func both(trained, frozen ir.Source) map[runtime.Key]ir.Source {
	return map[runtime.Key]ir.Source{trainedKey: trained, frozenKey: frozen}
}

func wantWeights(ctx context.Context, e *runtime.Engine, trained, frozen *ir.Tensor) error {
	got, err := e.Weights(ctx)
	if err == nil && (!got[trainedKey.Name].Equal(trained) || !got[frozenKey.Name].Equal(frozen)) {
		return fmt.Errorf("rank %d has other weights, which begin %v and %v", e.Rank(), got[trainedKey.Name].Float(0), got[frozenKey.Name].Float(0))
	}
	return err
}

// metered counts the reads of a source, and their elements.
type metered struct {
	*ir.Tensor
	reads, read int
}

func (m *metered) ReadAt(dst []byte, first int) error {
	m.reads, m.read = m.reads+1, m.read+len(dst)/m.DType.Size()
	return m.Tensor.ReadAt(dst, first)
}

func TestEachRankReadsItsSlicesAtOnceAndAllGiveTheWholeBack(t *testing.T) {
	want := counting(1)
	for _, l := range gridLayouts {
		p, path := l.program(), filepath.Join(t.TempDir(), "saved")
		var mu sync.Mutex
		copied := map[string]*ir.Tensor{}
		l.run(t, func(ctx context.Context, e *runtime.Engine, arena []byte) error {
			source, shard := &metered{Tensor: want}, ir.NewTensor(p.Tensors[0].Type)
			if err := e.LoadSources(ctx, runtime.Sources{Values: both(source, want), Shared: true}); err != nil {
				return err
			}
			first, end := want.Size(), 0
			for s := range p.Slices(&p.Tensors[0], e.Rank()) {
				copy(shard.Data[4*s.Local:], want.Data[4*s.Whole:][:4*s.Len])
				first, end = min(first, s.Whole), s.Whole+s.Len
			}
			if source.read != end-first || source.reads > 2 {
				t.Errorf("%s: rank %d read %d elements in %d calls, and its slices lie within %d", l.name, e.Rank(), source.read, source.reads, end-first)
			}
			for i, part := range []*ir.Tensor{shard, shard.Convert(ir.BF16)} {
				if !part.Equal(&ir.Tensor{Type: part.Type, Data: arena[p.Tensors[i].Offset:][:part.Bytes()]}) {
					t.Errorf("%s: the arena of rank %d has other values of %q", l.name, e.Rank(), p.Tensors[i].Name)
				}
			}
			_, err := e.SaveWeights(ctx, path, nil)
			err = errors.Join(err, wantWeights(ctx, e, want, want))
			mu.Lock()
			defer mu.Unlock()
			return errors.Join(err, e.CopyWeights(ctx, copied))
		})
		file, err := safetensors.Open(path)
		check(t, err)
		if !file.Tensors[trainedKey.Name].Equal(want) || !file.Tensors[frozenKey.Name].Equal(want) {
			t.Errorf("%s: the file has other weights", l.name)
		}
		if check(t, file.Close()); len(copied) != 1 || !copied[trainedKey.Name].Equal(want) {
			t.Errorf("%s: CopyWeights must give the trained matrix, and leave the frozen one to its source", l.name)
		}
	}
}

func TestRankZerosValuesCountWhenOneElementDiffersOnOneRank(t *testing.T) {
	want := counting(1)
	for _, l := range gridLayouts {
		l.run(t, func(ctx context.Context, e *runtime.Engine, _ []byte) error {
			own := counting(1)
			if e.Rank() == 5 {
				own.SetFloat(own.Size()-1, float64(own.Size())+0.5) // too little for bf16 to show
			}
			if err := e.LoadSources(ctx, runtime.Sources{Values: both(own, own)}); err != nil {
				return err
			} else if err := wantWeights(ctx, e, want, want); err != nil {
				return err
			}
			own = counting(7 + e.Rank())
			err := e.Load(ctx, runtime.State{trainedKey: own, frozenKey: own})
			clear(own.Data) // Load must keep no hold on it
			return errors.Join(err, wantWeights(ctx, e, counting(7), counting(7)))
		})
	}
}

func TestACheckpointOfAnyLayoutLoadsIntoAnyOther(t *testing.T) {
	trained, frozen, other := counting(1), counting(2), counting(3)
	for i, from := range gridLayouts {
		for _, origin := range []weights.Origin{weights.Model, {}} {
			dir, to := t.TempDir(), gridLayouts[(i+2)%len(gridLayouts)]
			from.run(t, func(ctx context.Context, e *runtime.Engine, _ []byte) error {
				err := e.LoadSources(ctx, runtime.Sources{Values: both(trained, weights.Mapped(frozen, origin, nil)), Shared: true})
				if err == nil {
					_, err = e.SaveCheckpoint(ctx, dir, runtime.CheckpointOptions{})
				}
				return err
			})
			to.run(t, func(ctx context.Context, e *runtime.Engine, _ []byte) error {
				if err := e.Load(ctx, runtime.State{trainedKey: other, frozenKey: other}); err != nil {
					return err
				}
				if origin.Lasting { // the checkpoint only names the frozen matrix
					if _, err := e.Resume(ctx, dir); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), `frozen parameters "frozen"`) {
						return fmt.Errorf("with other frozen values, Resume gave: %w", err)
					} else if err := errors.Join(wantWeights(ctx, e, other, other), e.Load(ctx, runtime.State{frozenKey: frozen})); err != nil {
						return err
					}
				}
				if _, err := e.Resume(ctx, dir); err != nil {
					return err
				}
				return wantWeights(ctx, e, trained, frozen)
			})
		}
	}
}

func TestTheShardsOfAFrozenScaledTensorShareOneFactor(t *testing.T) {
	for _, l := range gridLayouts {
		p := l.program()
		p.Tensors[1].DType, p.Tensors[1].Scaled = ir.E4M3, true
		p.Tensors[0] = program.Tensor{Role: ir.Scaling, Name: ir.FactorName(ir.Param, frozenKey.Name), Type: ir.TypeOf(ir.F32)}
		l.runProgram(t, p, func(ctx context.Context, e *runtime.Engine, _ []byte) error {
			for _, c := range []struct{ last, factor float64 }{{448 << 12, 1 << 12}, {-(448<<12 + 1), 1 << 13}, {math.Inf(1), math.NaN()}, {math.NaN(), math.NaN()}} {
				value := counting(1)
				value.SetFloat(value.Size()-1, c.last)
				if err := e.Load(ctx, runtime.State{frozenKey: value}); err != nil {
					return err
				}
				got, err := e.Tensor(ctx, ir.Scaling, p.Tensors[0].Name)
				if err != nil {
					return err
				} else if x := got.Float(0); x != c.factor && (!math.IsNaN(x) || !math.IsNaN(c.factor)) {
					t.Errorf("%s: with %v in the last shard, rank %d has the factor %v, want %v", l.name, c.last, e.Rank(), x, c.factor)
				}
			}
			return nil
		})
	}
}
