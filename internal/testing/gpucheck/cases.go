package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
)

func (s *suite) cases() []string {
	return []string{"mlp-sgd", "gpt2-ddp", "gpt2-bf16", "gpt2-fp16", "gpt2-zero3", "llama-tp2"}[:s.size(6, 1)]
}

// recording is a run of DeepSpeed's; see testdata/cases.
type recording struct {
	dir         string
	SameAs      string `json:"same_as"` // the folder of the recording, if this is another plan for it; relative to dir
	Model, Data string // relative to that folder
	Loss        passes.Loss
	Ranks       int
	Tolerance   map[string]float64
	UpdateNorm  float64 `json:"update_norm"`
	Steps       []struct {
		Loss     float64
		GradNorm float64 `json:"grad_norm"`
	}
}

// The files of a recording that a replay reads, beside its data.
const (
	caseFile  = "case.json"
	finalFile = "final.safetensors"
)

func readRecording(root, name string) (*recording, error) {
	r := &recording{dir: filepath.Join(root, "testdata", "cases", name)}
	own := r.ownPath(caseFile)
	if err := r.read(own); err != nil || r.SameAs == "" {
		return r, err
	}
	return r, errors.Join(r.read(r.path(caseFile)), r.read(own)) // its own fields win
}

func (r *recording) read(path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, r)
}

func (r *recording) path(name string) string    { return filepath.Join(r.dir, r.SameAs, name) }
func (r *recording) ownPath(name string) string { return filepath.Join(r.dir, name) }

func (r *recording) compile(target string) (*dscc.Program, error) {
	source, err := data.Open(r.path(r.Data))
	if err != nil {
		return nil, err
	}
	defer source.Close()
	return dscc.Load(r.path(r.Model), dscc.Job{Config: r.ownPath("config.json"), Ranks: r.Ranks, Loss: r.Loss, Target: target, InputShapes: source.Shapes()})
}

func (s *suite) replay(ctx context.Context, name string) (string, error) {
	r, err := readRecording(s.dir, name)
	if err != nil {
		return "", err
	}
	p, err := dscc.Load(filepath.Join(s.dir, s.target, name), dscc.Job{})
	if err != nil {
		return "", err
	}
	defer p.Close()
	off, err := r.errors(ctx, p, s.options)
	if err != nil {
		return "", err
	}
	figures := fmt.Sprintf("loss %.1e, gradient norm %.1e, update %.1e, on %d ranks", off["loss"], off["grad_norm"], off["update"], r.Ranks)
	for what, by := range off {
		if !(by <= r.Tolerance[what]) {
			return figures, fmt.Errorf("the limit for %s is %.0e", what, r.Tolerance[what])
		}
	}
	return figures, nil
}

// errors trains p, and gives its largest errors under the names that tolerances have.
func (r *recording) errors(ctx context.Context, p *dscc.Program, o dscc.RunOptions) (map[string]float64, error) {
	source, err := data.Open(r.path(r.Data))
	if err != nil {
		return nil, err
	}
	defer source.Close()
	final, err := safetensors.Open(r.path(finalFile))
	if err != nil {
		return nil, err
	}
	defer final.Close()
	off := map[string]float64{}
	summary, err := p.Train(ctx, source, dscc.TrainOptions{RunOptions: o, Steps: len(r.Steps), NoShuffle: true, OnStep: func(got dscc.Step) error {
		want := r.Steps[got.Step-1]
		off["loss"] = max(off["loss"], math.Abs(got.Loss/want.Loss-1))
		off["grad_norm"] = max(off["grad_norm"], math.Abs(got.GradNorm/want.GradNorm-1))
		return nil
	}})
	if err != nil {
		return nil, err
	}
	for name, want := range final.Tensors {
		off["update"] = math.Hypot(off["update"], distance(summary.Weights[name], want)/r.UpdateNorm)
	}
	return off, nil
}
