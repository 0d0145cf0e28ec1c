package kernelcheck

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/toolchain"
)

// version changes when a trial could give another verdict than it did, so that older ones are forgotten.
const version = "kernel check 1"

// Ledger keeps the verdicts on a module's kernels in the cache, for one model of card under one driver.
// A pass and a failure are separate notes, so a kernel that only sometimes fails cannot be cleared by another rank's luck.
type Ledger struct {
	notes   *toolchain.Notes // nil if the cache cannot be written, and then every run compares every kernel
	code    Code
	machine string
}

// OpenLedger takes the module's PTX, and a text that names the card's model and the driver's release.
func OpenLedger(ptx, machine string) *Ledger {
	notes, _ := toolchain.OpenNotes()
	return &Ledger{notes, SplitPTX(ptx), machine}
}

const passed, failed = "passed", "failed"

func (l *Ledger) key(fingerprint, outcome string) []string {
	return []string{version, l.machine, fingerprint, outcome}
}

func (l *Ledger) hasPassed(fingerprint string) bool {
	if l.notes == nil {
		return false
	}
	text, _ := l.notes.Read(l.key(fingerprint, passed)...)
	return text == passed
}

// Record notes a pass or a wrong result, and returns the file of the latter. If the cache is full, the kernel is only compared again.
func (l *Ledger) Record(v Verdict) (file string) {
	switch fingerprint := v.Fingerprint(l.code); {
	case l.notes == nil:
	case v.Err == nil:
		_ = l.notes.Write(passed, l.key(fingerprint, passed)...)
	case v.IsWrong() && l.notes.Write(v.Report(), l.key(fingerprint, failed)...) == nil:
		return l.notes.Path(l.key(fingerprint, failed)...)
	}
	return ""
}

// Failure is a kernel that must not run.
type Failure struct {
	Err     error
	File    string // holds its [Verdict.Report], if it could be recorded
	Earlier bool   // it is known only from that file
}

func (f *Failure) Error() string { return f.Err.Error() }
func (f *Failure) Unwrap() error { return f.Err }

// Pending returns the trials that have no verdict yet, or a [*Failure] if one has failed before.
func (l *Ledger) Pending(trials []*Trial) (pending []*Trial, _ error) {
	if l.notes == nil {
		return trials, nil
	}
	for _, t := range trials {
		fingerprint := t.Fingerprint(l.code)
		if report, found := l.notes.Read(l.key(fingerprint, failed)...); found {
			message, _, _ := strings.Cut(report, "\n")
			_, how, _ := strings.Cut(message, isWrong) // another program may have had another name for it
			return nil, &Failure{errors.New(t.String() + isWrong + how), l.notes.Path(l.key(fingerprint, failed)...), true}
		}
		if !l.hasPassed(fingerprint) {
			pending = append(pending, t)
		}
	}
	return pending, nil
}

// Settle compares pending trials and records their verdicts, up to the first [*Failure]. Each rank begins at another place in
// the list, and leaves out what has passed meanwhile, so ranks that share a cache share the work.
func (l *Ledger) Settle(ctx context.Context, d Device, pending []*Trial, rank, ranks, cores int) error {
	start := len(pending) * rank / ranks
	open := func(yield func(*Trial) bool) {
		for _, t := range slices.Concat(pending[start:], pending[:start]) {
			if !l.hasPassed(t.Fingerprint(l.code)) && !yield(t) {
				return
			}
		}
	}
	for v := range Compare(ctx, d, open, cores) {
		if file := l.Record(v); ctx.Err() != nil {
			return fmt.Errorf("comparing kernels: %w", context.Cause(ctx))
		} else if v.Err != nil {
			return &Failure{Err: v.Err, File: file}
		}
	}
	return nil
}
