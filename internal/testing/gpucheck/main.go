// Command gpucheck tries dscc on a real GPU. `make gpu-check` builds it into a folder that needs only a driver.
//
//	gpu-check                  run every check in the folder that this program is in
//	gpu-check -pack FOLDER     compile them, from the root of a clone
package main

import (
	"archive/zip"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/show"
)

// The files of the folder, beside this program.
const (
	archiveFile = "programs.zip"
	peerFile    = "peer.py"
	tinyMarker  = "tiny" // in the archive
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("gpu-check: ")
	var s suite
	folder := flag.String("pack", "", "compile the checks into `FOLDER`, and run nothing")
	targets := flag.String("targets", "sm_80 sm_89 sm_90a", "with -pack: the GPUs to compile for")
	flag.BoolVar(&s.tiny, "tiny", false, "with -pack: make every model small enough for an interpreter")
	flag.StringVar(&s.python, "python", "python3", "the Python that has PyTorch, or nothing to leave out the comparison")
	flag.Parse()

	var err error
	if s.dir, err = os.MkdirTemp("", "gpu-check"); err != nil {
		log.Fatal(err)
	}
	if *folder != "" {
		err = s.pack(context.Background(), *folder, strings.Fields(*targets))
	} else {
		err = s.run(context.Background())
	}
	if err = errors.Join(err, os.RemoveAll(s.dir)); err != nil {
		log.Fatal(err)
	}
}

// suite is the checks, and where they are.
type suite struct {
	dir    string // of the archive's contents: TARGET/NAME is a compiled folder, and testdata is the repository's
	tiny   bool
	python string

	home     string // of this program
	target   string
	options  dscc.RunOptions
	failures int
}

func (s *suite) run(ctx context.Context) error {
	start := time.Now()
	if err := errors.Join(s.unpack(), s.findGPUs()); err != nil {
		return err
	}
	fmt.Println("\nKernels: one step against the CPU's, as relative errors")
	for _, f := range s.families() {
		s.report(f.name, func() (string, error) { return s.compare(ctx, f) })
	}
	fmt.Println("\nTraining: runs recorded from DeepSpeed, as relative errors")
	for _, name := range s.cases() {
		s.report(name, func() (string, error) { return s.replay(ctx, name) })
	}
	fmt.Println("\nSpeed, in bf16 on one GPU")
	for _, b := range s.benchmarks() {
		s.report(b.name, func() (string, error) { return s.race(ctx, b) })
	}
	if fmt.Printf("\nThat took %v.\n", time.Since(start).Round(time.Second)); s.failures > 0 {
		return fmt.Errorf("%d of the checks failed", s.failures)
	}
	return nil
}

// report names a check before it runs, in case it never ends.
func (s *suite) report(name string, check func() (string, error)) {
	fmt.Printf("  %-22s", name)
	figures, err := check()
	if err != nil {
		s.failures++
		fmt.Printf("FAIL  %v\n", strings.TrimPrefix(figures+": "+err.Error(), ": "))
		return
	}
	fmt.Printf("ok    %s\n", figures)
}

func (s *suite) unpack() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	s.home = filepath.Dir(self)
	archive, err := zip.OpenReader(filepath.Join(s.home, archiveFile))
	if err != nil {
		return fmt.Errorf("%w; copy the whole folder that make gpu-check built", err)
	}
	defer archive.Close()
	if err := os.CopyFS(s.dir, archive); err != nil {
		return err
	}
	_, err = os.Stat(filepath.Join(s.dir, tinyMarker))
	s.tiny = err == nil
	return nil
}

func (s *suite) findGPUs() error {
	cards, err := cuda.Cards()
	if err != nil {
		return err
	}
	t, err := cuda.Target(cards)
	if err != nil {
		return err
	}
	s.target = t.String()
	for _, card := range cards {
		fmt.Printf("%v, %s\n", card, show.Bytes(card.Bytes))
	}
	version, err := cuda.NCCLVersion()
	if err != nil {
		version, s.options.Backend = "not found", dscc.Local
	}
	fmt.Printf("Code for %s. NCCL: %s. It is tried only in runs that have a GPU for each rank.\n", s.target, version)
	return nil
}
