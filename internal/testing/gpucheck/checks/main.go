// Command checks is the part of gpu-check that has dscc in it. From the root of a clone, -pack compiles every check, and appends
// them and the CUDA build of this program to gpu-check. That starts this program once for each check.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
	"github.com/dscc-dev/dscc/internal/tune"
)

// allTargets has the richest first. A card that runs one runs those after it too.
var allTargets = []string{"sm_90a", "sm_89", "sm_80"}

// suite is the checks for one target, and where they are.
type suite struct {
	dir    string // of the archive's contents: TARGET/NAME is a compiled folder, and testdata is the repository's
	target string
	older  bool // than the card's own target
	tiny   bool
	python string

	cards   []cuda.Card
	options driver.RunOptions
	closers []func() error
}

// errSkip marks a check that this machine lacks something for.
var errSkip = errors.New("it cannot run here")

func main() {
	tune.Serve()
	log.SetFlags(0)
	log.SetPrefix("gpu-check: ")
	var s suite
	folder := flag.String("pack", "", "compile the checks into the gpu-check in `FOLDER`, which also has this program's CUDA build")
	targets := flag.String("targets", strings.Join(allTargets, " "), "with -pack: the GPUs to compile for")
	pattern := flag.String("run", "", "with -pack: only the checks whose names match `REGEXP`")
	flag.BoolVar(&s.tiny, "tiny", false, "make every model small enough for an interpreter")
	name := flag.String("check", "", "run this check")
	card := flag.Bool("card", false, "describe the GPUs")
	flag.StringVar(&s.target, "target", "", "with -check: the code to run")
	flag.BoolVar(&s.older, "older", false, "with -check: the card has a later target")
	flag.StringVar(&s.python, "python", "", "a Python that may have NCCL among its packages")
	flag.Parse()

	ctx := context.Background()
	if *folder != "" {
		if err := s.pack(ctx, *folder, strings.Fields(*targets), *pattern); err != nil {
			log.Fatal(err)
		}
		return
	}
	err := s.open()
	if err == nil && *card {
		s.describe()
	} else if err == nil {
		err = s.run(ctx, *name)
	}
	if errors.Is(err, errSkip) || errors.Is(err, cuda.ErrNoMemory) {
		protocol.Skip.Send("%v", err)
	} else if err != nil {
		protocol.Fail.Send("%v", err)
		os.Exit(1)
	}
}

func (s *suite) open() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	s.dir, s.options.Threads = filepath.Dir(self), 2 // other checks have the other cores
	s.cards, err = cuda.Cards()
	return errors.Join(err, os.Setenv(driver.KernelCheckVariable, "0")) // the comparison that precedes a first run has checks of its own
}

func (s *suite) describe() {
	card := s.cards[0]
	protocol.Figures.Send("%v, %d processors, %s; %d in all; driver %s", card, card.Processors, show.Bytes(card.Bytes), len(s.cards), card.DescribeDriver())
	protocol.Targets.Send("%s", strings.Join(slices.DeleteFunc(slices.Clone(allTargets), func(name string) bool {
		t, err := target.Parse(name)
		return err != nil || cuda.Check(s.cards, t) != nil
	}), " "))
}

func (s *suite) run(ctx context.Context, name string) error {
	checks := s.checks()
	i := slices.IndexFunc(checks, func(c check) bool { return c.Name == name })
	if i < 0 {
		return fmt.Errorf("there is no check %q", name)
	}
	if err := checks[i].run(ctx); err != nil {
		return err // after a fault or a hang, closing would only fail too
	}
	var errs []error
	for _, closer := range slices.Backward(s.closers) {
		errs = append(errs, closer())
	}
	return errors.Join(errs...)
}

// size picks between the sizes for a GPU and for an interpreter.
func (s *suite) size(full, tiny int) int {
	if s.tiny {
		return tiny
	}
	return full
}
