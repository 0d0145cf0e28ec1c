package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
	"github.com/dscc-dev/dscc/internal/train"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
)

// replays train on 2 to 4 ranks: through NCCL if each has a GPU, and otherwise through the host.
func (s *suite) replays() (checks []check) {
	for _, name := range []string{"mlp-sgd", "gpt2-ddp", "gpt2-bf16", "gpt2-fp16", "gpt2-zero3", "llama-tp2", "mixtral-ep2"}[:s.size(7, 1)] {
		checks = append(checks, ownOnly(check{
			Check: protocol.Check{Name: "replay-" + name, About: "a recorded run on several ranks"},
			parts: s.partsOf(name),
			run:   func(ctx context.Context) error { return s.replay(ctx, name) },
		}))
	}
	return checks
}

// partsOf is a recording's program, and its files under the paths that they have in the repository.
func (s *suite) partsOf(name string) (parts []part) {
	r, err := readRecording(s.dir, name)
	if err == nil {
		for _, path := range []string{r.ownPath(caseFile), r.path(caseFile), r.path(finalFile), r.path(r.Data)} {
			parts = append(parts, copied(path, path))
		}
	}
	return append(parts, folderPart(s.target, "replay-"+name, func() (*driver.Program, error) {
		if err != nil {
			return nil, err
		}
		return r.compile(s.target)
	}))
}

// recording is a run of DeepSpeed's or of transformers'; see testdata/cases.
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
	if err := readJSON(own, r); err != nil || r.SameAs == "" {
		return r, err
	}
	return r, errors.Join(readJSON(r.path(caseFile), r), readJSON(own, r)) // its own fields win
}

func (r *recording) path(name string) string    { return filepath.Join(r.dir, r.SameAs, name) }
func (r *recording) ownPath(name string) string { return filepath.Join(r.dir, name) }

func (r *recording) compile(target string) (*driver.Program, error) {
	source, err := data.Open(r.path(r.Data))
	if err != nil {
		return nil, err
	}
	defer source.Close()
	return driver.Load(r.path(r.Model), driver.Job{Config: r.ownPath("config.json"), Ranks: r.Ranks, Loss: r.Loss, Target: target, InputShapes: source.Shapes()})
}

func (s *suite) replay(ctx context.Context, name string) error {
	r, err := readRecording(s.dir, name)
	if err != nil {
		return err
	}
	p, err := s.load("replay-"+name, s.target)
	if err != nil {
		return err
	}
	if len(s.cards) < r.Ranks || s.findNCCL() != nil {
		s.options.Backend = launch.Local
	}
	var off map[string]float64
	if err := protocol.Share.InTurn(func() (err error) { off, err = r.errors(ctx, p, s.options, s.size(len(r.Steps), 2)); return err }); err != nil {
		return err
	}
	protocol.Figures.Send("relative errors: loss %.1e, gradient norm %.1e, update %.1e, on %d ranks through %s",
		off["loss"], off["grad_norm"], off["update"], r.Ranks, map[bool]string{false: "NCCL", true: "the host"}[s.options.Backend == launch.Local])
	for what, by := range off {
		if !(by <= r.Tolerance[what]) {
			return fmt.Errorf("the limit for %s is %.0e", what, r.Tolerance[what])
		}
	}
	return nil
}

// errors trains p, and gives its largest errors under the names that tolerances have. Only a whole run has an error of its update.
func (r *recording) errors(ctx context.Context, p *driver.Program, o driver.RunOptions, steps int) (map[string]float64, error) {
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
	protocol.Loading.Send("opening the engines")
	summary, err := train.Train(ctx, p, source, train.Options{RunOptions: o, Steps: steps, NoShuffle: true, OnStep: func(got train.Step) error {
		protocol.Doing.Send("step %d", got.Step+1)
		want := r.Steps[got.Step-1]
		off["loss"] = max(off["loss"], math.Abs(got.Loss/want.Loss-1))
		off["grad_norm"] = max(off["grad_norm"], math.Abs(got.GradNorm/want.GradNorm-1))
		return nil
	}})
	if err != nil || steps < len(r.Steps) {
		return off, err
	}
	for name, want := range final.Tensors {
		off["update"] = math.Hypot(off["update"], distance(summary.Weights[name], want)/r.UpdateNorm)
	}
	return off, nil
}
