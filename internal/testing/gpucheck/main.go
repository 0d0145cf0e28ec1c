// Command gpucheck tries dscc on a real GPU. `make gpu-check` builds it as one file that needs only a driver.
//
// It never touches the GPU itself. It unpacks the program in checks/ and what that compiled, and runs each check
// as a process of its own, since a kernel that faults or hangs ends a process's use of the driver.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
)

const reportFile = "gpu-check.txt"

var (
	pattern  = flag.String("run", "", "run only the checks whose names match `REGEXP`")
	list     = flag.Bool("list", false, "list the checks, and run none")
	budget   = flag.Duration("time", 9*time.Minute, "skip whatever has not ended after this long")
	deadline = flag.Duration("deadline", 20*time.Second, "kill a check that makes no progress on the GPU for this long")
	jobs     = flag.Int("jobs", min(max(runtime.NumCPU()-4, 2), 12), "run this many checks at once; each holds some of the GPU's memory")
	folder   = flag.String("out", "", "also write the results, as they come, to "+reportFile+" in `FOLDER`")
	python   = flag.String("python", "python3", "the Python that has PyTorch, and perhaps NCCL; nothing leaves out the comparison")
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("gpu-check: ")
	if flag.Parse(); flag.NArg() > 0 || *jobs < 1 || *budget <= 0 || *deadline <= 0 {
		log.Fatal("it takes only flags, whose numbers must be positive; -h lists them")
	}
	dir, err := os.MkdirTemp("", "gpu-check")
	if err == nil {
		err = errors.Join(run(dir), os.RemoveAll(dir))
	}
	if err != nil {
		log.Fatal(err)
	}
}

func run(dir string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	ctx, cancel := context.WithTimeoutCause(ctx, *budget, errors.New("the time ran out"))
	defer cancel()
	wanted, err := regexp.Compile(*pattern)
	if err != nil {
		return fmt.Errorf("-run: %w", err)
	}
	r := &report{terminal: os.Stdout, file: io.Discard, began: time.Now()}
	if *folder != "" {
		if err := os.MkdirAll(*folder, 0o777); err != nil {
			return err
		}
		file, err := os.OpenFile(filepath.Join(*folder, reportFile), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
		if err != nil {
			return err
		}
		defer file.Close()
		r.file = file
	}
	suites, err := unpack(dir)
	if err != nil {
		return err
	}
	s := &supervisor{dir: dir, jobs: *jobs, deadline: *deadline, report: r, command: func(c protocol.Check) *exec.Cmd { return command(dir, c) }}

	card := s.run(ctx, []protocol.Check{{Name: "card", Args: []string{"-card"}}})[0]
	i := slices.IndexFunc(suites, func(s protocol.Suite) bool { return slices.Contains(card.targets, s.Target) })
	if i < 0 && !*list {
		return errors.New("there is no GPU here that runs the targets that were packed")
	}
	checks := slices.DeleteFunc(suites[max(i, 0)].Checks, func(c protocol.Check) bool { return !wanted.MatchString(c.Name) || c.Peer && *python == "" })
	if len(checks) == 0 {
		return fmt.Errorf("no check matches %q; -list names them", *pattern)
	}
	if *list {
		for _, c := range checks {
			r.printf("%-*s%s", nameWidth, c.Name, c.About)
		}
		return nil
	}
	return r.summarise(card, s.run(ctx, checks))
}

func unpack(dir string) (suites []protocol.Suite, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	if err := protocol.Extract(self, dir); err != nil {
		return nil, err
	}
	text, err := os.ReadFile(filepath.Join(dir, protocol.ListFile))
	if err != nil {
		return nil, err
	}
	return suites, json.Unmarshal(text, &suites)
}

// command gives the checks a cache of the driver's for themselves. Each has the driver compile its kernels before it asks
// for the GPU, so that they compile side by side, and in its turn finds them there.
func command(dir string, c protocol.Check) *exec.Cmd {
	if c.Peer {
		return exec.Command(*python, append([]string{filepath.Join(dir, protocol.PeerFile)}, c.Args...)...)
	}
	worker := exec.Command(filepath.Join(dir, protocol.WorkerFile), append([]string{"-python", *python}, c.Args...)...)
	worker.Env = append(os.Environ(), "DSCC_CACHE="+filepath.Join(dir, "cache"),
		"CUDA_CACHE_PATH="+filepath.Join(dir, "driver-cache"), "CUDA_CACHE_DISABLE=0", fmt.Sprint("CUDA_CACHE_MAXSIZE=", 2<<30))
	return worker
}
