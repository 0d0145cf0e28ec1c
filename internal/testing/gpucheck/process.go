package main

import (
	"bufio"
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
)

// process is a check's, and leads a group that has all that it starts.
type process struct {
	id     int
	grants io.Writer
}

// message is one from a check, or else says that its process has ended.
type message struct {
	from *job
	verb protocol.Verb
	text string

	ended bool
	exit  error
}

// start runs a command, whose output goes to a file, and passes on its messages and then its end.
func start(command *exec.Cmd, output *os.File, send func(message)) (*process, error) {
	grants, err := command.StdinPipe()
	if err != nil {
		return nil, err
	}
	messages, sink, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer sink.Close()
	command.Stdout, command.Stderr, command.ExtraFiles = output, output, []*os.File{sink}
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := command.Start(); err != nil {
		return nil, errors.Join(err, messages.Close())
	}
	p, exit := &process{command.Process.Pid, grants}, make(chan error, 1)
	go func() {
		exit <- command.Wait()
		p.signal(syscall.SIGKILL)
		_ = messages.SetReadDeadline(time.Now().Add(lastWait)) // one that has left the group may hold the pipe
	}()
	go func() {
		defer messages.Close()
		for lines := bufio.NewScanner(messages); lines.Scan(); {
			verb, text, _ := strings.Cut(lines.Text(), " ")
			send(message{verb: protocol.Verb(verb), text: text})
		}
		send(message{ended: true, exit: <-exit})
	}()
	return p, nil
}

// These fail only if the process has ended, which its last message will say.

func (p *process) signal(s syscall.Signal) { _ = syscall.Kill(-p.id, s) }
func (p *process) grant()                  { _, _ = io.WriteString(p.grants, "\n") }
func (p *process) yieldCores()             { _ = syscall.Setpriority(syscall.PRIO_PGRP, p.id, 10) }
