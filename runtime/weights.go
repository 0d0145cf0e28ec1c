package runtime

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/ir"
)

// SaveWeights has rank 0 write what [Engine.Weights] would return as a safetensors file, whole or not at all, with a tied
// parameter under each of its names. No rank holds more than one tensor at a time.
// It returns the file's SHA-256, and with an empty path does only that. metadata, which may be nil, goes in the file's header.
func (e *Engine) SaveWeights(ctx context.Context, path string, metadata map[string]string) (sha string, err error) {
	saved, err := e.saveWeights(ctx, metadata, func(fill func(io.Writer) error) (string, error) {
		if path == "" {
			return "", fill(io.Discard)
		}
		return path, atomicfile.Write(path, fill)
	})
	return saved.SHA256, err
}

// SaveNewWeights is [Engine.SaveWeights], but it replaces no file: if path is taken, it adds a number to it. It also returns the path that it wrote.
func (e *Engine) SaveNewWeights(ctx context.Context, path string, metadata map[string]string) (written, sha string, err error) {
	saved, err := e.saveWeights(ctx, metadata, func(fill func(io.Writer) error) (string, error) { return atomicfile.WriteNew(path, fill) })
	return saved.Path, saved.SHA256, err
}

type savedFile struct{ Path, SHA256 string }

// saveWeights has rank 0 call write, which returns the path of the file that it filled.
func (e *Engine) saveWeights(ctx context.Context, metadata map[string]string, write func(fill func(io.Writer) error) (string, error)) (saved savedFile, err error) {
	defer e.rest()()
	types, keys := map[string]ir.Type{}, map[string]Key{}
	for _, t := range e.entries {
		if t.Role == ir.Param || t.Role == ir.Buffer {
			for _, name := range append([]string{t.Name}, t.Aliases...) {
				types[name], keys[name] = t.WholeType(), Key{t.Role, t.Name}
			}
		}
	}
	poured := false
	pour := func(w io.Writer) error {
		poured = true
		out := &steadyWriter{Writer: w} // the other ranks go on gathering, whatever becomes of the file
		err := safetensors.WriteEachWith(out, types, metadata, func(name string) ([]byte, error) {
			t, err := e.Saved(ctx, keys[name].Role, keys[name].Name)
			if err != nil {
				return nil, err
			}
			return t.Data, nil
		})
		return cmp.Or(err, out.err)
	}
	if e.Rank() == 0 {
		sum := sha256.New()
		saved.Path, err = write(func(file io.Writer) error { return pour(io.MultiWriter(file, sum)) })
		saved.SHA256 = fmt.Sprintf("%x", sum.Sum(nil))
	}
	if !poured {
		err = cmp.Or(err, pour(io.Discard))
	}
	all, err := share(ctx, e, saved, err)
	if err != nil {
		return savedFile{}, err
	}
	return all[0], nil
}

// steadyWriter keeps its first error to itself, and drops what follows.
type steadyWriter struct {
	io.Writer
	err error
}

func (w *steadyWriter) Write(data []byte) (int, error) {
	if w.err == nil {
		_, w.err = w.Writer.Write(data)
	}
	return len(data), nil
}

// Changed reports whether the engine has taken a step, or been given other state, since it first loaded its weights.
func (e *Engine) Changed() bool { return e.progress.Steps > 0 || e.loads > 1 }

// CopyWeights writes the elements that this rank holds of each parameter and buffer to their places in some whole
// tensors, of the types that [Engine.Weights] gives. Only the first replica writes buffers. It does not communicate.
func (e *Engine) CopyWeights(ctx context.Context, whole map[string]*ir.Tensor) error {
	if e.failure != nil {
		return e.failure
	}
	var buffer []byte
	for _, t := range e.persistent() {
		if role := t.stored.Role; t.view.layout == nil || role != ir.Param && (role != ir.Buffer || e.Replica() != 0) {
			continue
		}
		if first, end := e.held(t.view); first < t.stored.Size() {
			data, err := e.elements(ctx, t.view, first, min(end, t.stored.Size())-first, &buffer)
			if err != nil {
				return err
			}
			copy(whole[t.stored.Name].Data[first*t.stored.DType.Size():], data)
		}
	}
	return nil
}
