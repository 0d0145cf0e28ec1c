package runtime

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// SaveWeights has rank 0 write what [Engine.Weights] would return as a safetensors file, whole or not at all, with a tied
// parameter under each of its names and a stack as its members. No rank holds more than a chunk of a tensor at a time.
// It returns the file's SHA-256, and with an empty path does only that. metadata, which may be nil, goes in the file's header.
func (e *Engine) SaveWeights(ctx context.Context, path string, metadata map[string]string) (sha string, err error) {
	_, sha, err = e.WriteWeights(ctx, WeightsFile{Metadata: metadata, Store: func(fill func(io.Writer) error) (string, error) {
		if path == "" {
			return "", fill(io.Discard)
		}
		return path, atomicfile.Write(path, fill)
	}})
	return sha, err
}

// SaveNewWeights is [Engine.SaveWeights], but it replaces no file: if path is taken, it adds a number to it. It also returns the path that it wrote.
// If there are [Engine.LostParameters], it saves the rest, so that training is not lost, and returns the path with an error.
func (e *Engine) SaveNewWeights(ctx context.Context, path string, metadata map[string]string) (written, sha string, err error) {
	return e.WriteWeights(ctx, WeightsFile{Metadata: metadata, Partial: true, Store: func(fill func(io.Writer) error) (string, error) { return atomicfile.WriteNew(path, fill) }})
}

// WeightsFile says what [Engine.WriteWeights] writes, and where.
type WeightsFile struct {
	Names     map[string]string // if not nil, the only weights to write, each with its name in the file
	NoAliases bool              // write a tied parameter under its first name alone
	Partial   bool              // if there are [Engine.LostParameters], write the rest, and return the path with an error
	Metadata  map[string]string

	// Store is called on rank 0. It gives fill somewhere to write, at most once, and returns the path of that.
	Store func(fill func(io.Writer) error) (path string, err error)
}

// WriteWeights is the general form of [Engine.SaveWeights]. Every rank gets the path and the SHA-256.
func (e *Engine) WriteWeights(ctx context.Context, file WeightsFile) (path, sha string, err error) {
	if e.tensors == nil {
		return "", "", ErrClosed
	}
	defer e.rest()()
	lost, reason := e.LostParameters(ctx)
	if lost != nil && file.Names != nil && !slices.ContainsFunc(lost, func(name string) bool { return file.Names[name] != "" }) {
		lost, reason = nil, nil
	} else if reason != nil && (lost == nil || !file.Partial) {
		return "", "", reason
	}
	sources, err := e.weightsFor(ctx, file, lost)
	if err != nil {
		return "", "", err
	}
	var saved struct{ Path, SHA256 string }
	poured := false
	pour := func(w io.Writer) error {
		poured = true
		out := &steadyWriter{Writer: w} // the other ranks go on gathering, whatever becomes of the file
		err := safetensors.WriteSources(out, sources, file.Metadata)
		return cmp.Or(err, out.err)
	}
	if e.Rank() == 0 {
		sum := sha256.New()
		saved.Path, err = file.Store(func(w io.Writer) error { return pour(io.MultiWriter(w, sum)) })
		saved.SHA256 = fmt.Sprintf("%x", sum.Sum(nil))
	}
	if !poured {
		err = cmp.Or(err, pour(io.Discard))
	}
	all, err := share(ctx, e, saved, err)
	if err != nil {
		return "", "", err
	} else if lost != nil {
		return all[0].Path, all[0].SHA256, fmt.Errorf("%w; %s has the other weights", reason, all[0].Path)
	}
	return all[0].Path, all[0].SHA256, nil
}

// weightsFor gives the tensors of a file under their names in it. All ranks must read them in the same order.
func (e *Engine) weightsFor(ctx context.Context, file WeightsFile, lost []string) (map[string]ir.Source, error) {
	sources := map[string]ir.Source{}
	for _, t := range e.catalogue {
		names := append([]string{t.Name}, t.Aliases...)
		if file.Names != nil {
			for i, name := range names {
				names[i] = file.Names[name]
			}
			names = slices.DeleteFunc(names, func(name string) bool { return name == "" })
		} else if file.NoAliases {
			names = names[:1]
		}
		if isWeight := t.Role == ir.Param && !slices.Contains(lost, t.Name) || t.Role == ir.Buffer; !isWeight || len(names) == 0 {
			continue
		}
		source, err := e.averaged(ctx, t)
		if err != nil {
			return nil, err
		} else if t.Members != nil && file.Names == nil {
			maps.Copy(sources, weights.Unstack(t.Members, source))
			continue
		}
		for _, name := range names {
			sources[name] = source
		}
	}
	return sources, nil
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
