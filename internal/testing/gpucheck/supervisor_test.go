package main

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
)

// script is a check in the shell's language. All of a test's run in one folder.
func script(name, text string) protocol.Check {
	const prelude = `say() { echo "$@" >&3; }; turn() { say $1; read -r _; }; await() { until [ -e $1 ]; do sleep 0.01; done; }; `
	return protocol.Check{Name: name, Args: []string{"-c", prelude + text}}
}

// supervise gives all that is printed, with the error last.
func supervise(ctx context.Context, t *testing.T, jobs int, deadline time.Duration, checks ...protocol.Check) string {
	var printed strings.Builder
	dir, r := t.TempDir(), &report{terminal: &printed, file: io.Discard, began: time.Now()}
	s := &supervisor{dir: dir, jobs: jobs, deadline: deadline, report: r, command: func(c protocol.Check) *exec.Cmd {
		command := exec.Command("sh", c.Args...)
		command.Dir = dir
		return command
	}}
	if err := r.summarise(&job{}, s.run(ctx, checks)); err != nil {
		printed.WriteString(err.Error())
	}
	return printed.String()
}

func wantLines(t *testing.T, printed string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(printed) {
			t.Errorf("no line matches %q in:\n%s", pattern, printed)
		}
	}
}

func TestACheckThatCrashesOrHangsCostsOnlyItself(t *testing.T) {
	printed := supervise(t.Context(), t, 1, 100*time.Millisecond,
		script("crash", "say doing a launch; echo illegal address >&2; exit 3"),
		script("hang", "mkfifo alive; (exec 4<>alive; touch started; sleep 1000) & await started; say doing kernel_7; turn reserve; wait"),
		script("orphans", "exec 4<>alive 5<alive 4>&-; cat <&5"), // this ends only once no process holds the pipe
		script("wrong", "say figures off by 2; say fail the limit is 1; exit 1"),
		script("unfit", "say skip no NCCL"))
	wantLines(t, printed, "^FAIL crash: exit status 3 in a launch; illegal address$", "^FAIL hang: it was killed for making no progress in kernel_7$",
		"ok +orphans", "FAIL wrong +the limit is 1; off by 2$", "^skip unfit: no NCCL$", "^1 passed, 3 failed, 1 skipped and 0 not finished")
}

func TestATimingHasTheGPUToItself(t *testing.T) {
	timed, peer := script("timed", `await sharing; await compiling; touch asked; turn reserve; [ ! -e sharing ] || exit 1
		sleep 0.05; rm compiling; sleep 0.1; [ ! -e compiling ] && [ ! -e later ] || exit 2; say seconds 0.5; touch timed`),
		script("peer", "until [ -e timed ]; do echo >compiling; sleep 0.01; done; turn reserve; say seconds 0.6")
	timed.Benchmark, timed.Work, timed.Unit = "step", 100, "tokens/s"
	peer.Benchmark, peer.Work, peer.Unit, peer.Peer = "step", 100, "tokens/s", true
	broken := script("broken", "exit 1")
	broken.Peer = true
	printed := supervise(t.Context(), t, 3, time.Minute, timed, peer,
		script("sharer", "turn share; touch sharing; await asked; sleep 0.1; rm sharing; say release; await timed"), script("later", "touch later"), broken)
	wantLines(t, printed, `^timed +500.00 ms, 200 tokens/s, 1.200 times as fast as torch.compile$`, "^4 passed, 0 failed, 1 skipped")
}

func TestTheEndOfTheTimeIsReported(t *testing.T) {
	ctx, cancel := context.WithTimeoutCause(t.Context(), 50*time.Millisecond, errors.New("the time ran out"))
	defer cancel()
	printed := supervise(ctx, t, 1, time.Minute, script("slow", "sleep 1000"), script("last", ""))
	wantLines(t, printed, "^Not finished, for the time ran out: slow last$", "^0 passed, 0 failed, 0 skipped and 2 not finished")
}

func TestTheArchiveComesBackFromABinary(t *testing.T) {
	from, to, binary := t.TempDir(), t.TempDir(), filepath.Join(t.TempDir(), "gpu-check")
	name := filepath.Join("sm_80", "checks")
	if err := errors.Join(os.Mkdir(filepath.Join(from, "sm_80"), 0o777), os.WriteFile(filepath.Join(from, name), []byte("#!/bin/sh\n"), 0o777),
		os.WriteFile(binary, []byte("a program of some length"), 0o777)); err != nil {
		t.Fatal(err)
	}
	if err := protocol.Extract(binary, to); err == nil || !strings.Contains(err.Error(), "has no checks") {
		t.Errorf("a bare binary gave %v", err)
	}
	if err := errors.Join(protocol.Append(binary, from, zstd.SpeedFastest), protocol.Extract(binary, to), exec.Command(filepath.Join(to, name)).Run()); err != nil {
		t.Error(err)
	}
}
