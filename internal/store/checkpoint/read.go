package checkpoint

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"sort"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/store/manifest"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// Reader is an open checkpoint. It maps each part when it is first needed.
type Reader struct {
	*Manifest
	path  string
	files []*safetensors.File
	parts map[int]map[string]ir.Source
}

// Open reads a checkpoint's manifest. It checks no part; see [Reader.Verify].
func Open(path string) (*Reader, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return nil, badinput.Errorf("%s is no folder; name a checkpoint, such as checkpoints/%s", path, nameOf(100))
	}
	text, err := os.ReadFile(filepath.Join(path, manifest.File))
	if err != nil {
		return nil, unreadable(path, manifest.File, err)
	}
	m, err := decode(path, text)
	if err != nil {
		return nil, err
	}
	return &Reader{Manifest: m, path: path, parts: map[int]map[string]ir.Source{}}, nil
}

// unreadable tells a file that is lost from one that this user may not read, which is no damage.
func unreadable(path, file string, err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return damaged(path, "%s is missing", file)
	case errors.Is(err, fs.ErrPermission):
		return badinput.Errorf("%w; give this user access to the checkpoint", err)
	}
	return damaged(path, "%w", err)
}

// Verify reads a whole part, and compares it with its checksum.
func (r *Reader) Verify(part int) error {
	name, want := partFile(part), r.Parts[part]
	file, err := os.Open(filepath.Join(r.path, name))
	if err != nil {
		return unreadable(r.path, name, err)
	}
	defer file.Close()
	sum := sha256.New()
	switch size, err := io.Copy(sum, file); {
	case err != nil:
		return unreadable(r.path, name, err)
	case size != want.Bytes:
		return damaged(r.path, "%s has %d bytes, and should have %d", name, size, want.Bytes)
	case fmt.Sprintf("%x", sum.Sum(nil)) != want.SHA256:
		return damaged(r.path, "%s does not match its checksum", name)
	}
	return nil
}

// Shard is a source for the shard of some shape that holds the wanted slices of one copy of a tensor.
// It opens only the parts that have them.
func (r *Reader) Shard(t *Tensor, whichCopy int, shape ir.Shape, wanted iter.Seq[ir.Slice]) (ir.Source, error) {
	var excerpts []weights.Excerpt
	wants := slices.Collect(wanted)
	for part, share := range r.shares(t, whichCopy) {
		held, count := packed(share)
		if runs := overlaps(held, wants); runs != nil {
			source, err := r.stored(t, part, count)
			if err != nil {
				return nil, err
			}
			excerpts = append(excerpts, weights.ExcerptOf(source, runs...))
		}
	}
	return weights.Join(ir.Type{DType: t.DType, Shape: shape}, excerpts), nil
}

// overlaps lists the runs that take elements from a shard that holds some slices to one that wants others. Both lists rise.
func overlaps(held, wanted []ir.Slice) (runs []weights.Run) {
	for _, h := range held {
		wanted = wanted[sort.Search(len(wanted), func(i int) bool { return wanted[i].Whole+wanted[i].Len > h.Whole }):]
		for _, w := range wanted {
			begin, end := max(h.Whole, w.Whole), min(h.Whole+h.Len, w.Whole+w.Len)
			if begin >= end {
				break
			}
			runs = append(runs, weights.Run{From: h.Local + begin - h.Whole, To: w.Local + begin - w.Whole, Len: end - begin})
		}
	}
	return runs
}

// stored is the count elements that a part has of a tensor.
func (r *Reader) stored(t *Tensor, part, count int) (ir.Source, error) {
	if r.parts[part] == nil {
		file, err := safetensors.Open(filepath.Join(r.path, partFile(part)))
		if err != nil {
			return nil, unreadable(r.path, partFile(part), err)
		}
		r.files, r.parts[part] = append(r.files, file), file.Sources(weights.Origin{})
	}
	source := r.parts[part][t.Key()]
	if want := ir.TypeOf(t.DType, count); source == nil || !source.Stored().Equal(want) {
		return nil, damaged(r.path, "%s lacks %v of %q", partFile(part), want, t.Key())
	}
	return source, nil
}

// Weights verifies every part, and returns the parameters and buffers that the checkpoint holds.
// Where ranks had values of their own, a parameter is their mean and a buffer is the first rank's.
func (r *Reader) Weights() (map[string]ir.Source, error) {
	for part := range r.Parts {
		if err := r.Verify(part); err != nil {
			return nil, err
		}
	}
	sources := map[string]ir.Source{}
	for _, t := range r.Tensors {
		if t.Role != ir.Param && t.Role != ir.Buffer {
			continue
		} else if t.Role == ir.Buffer {
			t.Copies = 1
		}
		var err error
		if sources[t.Name], err = r.Mean(&t, ir.AxisRange(0, t.Copies), t.Shape, weights.All(t.Type)); err != nil {
			return nil, err
		}
	}
	return sources, nil
}

// Mean is the mean of [Reader.Shard] over some copies, of which there is at least one.
func (r *Reader) Mean(t *Tensor, copies []int, shape ir.Shape, wanted iter.Seq[ir.Slice]) (_ ir.Source, err error) {
	shards := make([]ir.Source, len(copies))
	for i, c := range copies {
		if shards[i], err = r.Shard(t, c, shape, wanted); err != nil {
			return nil, err
		}
	}
	return weights.Mean(shards), nil
}

// Close releases the parts at once, and none of the reader's sources may be used afterwards. Without it, they last as long as those do.
func (r *Reader) Close() (err error) {
	for _, file := range r.files {
		err = errors.Join(err, file.Close())
	}
	r.files = nil
	clear(r.parts)
	return err
}
