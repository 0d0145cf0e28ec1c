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

// Close releases the parts.
func (r *Reader) Close() (err error) {
	for _, file := range r.parts {
		err = errors.Join(err, file.Close())
	}
	clear(r.parts)
	return err
}
