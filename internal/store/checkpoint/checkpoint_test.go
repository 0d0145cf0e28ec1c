package checkpoint

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/store/manifest"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// counting is one copy of a test's tensor. Each element holds its own position.
func counting(t *Tensor, whichCopy int) *ir.Tensor {
	value := ir.NewTensor(t.Type)
	for i := range t.Size() {
		value.SetInt(i, int64(1000*whichCopy+i))
	}
	return value
}

func write(dir string, step, parts int, tensors ...Tensor) string {
	return writeOn(ir.Mesh{Axes: []ir.MeshAxis{{Name: ir.DataAxis, Size: parts}}}, dir, step, tensors...)
}

func writeOn(mesh ir.Mesh, dir string, step int, tensors ...Tensor) string {
	draft, m := must(Begin(dir)), &Manifest{Progress: Progress{Steps: step, LossScale: 1}, Seed: 1<<64 - 1, Mesh: mesh, Tensors: tensors}
	for part := range mesh.Ranks() {
		m.Parts = append(m.Parts, must(draft.WritePart(m, part, func(t *Tensor) (ir.Source, error) { return counting(t, (part-t.First)/t.Stride), nil })))
	}
	return must(draft.Commit(m))
}

var small = Tensor{Role: ir.Param, Name: "w", Type: ir.TypeOf(ir.I32, 5), Run: 3, Copies: 1, Stride: 2}

func TestAnyRangeComesBackFromAnyLayout(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 20 {
		want := Tensor{Name: "w", Type: ir.TypeOf(ir.I32, random.IntN(20)), First: random.IntN(2), Copies: 1 + random.IntN(2), Stride: 1 + random.IntN(3)}
		want.Run = want.Size()/want.Stride + 1 + random.IntN(3)
		r := must(Open(write(t.TempDir(), 1, want.First+want.Copies*want.Stride, want)))
		for range 20 {
			c, first := random.IntN(want.Copies), random.IntN(want.Size()+1)
			count := random.IntN(want.Size() - first + 1)
			got := must(ir.ReadAll(must(r.Shard(&r.Tensors[0], c, ir.Shape{count}, slices.Values([]ir.Slice{{Whole: first, Len: count}})))))
			if !bytes.Equal(got.Data, counting(&want, c).Data[4*first:][:4*count]) {
				t.Fatalf("%+v: %d elements from %d of copy %d are %v", want, count, first, c, got)
			}
		}
		if err := r.Close(); err != nil || r.Seed != 1<<64-1 {
			t.Errorf("the seed is %d, and Close gave %v", r.Seed, err)
		}
	}
}

var grid = ir.Mesh{
	Axes:   []ir.MeshAxis{{Name: "rows", Size: 2}, {Name: "columns", Size: 3}},
	Groups: []ir.Group{{Name: "rows", Axes: []string{"rows"}}, {Name: "columns", Axes: []string{"columns"}}},
}

// gridded is a matrix under some shardings on the grid, none of which divides it evenly.
func gridded() (all []Tensor) {
	for _, t := range []Tensor{
		{Sharding: ir.Sharding{Group: ir.World}, Shard: ir.Shape{6}},
		{Sharding: ir.Sharding{Split: []string{"", "columns"}}, Shard: ir.Shape{5, 3}},
		{Sharding: ir.Sharding{Split: []string{"rows", "columns"}}, Shard: ir.Shape{3, 3}},
		{Sharding: ir.Sharding{Split: []string{"", "columns"}, Group: "rows"}, Shard: ir.Shape{8}},
	} {
		t.Role, t.Name, t.Type, t.Sharding.Whole, t.Copies, t.Stride = ir.Param, "w", ir.TypeOf(ir.I32, 5, 7), ir.Shape{5, 7}, 1, 6
		all = append(all, t)
	}
	return all
}

func TestAnyShardingIsReadFromAnyOtherAndStoredOnce(t *testing.T) {
	for _, from := range gridded() {
		r, stored := must(Open(writeOn(grid, t.TempDir(), 1, from))), 0
		for part := range r.Parts {
			_, count := r.shareOf(&from, part)
			stored += count
		}
		if stored != from.Size() {
			t.Errorf("%+v: the parts hold %d elements of %d", from.Sharding, stored, from.Size())
		}
		for _, to := range gridded() {
			for rank := range grid.Ranks() {
				wanted, want := grid.Slices(to.Sharding, to.Shard, rank), ir.NewTensor(ir.Type{DType: ir.I32, Shape: to.Shard})
				for s := range wanted {
					for i := range s.Len {
						want.SetInt(s.Local+i, int64(s.Whole+i))
					}
				}
				if got := must(ir.ReadAll(must(r.Shard(&r.Tensors[0], 0, to.Shard, wanted)))); !got.Equal(want) {
					t.Errorf("from %+v to %+v, rank %d gets %v, want %v", from.Sharding, to.Sharding, rank, got.Floats(), want.Floats())
				}
			}
		}
		must(0, r.Close())
		r.Tensors[0].Stride = 2
		if r.check() == nil {
			t.Errorf("%+v: two of the six parts passed for all of it", from.Sharding)
		}
	}
}

