package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
)

const nameWidth = 30

// report writes each result as it comes, so that whatever ends the run loses none.
type report struct {
	terminal, file io.Writer
	began          time.Time
}

func (r *report) printf(format string, args ...any) {
	_, _ = fmt.Fprintf(io.MultiWriter(r.file, r.terminal), format+"\n", args...) // there is nowhere else to say so
}

// result prints a job that has ended. Only the file gets what its process printed, unless that is very long.
func (r *report) result(j *job, output []string) {
	const mostOutput = 200
	r.printf("%4.0fs  %-5s%-*s%s", time.Since(r.began).Seconds(), j.outcome, nameWidth, j.Name, j.line())
	for _, line := range j.details {
		r.printf("        %s", line)
	}
	if extra := len(output) - mostOutput; extra > 0 {
		output = slices.Replace(output, mostOutput/2, mostOutput/2+extra, "...")
	}
	for _, line := range output {
		_, _ = fmt.Fprintln(r.file, "        |", line)
	}
}

func (j *job) line() string {
	parts := slices.Concat(j.reasons, j.figures)
	if j.seconds > 0 {
		parts = append(parts, j.speed())
	}
	return strings.Join(parts, "; ")
}

func (j *job) speed() string {
	return fmt.Sprintf("%.2f ms, %.0f %s", 1000*j.seconds, j.Work/j.seconds, j.Unit)
}

// summarise is short, for it may be all that is kept of the terminal. It returns an error unless every check that can run here passed.
func (r *report) summarise(card *job, jobs []*job) error {
	const mostReasons, reasonWidth = 12, 200
	with := func(o outcome) []*job {
		return slices.DeleteFunc(slices.Clone(jobs), func(j *job) bool { return j.outcome != o })
	}
	names := func(jobs []*job) string {
		var all []string
		for _, j := range jobs {
			all = append(all, j.Name)
		}
		return strings.Join(all, " ")
	}
	r.printf("\nSummary: %s", card.line())
	for _, j := range jobs {
		if len(j.summary) > 0 {
			r.printf("%s:\n  %s", j.Name, strings.Join(j.summary, "\n  "))
		}
	}
	for _, j := range jobs {
		if j.seconds == 0 {
			continue
		}
		line := j.speed()
		if peer := slices.IndexFunc(jobs, func(p *job) bool { return p.Peer && p.Benchmark == j.Benchmark && p.seconds > 0 }); peer >= 0 && !j.Peer {
			line += fmt.Sprintf(", %.3f times as fast as torch.compile", jobs[peer].seconds/j.seconds)
		}
		if j.outcome == failed {
			line += ", BUT IT FAILED"
		}
		r.printf("%-*s%s", nameWidth, j.Name, line)
	}
	for _, o := range []outcome{skipped, failed} {
		for i, j := range with(o) {
			if i == mostReasons {
				r.printf("%-5s%s", o, names(with(o)[i:]))
				break
			}
			r.printf("%-5s%s: %.*s", o, j.Name, reasonWidth, strings.Join(j.reasons, "; "))
		}
	}
	if unfinished := with(cut); len(unfinished) > 0 {
		r.printf("Not finished, for %s: %s", unfinished[0].reasons[len(unfinished[0].reasons)-1], names(unfinished))
	}
	counts := fmt.Sprintf("%d passed, %d failed, %d skipped and %d not finished, in %v",
		len(with(passed)), len(with(failed)), len(with(skipped)), len(with(cut)), time.Since(r.began).Round(time.Second))
	if len(with(failed))+len(with(cut)) > 0 {
		_, _ = fmt.Fprintln(r.file, counts)
		return errors.New(counts)
	}
	r.printf("%s", counts)
	return nil
}
