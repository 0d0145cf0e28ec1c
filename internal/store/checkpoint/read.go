package checkpoint

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/ir"
)

// Reader is an open checkpoint. It maps each part when it is first needed.
type Reader struct {
	*Manifest
	path  string
	parts map[int]*safetensors.File
}

// Open reads a checkpoint's manifest. It checks no part; see [Reader.Verify].
func Open(path string) (*Reader, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return nil, badinput.Errorf("%s is no folder; name a checkpoint, such as checkpoints/%s", path, nameOf(100))
	}
	text, err := os.ReadFile(filepath.Join(path, manifestFile))
	if err != nil {
		return nil, unreadable(path, manifestFile, err)
	}
	m, err := decode(path, text)
	if err != nil {
		return nil, err
	}
	return &Reader{m, path, map[int]*safetensors.File{}}, nil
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

// Elements returns the bytes of the elements [first, end) of one copy of a tensor, in pieces. Elements past the
// tensor's end are left out. The pieces are read-only, and valid until Close.
func (r *Reader) Elements(t *Tensor, whichCopy, first, end int) (pieces [][]byte, err error) {
	for end = min(end, t.Size()); first < end; {
		part := t.First + whichCopy*t.Stride + first/t.Run
		if r.parts[part] == nil {
			file, err := safetensors.Open(filepath.Join(r.path, partFile(part)))
			if err != nil {
				return nil, unreadable(r.path, partFile(part), err)
			}
			r.parts[part] = file
		}
		start, count := t.In(part)
		run := r.parts[part].Tensors[t.Key()]
		if want := ir.TypeOf(t.DType, count); run == nil || !run.Type.Equal(want) {
			return nil, damaged(r.path, "%s lacks %v of %q", partFile(part), want, t.Key())
		}
		next, size := min(end, start+count), t.DType.Size()
		pieces, first = append(pieces, run.Data[(first-start)*size:(next-start)*size]), next
	}
	return pieces, nil
}

// Weights verifies every part, and returns the parameters and buffers, whole. They are read-only, and valid until Close.
// Where ranks had values of their own, a parameter is their mean and a buffer is the first rank's.
func (r *Reader) Weights() (map[string]*ir.Tensor, error) {
	for part := range r.Parts {
		if err := r.Verify(part); err != nil {
			return nil, err
		}
	}
	weights := map[string]*ir.Tensor{}
	for _, t := range r.Tensors {
		if t.Role != ir.Param && t.Role != ir.Buffer {
			continue
		} else if t.Role == ir.Buffer {
			t.Copies = 1
		}
		copies := make([][][]byte, t.Copies)
		for c := range copies {
			var err error
			if copies[c], err = r.Elements(&t, c, 0, t.Size()); err != nil {
				return nil, err
			}
		}
		if len(copies) == 1 && len(copies[0]) == 1 {
			weights[t.Name] = &ir.Tensor{Type: t.Type, Data: copies[0][0]}
		} else {
			weights[t.Name] = ir.NewTensor(t.Type)
			Merge(weights[t.Name], copies)
		}
	}
	return weights, nil
}

// Merge writes the mean of some copies, each in the pieces that [Reader.Elements] gives, to a tensor of zeros.
func Merge(mean *ir.Tensor, copies [][][]byte) {
	var sums []float64
	for _, pieces := range copies {
		rest := mean.Data
		for _, piece := range pieces {
			rest = rest[copy(rest, piece):]
		}
		if len(copies) == 1 {
			return
		} else if sums == nil {
			sums = make([]float64, mean.Size())
		}
		for i := range sums {
			sums[i] += mean.Float(i)
		}
	}
	for i, sum := range sums {
		mean.SetFloat(i, sum/float64(len(copies)))
	}
}

// Close releases the parts.
func (r *Reader) Close() (err error) {
	for _, file := range r.parts {
		err = errors.Join(err, file.Close())
	}
	clear(r.parts)
	return err
}
