package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/overlap"
	"github.com/dscc-dev/dscc/internal/train"
	"github.com/dscc-dev/dscc/runtime"
)

// stepLog is the file that --log names, if there is one.
type stepLog struct {
	path    string
	kept    int  // the last step that a resumed run does not take again
	trimmed bool // some later steps were moved away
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
	Length      int             `json:"length,omitempty"`
	jsonMetrics

	EvalLoss       *number `json:"eval_loss,omitempty"`
	EvalAccuracy   *number `json:"eval_accuracy,omitempty"`
	EvalPerplexity *number `json:"eval_perplexity,omitempty"`
}

// jsonMetrics leaves out those that a model does not have.
type jsonMetrics struct {
	Accuracy   *number `json:"accuracy,omitempty"`
	Perplexity *number `json:"perplexity,omitempty"`
}

func metricsAsJSON(m runtime.Metrics) (j jsonMetrics) {
	if m.Graded > 0 {
		j.Accuracy = new(number(m.Accuracy))
	}
	if m.Perplexity != 0 {
		j.Perplexity = new(number(m.Perplexity))
	}
	return j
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
	if l.kept > 0 {
		err = l.trim()
	}
	if err == nil {
		l.file, err = os.OpenFile(l.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
	}
	if err != nil {
		return badinput.Errorf("--log: %w", err)
	}
	return nil
}

// setAside renames the log of an earlier run that this one does not continue, if there is one, and returns its new name.
func (l *stepLog) setAside(reserved *overlap.Files) (string, error) {
	if l.path == "" || l.kept > 0 || isStdout(l.path) {
		return "", nil
	}
	return atomicfile.Rotate(l.path, reserved.Has)
}

// abandoned is the file for the steps that a resumed run takes again.
func (l *stepLog) abandoned() string { return l.path + ".abandoned" }

// trim moves away the steps that the checkpoint came too early for, and drops a last line that a crash cut short.
// A line that is no step, such as a user's note, is no reason to drop the steps after it.
func (l *stepLog) trim() error {
	if info, err := os.Stat(l.path); err != nil || !info.Mode().IsRegular() || isStdout(l.path) {
		return nil //nolint:nilerr // there are no earlier lines to take back
	}
	file, err := os.Open(l.path)
	if err != nil {
		return err
	}
	defer file.Close()
	for lines, end := bufio.NewReader(file), int64(0); ; {
		var logged struct{ Step int }
		line, err := lines.ReadBytes('\n')
		if err != nil && err != io.EOF {
			return err
		} else if err != nil {
			return os.Truncate(l.path, end)
		} else if json.Unmarshal(line, &logged) == nil && logged.Step > l.kept {
			if err := l.abandon(io.MultiReader(bytes.NewReader(line), lines)); err != nil {
				return err
			}
			l.trimmed = true
			return os.Truncate(l.path, end)
		}
		end += int64(len(line))
	}
}

func (l *stepLog) abandon(steps io.Reader) error {
	text, err := io.ReadAll(steps)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(l.abandoned(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
	if err != nil {
		return err
	}
	_, err = file.Write(text[:bytes.LastIndexByte(text, '\n')+1])
	return errors.Join(err, file.Close())
}

// write returns an error once. A full disk is no reason to lose the run, but close reports it too.
func (l *stepLog) write(s train.Step) error {
	if l.file == nil || l.failure != nil {
		return nil
	}
	line := logLine{
		Step: s.Step, Loss: number(s.Loss), GradNorm: number(s.GradNorm), LR: number(s.LR), LossScale: number(s.LossScale), Skipped: s.Skipped,
		Seconds: number(s.Duration.Seconds()), Collectives: s.Traffic, Length: s.Length, jsonMetrics: metricsAsJSON(s.Metrics),
	}
	if s.Eval != nil {
		m := metricsAsJSON(s.Eval.Metrics)
		line.EvalLoss, line.EvalAccuracy, line.EvalPerplexity = new(number(s.Eval.Loss)), m.Accuracy, m.Perplexity
	}
	l.failure = json.NewEncoder(l.file).Encode(line)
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
