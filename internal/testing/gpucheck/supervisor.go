package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
)

const (
	hostDeadline = 5 * time.Minute // for a stretch of work off the GPU, such as PyTorch's compiling
	lastWait     = 5 * time.Second // for a killed process, which may never leave the driver
)

// supervisor runs several checks at once, so that their compiling and their work on the CPU overlap, and gives them
// turns on the GPU in the order of their list. While one has reserved it, no other starts, and the peers are stopped.
type supervisor struct {
	dir      string // for the checks' output
	jobs     int
	deadline time.Duration
	command  func(protocol.Check) *exec.Cmd
	report   *report
}

type outcome string

const (
	passed  outcome = "ok"
	failed  outcome = "FAIL"
	skipped outcome = "skip" // the machine lacks something that it needs
	cut     outcome = "cut"  // the run ended first
)

// job is a check, and what has become of it.
type job struct {
	protocol.Check
	*process          // nil unless it is running
	output   *os.File // of the process
	began    time.Time
	prepared time.Duration // how long it took to ask for its first turn, which includes the driver's compiling

	wants, holds protocol.Verb // a turn on the GPU
	stopped      bool
	left         time.Duration // until it is killed or, once it has an outcome, abandoned

	doing            string
	skips            bool
	outcome          outcome
	reasons, figures []string
	details, summary []string
	seconds          float64
	targets          []string
}

func (j *job) running() bool { return j.process != nil }

// run returns when every check has an outcome.
func (s *supervisor) run(ctx context.Context, checks []protocol.Check) (jobs []*job) {
	for _, c := range checks {
		jobs = append(jobs, &job{Check: c})
	}
	messages, over := make(chan message), make(chan struct{})
	defer close(over)
	clock := time.NewTicker(50 * time.Millisecond)
	defer clock.Stop()
	for last, queue := time.Now(), jobs; ; {
		running := slices.DeleteFunc(slices.Clone(jobs), func(j *job) bool { return !j.running() })
		if len(queue) == 0 && len(running) == 0 {
			return jobs
		}
		if ctx.Err() != nil {
			for _, j := range slices.Concat(running, queue) {
				j.kill(cut, context.Cause(ctx).Error())
			}
			queue = nil
		}
		if reserved := grantTurns(running, s.deadline); !reserved && len(queue) > 0 && len(running) < s.jobs {
			j := queue[0]
			queue = queue[1:]
			s.start(j, func(m message) {
				m.from = j
				select {
				case messages <- m:
				case <-over:
				}
			})
			continue
		}
		select {
		case m := <-messages:
			s.hear(m)
		case now := <-clock.C:
			for _, j := range running {
				s.elapse(j, min(now.Sub(last), time.Second)) // a longer gap is this process's own delay
			}
			last = now
		}
	}
}

func (s *supervisor) start(j *job, send func(message)) {
	j.began, j.left, j.doing = time.Now(), hostDeadline, "preparing"
	var err error
	if j.output, err = os.CreateTemp(s.dir, "output"); err == nil {
		j.process, err = start(s.command(j.Check), j.output, send)
	}
	if err != nil {
		s.finish(j, err)
	} else if j.Benchmark == "" {
		j.yieldCores()
	}
}

// grantTurns reports whether the GPU is now reserved.
func grantTurns(running []*job, deadline time.Duration) (reserved bool) {
	held := func(turn protocol.Verb) bool {
		return slices.ContainsFunc(running, func(j *job) bool { return j.holds == turn })
	}
	var granted []*job
	for _, j := range running {
		if held(protocol.Reserve) || j.wants == protocol.Reserve && held(protocol.Share) {
			break // those after it wait too, or it might never have its turn
		}
		if j.wants != "" {
			j.holds, j.wants, j.left, granted = j.wants, "", deadline, append(granted, j)
		}
	}
	reserved = held(protocol.Reserve)
	for _, j := range running {
		if stop := reserved && j.Peer && j.holds == "" && j.outcome == ""; stop != j.stopped {
			j.stopped = stop
			j.signal(map[bool]syscall.Signal{true: syscall.SIGSTOP, false: syscall.SIGCONT}[stop])
		}
	}
	for _, j := range granted {
		j.grant()
	}
	return reserved
}

func (s *supervisor) hear(m message) {
	j := m.from
	if m.ended && j.running() {
		s.finish(j, m.exit)
	}
	if j.outcome != "" {
		return
	}
	switch m.verb {
	case protocol.Share, protocol.Reserve:
		j.wants, j.prepared = m.verb, cmp.Or(j.prepared, time.Since(j.began))
	case protocol.Release:
		j.holds, j.left = "", hostDeadline
	case protocol.Doing, protocol.Loading:
		if j.doing, j.left = m.text, s.deadline; j.holds == "" {
			j.left = hostDeadline
		} else if m.verb == protocol.Loading {
			j.left += 2 * j.prepared
		}
	case protocol.Figures:
		j.figures = append(j.figures, m.text)
	case protocol.Summary:
		j.summary = append(j.summary, m.text)
		fallthrough
	case protocol.Detail:
		j.details = append(j.details, m.text)
	case protocol.Seconds:
		j.seconds, _ = strconv.ParseFloat(m.text, 64) // 0 is no figure
	case protocol.Targets:
		j.targets = strings.Fields(m.text)
	case protocol.Skip:
		j.skips = true
		fallthrough
	case protocol.Fail:
		j.reasons = append(j.reasons, m.text)
	}
}

// elapse runs a job's clock, which stands while it is kept waiting.
func (s *supervisor) elapse(j *job, by time.Duration) {
	if j.wants != "" || j.stopped {
		return
	}
	switch j.left -= by; {
	case j.left > 0:
	case j.outcome == "":
		j.kill(failed, "it was killed for making no progress in "+j.doing)
	default:
		j.reasons = append(j.reasons, "its process has not ended, and may disturb later timings")
		j.signal(syscall.SIGKILL)
		s.finish(j, nil)
	}
}

// kill leaves a job its turn until its process has gone, and with it any kernel that hangs.
func (j *job) kill(o outcome, reason string) {
	if j.outcome != "" {
		return
	}
	j.outcome, j.reasons = o, append(j.reasons, reason)
	if j.wants, j.left = "", lastWait; j.running() {
		j.signal(syscall.SIGKILL)
	}
}

func (s *supervisor) finish(j *job, exit error) {
	var output []string
	if j.output != nil {
		text, _ := os.ReadFile(j.output.Name()) // it is only quoted
		output = strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
		_ = j.output.Close()
	}
	if j.outcome == "" && exit != nil {
		if j.outcome = failed; len(j.reasons) == 0 {
			j.reasons = append([]string{fmt.Sprintf("%v in %s", exit, j.doing)}, output[max(len(output)-1, 0):]...)
		}
	}
	if j.outcome == failed && j.Peer || j.outcome == "" && j.skips {
		j.outcome = skipped
	}
	j.outcome, j.process = cmp.Or(j.outcome, passed), nil
	s.report.result(j, output)
}
