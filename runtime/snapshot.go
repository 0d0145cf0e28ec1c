package runtime

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

// Snapshot is the state of training between two optimizer steps: masters, buffers and optimizer
// state, all whole, and the progress. It suits any number of ranks, sharding and precision.
type Snapshot struct {
	State    State
	Progress Progress

	// Histories has a row of FP8's amaxes for each rank, or is nil. A job that they do not fit starts its own.
	Histories *ir.Tensor
}

// Snapshot returns a copy of the engine's state. Gradients are no part of it.
func (e *Engine) Snapshot(ctx context.Context) (*Snapshot, error) {
	histories, err := e.gatherHistories(ctx)
	if err != nil {
		return nil, err
	}
	s := &Snapshot{State: State{}, Progress: e.progress, Histories: histories}
	for _, t := range e.entries {
		if persists(t.Role) {
			if s.State[Key{t.Role, t.Name}], err = e.Saved(ctx, t.Role, t.Name); err != nil {
				return nil, err
			}
		}
	}
	return s, nil
}

// Restore continues from a snapshot of the same model and optimizer, and drops any gradients.
func (e *Engine) Restore(ctx context.Context, s *Snapshot) error {
	if _, err := e.next(program.Clear); err != nil {
		return err
	}
	if p := s.Progress; min(p.Updates, p.Skips, p.Steps-p.Updates, p.Scaler.Clean) < 0 || !(p.LR >= 0 && p.Scaler.Scale > 0) {
		return badinput.Errorf("the snapshot's progress is impossible: %+v", p)
	}
	if err := e.checkState(s.State, persists); err != nil {
		return fmt.Errorf("the snapshot is of another model or optimizer: %w", err)
	}
	if err := e.Load(ctx, s.State); err != nil {
		return err
	}
	e.progress = s.Progress
	e.restoreHistories(s.Histories)
	// A scale that was never dynamic is the config's to say, and so is one that no longer is.
	if scaling := e.program.Settings.LossScale; !scaling.Dynamic || s.Progress.Scaler.Tolerance == 0 {
		e.progress.Scaler = scaling.Start()
	}
	e.restart()
	return e.call(ctx, program.Clear)
}

// A snapshot's file is safetensors, with a tensor ROLE/NAME for each of its own and a vector of its progress.
const (
	progressTensor  = "progress/1"
	historiesTensor = "histories/1" // only under FP8
)

// fields lists p's numbers in the order that a file holds them.
func (p *Progress) fields() []any {
	return []any{&p.Steps, &p.Updates, &p.Skips, &p.Scaler.Scale, &p.Scaler.Clean, &p.Scaler.Tolerance, &p.FixedLR, &p.LR}
}

// Save writes s to a file, whole or not at all.
func (s *Snapshot) Save(path string) error {
	progress := ir.NewTensor(ir.TypeOf(ir.F64, len(s.Progress.fields())))
	for i, field := range s.Progress.fields() {
		switch field := field.(type) {
		case *int:
			progress.SetInt(i, int64(*field))
		case *float64:
			progress.SetFloat(i, *field)
		case *bool:
			if *field {
				progress.SetInt(i, 1)
			}
		}
	}
	tensors := map[string]*ir.Tensor{progressTensor: progress}
	if s.Histories != nil {
		tensors[historiesTensor] = s.Histories
	}
	for key, t := range s.State {
		tensors[key.Role.String()+"/"+key.Name] = t
	}
	return atomicfile.Write(path, func(file io.Writer) error { return safetensors.Write(file, tensors) })
}

// ReadSnapshot reads a file that [Snapshot.Save] wrote.
func ReadSnapshot(path string) (*Snapshot, error) {
	file, err := safetensors.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	s := &Snapshot{State: State{}}
	progress, fields := file.Tensors[progressTensor], s.Progress.fields()
	if progress == nil || !progress.Type.Equal(ir.TypeOf(ir.F64, len(fields))) {
		return nil, badinput.Errorf("%s is no snapshot that this dscc can read; if it holds only weights, load it as weights", path)
	}
	for i, field := range fields {
		switch field := field.(type) {
		case *int:
			*field = int(progress.Int(i))
		case *float64:
			*field = progress.Float(i)
		case *bool:
			*field = progress.Float(i) != 0
		}
	}
	for name, t := range file.Tensors {
		if name == progressTensor {
			continue
		}
		value := &ir.Tensor{Type: t.Type, Data: bytes.Clone(t.Data)}
		if name == historiesTensor {
			s.Histories = value
			continue
		}
		var key Key
		role, own, _ := strings.Cut(name, "/")
		if err := key.Role.UnmarshalText([]byte(role)); err != nil {
			return nil, badinput.Errorf("%s: tensor %q: %w", path, name, err)
		}
		key.Name = own
		s.State[key] = value
	}
	return s, nil
}
