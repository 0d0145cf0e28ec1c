package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/collective/mpi"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
)

func doctorCommand(c console) *cobra.Command {
	command := &cobra.Command{
		Use:     "doctor [MODEL]",
		Short:   "Show what this machine has and lacks, and compare a GPU's kernels with the CPU",
		Example: "  dscc doctor\n  dscc doctor gpt2.onnx --config ds.json --loss causal_lm --dim sequence=1024",
		Args: func(command *cobra.Command, args []string) error {
			if len(args) == 0 && command.Flags().NFlag() == 0 {
				return nil
			}
			return oneModel()(command, args)
		},
	}
	job := addJobFlags(command, c)
	job.addOfflineFlags(command)
	job.Device, job.LossOnly, command.PreRun = driver.CUDA, true, nil // as for training
	command.RunE = func(command *cobra.Command, args []string) error {
		ctx, release := interruptible(command.Context(), nil)
		defer release()
		e := examination{c}
		unfit := e.machine()
		if len(args) == 1 {
			job.model = args[0]
			return e.compareModel(ctx, job)
		}
		if err := cmp.Or(e.compareBuiltIn(ctx), unfit); err != nil {
			return err
		}
		e.print("\nThis machine can compile and train. Only GPU targets need LLVM for PTX and ptxas.\n")
		return nil
	}
	return command
}

// examination prints a report that is fit for a bug. It has no weights and no data, and writes the home folder as ~.
type examination struct{ console }

func (e examination) print(text string) {
	if home, err := os.UserHomeDir(); err == nil && filepath.Clean(home) != "/" {
		text = regexp.MustCompile(regexp.QuoteMeta(filepath.Clean(home))+`\b`).ReplaceAllLiteralString(text, "~")
	}
	e.display.Finish()
	fmt.Fprint(e.out, text)
}

func (e examination) report(what string, found any, err error) {
	text := fmt.Sprint(found)
	if err != nil {
		text = "MISSING: " + err.Error()
	}
	e.print(fmt.Sprintf("%-14s%s\n", what, strings.ReplaceAll(show.Printable(text), "\n", "\n"+strings.Repeat(" ", 14))))
}

func (e examination) gpus() {
	cards, err := cuda.Cards()
	if err != nil {
		e.report("GPUs", nil, err)
		return
	}
	var lines []string
	for _, card := range cards {
		code := "too old for dscc"
		if t, err := cuda.Target([]cuda.Card{card}); err == nil {
			code = "runs " + t.String()
		}
		lines = append(lines, fmt.Sprintf("%v, %s, %s", card, show.Bytes(card.Bytes), code))
	}
	e.report("GPUs", strings.Join(lines, "\n"), nil)
	e.report("Driver", cards[0].DescribeDriver(), nil)
	version, err := cuda.NCCLVersion()
	e.report("NCCL", version, err)
}

// machine fails only for what training on this machine needs.
func (e examination) machine() error {
	name, _, _ := strings.Cut(version(), "\n")
	e.report("dscc", name, nil)
	host := target.Native()
	e.report("CPU", fmt.Sprintf("%v, %s", host, count(runtime.GOMAXPROCS(0), "core", "cores")), nil)
	if bytes, known := cpu.AvailableMemory(); known {
		e.report("Memory", show.Bytes(bytes)+" available", nil)
	}
	e.gpus()
	e.report("MPI", cmp.Or(strings.Join(mpi.Installed(), "\n"), "none; only several hosts need it"), nil)
	var installed []string
	for _, llvm := range toolchain.All() {
		installed = append(installed, llvm.String())
	}
	if len(installed) > 0 {
		e.report("LLVM found", strings.Join(installed, "\n"), nil)
	}
	llvm, noLLVM := toolchain.Find(host)
	if e.report("LLVM for CPU", llvm, noLLVM); noLLVM == nil {
		linker, err := llvm.Linker(host)
		e.report("Linker", linker, err)
	}
	llvm, err := toolchain.Find(target.Target{Arch: target.PTX, SM: "sm_80"})
	e.report("LLVM for PTX", llvm, err)
	ptxas, err := toolchain.FindPtxas()
	e.report("ptxas", ptxas, err)
	cache, noCache := toolchain.CacheDir()
	e.report("Cache", cache, noCache)

	if noLLVM != nil || noCache != nil {
		return errors.New("this machine cannot compile yet; it can run compiled folders")
	}
	return nil
}
