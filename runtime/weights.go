package runtime

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"slices"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// SaveWeights has rank 0 write what [Engine.Weights] would return as a safetensors file, whole or not at all, with a tied
// parameter under each of its names. No rank holds more than a chunk of a tensor at a time.
// It returns the file's SHA-256, and with an empty path does only that. metadata, which may be nil, goes in the file's header.
func (e *Engine) SaveWeights(ctx context.Context, path string, metadata map[string]string) (sha string, err error) {
	saved, err := e.saveWeights(ctx, metadata, false, func(fill func(io.Writer) error) (string, error) {
		if path == "" {
			return "", fill(io.Discard)
		}
		return path, atomicfile.Write(path, fill)
	})
	return saved.SHA256, err
}

// SaveNewWeights is [Engine.SaveWeights], but it replaces no file: if path is taken, it adds a number to it. It also returns the path that it wrote.
// If there are [Engine.LostParameters], it saves the rest, so that training is not lost, and returns the path with an error.
func (e *Engine) SaveNewWeights(ctx context.Context, path string, metadata map[string]string) (written, sha string, err error) {
	saved, err := e.saveWeights(ctx, metadata, true, func(fill func(io.Writer) error) (string, error) { return atomicfile.WriteNew(path, fill) })
	return saved.Path, saved.SHA256, err
}

type savedFile struct{ Path, SHA256 string }

// saveWeights has rank 0 call write, which returns the path of the file that it filled.
func (e *Engine) saveWeights(ctx context.Context, metadata map[string]string, rescue bool, write func(fill func(io.Writer) error) (string, error)) (saved savedFile, err error) {
	if e.tensors == nil {
		return saved, ErrClosed
	}
	defer e.rest()()
	lost, reason := e.LostParameters(ctx)
	if reason != nil && (lost == nil || !rescue) {
		return saved, reason
	}
	sources := map[string]ir.Source{}
	for _, t := range e.catalogue {
		if t.Role == ir.Param && !slices.Contains(lost, t.Name) || t.Role == ir.Buffer {
			source, err := e.averaged(ctx, t)
			if err != nil {
				return saved, err
			}
			for _, name := range append([]string{t.Name}, t.Aliases...) {
				sources[name] = source
			}
		}
	}
	poured := false
	pour := func(w io.Writer) error {
		poured = true
		out := &steadyWriter{Writer: w} // the other ranks go on gathering, whatever becomes of the file
		err := safetensors.WriteSources(out, sources, metadata)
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
	} else if lost != nil {
		return all[0], fmt.Errorf("%w; %s has the other weights", reason, all[0].Path)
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

// CopyWeights writes the elements that this rank holds of each parameter and buffer to their positions in some whole
// tensors, which it adds where they are missing. Only the first replica writes buffers, and a frozen parameter that is kept in
// fewer bits than float32 is left out unless it has been replaced since the first load. It does not communicate.
func (e *Engine) CopyWeights(ctx context.Context, whole map[string]*ir.Tensor) error {
	if e.failure != nil {
		return e.failure
	}
	for _, t := range e.catalogue {
		v, held := e.tensors[t.key()]
		if f := e.frozen[t.key()]; !held || f != nil && !f.replaced && v.DType != ir.F32 || t.Role != ir.Param && (t.Role != ir.Buffer || e.Replica() != 0) {
			continue
		}
		if whole[t.Name] == nil {
			whole[t.Name] = weights.Zeros(valueType(t.Tensor))
		}
		shard, err := e.shard(ctx, v)
		if err == nil {
			err = weights.Paste(whole[t.Name], shard, e.slices(v))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