// readAll does to a checkpoint all that an engine would.
func readAll(path string, verify bool) error {
	r, err := Open(path)
	if err != nil {
		return err
	}
	defer r.Close()
	for part := range r.Parts {
		if err := r.Verify(part); err != nil && verify {
			return err
		}
	}
	for i, t := range r.Tensors {
		for c := range t.Copies {
			source, err := r.Shard(&r.Tensors[i], c, t.Shape, weights.All(t.Type))
			if err == nil {
				err = weights.Write(io.Discard, source)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func TestAnyChangedByteIsFound(t *testing.T) {
	path := write(t.TempDir(), 1, 2, small)
	for _, name := range []string{manifest.File, partFile(0), partFile(1)} {
		file := must(os.OpenFile(filepath.Join(path, name), os.O_RDWR, 0))
		defer file.Close()
		content := must(os.ReadFile(file.Name()))
		for i, b := range content {
			must(file.WriteAt([]byte{b ^ 4}, int64(i)))
			err := readAll(path, true)
			_, newer := errors.AsType[manifest.NewerError](err) // the version cannot be checksummed: a later one may do that differently
			if isVersion := name == manifest.File && bytes.HasSuffix(content[:i], []byte(`"version": `)); !errors.Is(err, ErrDamaged) && (!isVersion || !newer) {
				t.Errorf("after a change to byte %d of %s: %v", i, name, err)
			}
			must(file.WriteAt([]byte{b}, int64(i)))
		}
	}
	if err := readAll(path, true); err != nil {
		t.Error(err)
	}
}

func TestPruneDeletesOnlyOlderCheckpoints(t *testing.T) {
	dir := t.TempDir()
	for _, step := range []int{1, 2, 3, 4, 4, 100_000_000} {
		write(dir, step, 2, small)
	}
	for _, own := range []string{"step-00000000", "step-7", ".unfinished-essay"} {
		must(0, os.Mkdir(filepath.Join(dir, own), 0o777))
	}
	must(0, os.Remove(filepath.Join(dir, nameOf(4), manifest.File)))
	must(Begin(dir)) // as a crash leaves it
	Prune(write(dir, 5, 2, small), 2, 0)
	var got []string
	for _, entry := range must(os.ReadDir(dir)) {
		got = append(got, entry.Name())
	}
	if want := []string{".unfinished-essay", nameOf(0), nameOf(3), nameOf(4), nameOf(5), nameOf(100_000_000), "step-7"}; !slices.Equal(got, want) {
		t.Errorf("the folder holds %q, want %q", got, want)
	}
}

func TestAUsersFilesInACheckpointAreNeverDeleted(t *testing.T) {
	dir := t.TempDir()
	must(0, os.Symlink(write(t.TempDir(), 1, 2, small), filepath.Join(dir, nameOf(1))))
	must(0, os.WriteFile(filepath.Join(write(dir, 2, 2, small), "scores.txt"), nil, 0o666))
	write(dir, 3, 2, small)
	must(0, os.Mkdir(filepath.Join(write(dir, 4, 2, small), "samples"), 0o777))
	Prune(write(dir, 4, 2, small), 1, 0)
	for _, kept := range []string{nameOf(1), nameOf(2) + "/scores.txt", nameOf(4) + ".replaced/samples"} {
		if _, err := os.Stat(filepath.Join(dir, kept)); err != nil {
			t.Error(err)
		}
	}
	if paths := must(List(dir)); len(paths) != 3 || readAll(paths[1], true) != nil {
		t.Errorf("the checkpoints are %q, want steps 4, 2 and 1, all whole", paths)
	}
}

// FuzzReader gives the manifest's contents a right checksum, and goes on past the parts' wrong ones, to reach what lies behind them.
func FuzzReader(f *testing.F) {
	path := write(f.TempDir(), 1, 2, small, Tensor{Role: ir.Buffer, Name: "own", Type: ir.TypeOf(ir.I32), Run: 1, Copies: 2, Stride: 1})
	files := []string{filepath.Join(path, manifest.File), filepath.Join(path, partFile(0)), filepath.Join(path, partFile(1))}
	first, second := must(os.ReadFile(files[1])), must(os.ReadFile(files[2]))
	f.Add(must(json.Marshal(must(Open(path)).Manifest)), true, first, second)
	f.Add(must(os.ReadFile(files[0])), false, first, second)
	f.Fuzz(func(t *testing.T, text []byte, seal bool, first, second []byte) {
		if seal && json.Valid(text) {
			must(0, format.Write(path, json.RawMessage(text)))
			text = must(os.ReadFile(files[0]))
		}
		for i, content := range [][]byte{text, first, second} {
			must(0, os.WriteFile(files[i], content, 0o666))
		}
		if err := readAll(path, false); err != nil && !errors.Is(err, badinput.Err) {
			t.Error(err)
		}
	})
}
