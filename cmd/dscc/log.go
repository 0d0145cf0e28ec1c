package main

import (
	"encoding/json"
	"fmt"
	"math"
	"os"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/runtime"
)

// stepLog is the file that --log names, if there is one.
type stepLog struct {
	path    string
	file    *os.File
	failure error
}

type logLine struct {
	Step        int             `json:"step"`
	Loss        number          `json:"loss"`
	GradNorm    number          `json:"grad_norm"`
	LR          number          `json:"lr"`
	LossScale   number          `json:"loss_scale"`
	Skipped     bool            `json:"skipped"`
	Seconds     number          `json:"seconds"`
	Collectives runtime.Traffic `json:"collectives"`
	EvalLoss    *number         `json:"eval_loss,omitempty"`
}

// number is null in JSON when it is not finite.
type number float64

func (n number) MarshalJSON() ([]byte, error) {
	if math.IsNaN(float64(n)) || math.IsInf(float64(n), 0) {
		return []byte("null"), nil
	}
	return json.Marshal(float64(n))
}

// open waits until training starts, so that a run which is refused leaves an earlier log alone.
func (l *stepLog) open() (err error) {
	if l.path == "" {
		return nil
	}
	if l.file, err = os.OpenFile(l.path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o666); err != nil {
		return badinput.Errorf("--log: %w", err)
	}
	return nil
}

// write returns an error once. A full disk is no reason to lose the run, but close reports it too.
func (l *stepLog) write(s dscc.Step) error {
	if l.file == nil || l.failure != nil {
		return nil
	}
	var heldOut *number
	if s.Eval != nil {
		heldOut = new(number(s.Eval.Loss))
	}
	l.failure = json.NewEncoder(l.file).Encode(logLine{
		s.Step, number(s.Loss), number(s.GradNorm), number(s.LR), number(s.LossScale), s.Skipped, number(s.Duration.Seconds()), s.Traffic, heldOut,
	})
	return l.failure
}

func (l *stepLog) close() error {
	if l.file == nil {
		return nil
	}
	if err := l.file.Close(); l.failure == nil {
		return err
	}
	return fmt.Errorf("the log is incomplete: %w", l.failure)
}
