package checkpoint

import (
	"bytes"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// counting is elements of one copy of a test's tensor. Each holds its own place.
func counting(whichCopy, first, count int) []byte {
	t := ir.NewTensor(ir.TypeOf(ir.I32, count))
	for i := range count {
		t.SetInt(i, int64(1000*whichCopy+first+i))
	}
	return t.Data
}

func write(dir string, step, parts int, tensors ...Tensor) string {
	draft, m := must(Begin(dir)), &Manifest{Progress: Progress{Steps: step, LossScale: 1}, Seed: 1<<64 - 1, Tensors: tensors}
	for part := range parts {
		m.Parts = append(m.Parts, must(draft.WritePart(part, tensors, func(t *Tensor, first, count int) ([]byte, error) {
			return counting((part-t.First)/t.Stride, first, count), nil
		})))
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
			c, first, count := random.IntN(want.Copies), random.IntN(22), random.IntN(22)
			got := bytes.Join(must(r.Elements(&r.Tensors[0], c, first, first+count)), nil)
			if !bytes.Equal(got, counting(c, first, max(min(count, want.Size()-first), 0))) {
				t.Fatalf("%+v: %d elements from %d of copy %d are %v", want, count, first, c, got)
			}
		}
		if err := r.Close(); err != nil || r.Seed != 1<<64-1 {
			t.Errorf("the seed is %d, and Close gave %v", r.Seed, err)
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
			if pieces, err := r.Elements(&r.Tensors[i], c, 0, t.Size()); err != nil {
				return err
			} else if len(bytes.Join(pieces, nil)) != t.Bytes() {
				return errors.New("a tensor came back with another size")
			}
		}
	}
	return nil
}

func TestAnyChangedByteIsFound(t *testing.T) {
	path := write(t.TempDir(), 1, 2, small)
	for _, name := range []string{manifestFile, partFile(0), partFile(1)} {
		file := must(os.OpenFile(filepath.Join(path, name), os.O_RDWR, 0))
		defer file.Close()
		for i, b := range must(os.ReadFile(file.Name())) {
			must(file.WriteAt([]byte{b ^ 1}, int64(i)))
			if err := readAll(path, true); !errors.Is(err, ErrDamaged) {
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
	must(0, os.Remove(filepath.Join(dir, nameOf(4), manifestFile)))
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
	files := []string{filepath.Join(path, manifestFile), filepath.Join(path, partFile(0)), filepath.Join(path, partFile(1))}
	first, second := must(os.ReadFile(files[1])), must(os.ReadFile(files[2]))
	f.Add(must(json.Marshal(must(Open(path)).Manifest)), true, first, second)
	f.Add(must(os.ReadFile(files[0])), false, first, second)
	f.Fuzz(func(t *testing.T, manifest []byte, seal bool, first, second []byte) {
		if compact, err := json.Marshal(json.RawMessage(manifest)); seal && err == nil {
			manifest = must(json.Marshal(envelope{format, Version, checksum(compact), compact}))
		}
		for i, content := range [][]byte{manifest, first, second} {
			must(0, os.WriteFile(files[i], content, 0o666))
		}
		if err := readAll(path, false); err != nil && !errors.Is(err, badinput.Err) {
			t.Error(err)
		}
	})
}
