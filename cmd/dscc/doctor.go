package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"runtime"
	"strings"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/collective/mpi"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
)

func doctorCommand(c console) *cobra.Command {
	return &cobra.Command{
		Use:   "doctor",
		Short: "Show what this machine has, what it lacks, and how to get that",
		Args:  cobra.NoArgs,
		RunE:  func(*cobra.Command, []string) error { return doctor(c.out) },
	}
}

func reportGPUs(report func(what string, found any, err error)) {
	cards, err := cuda.Cards()
	if err != nil {
		report("GPUs", nil, err)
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
	report("GPUs", strings.Join(lines, "\n"), nil)
	version, err := cuda.NCCLVersion()
	report("NCCL", version, err)
}

// doctor fails only for what training on this machine needs.
func doctor(out io.Writer) error {
	report := func(what string, found any, err error) {
		text := fmt.Sprint(found)
		if err != nil {
			text = "MISSING: " + err.Error()
		}
		fmt.Fprintf(out, "%-14s%s\n", what, strings.ReplaceAll(show.Printable(text), "\n", "\n"+strings.Repeat(" ", 14)))
	}
	host := target.Native()
	report("CPU", fmt.Sprintf("%v, %s", host, count(runtime.GOMAXPROCS(0), "core", "cores")), nil)
	if bytes, known := cpu.AvailableMemory(); known {
		report("Memory", show.Bytes(bytes)+" available", nil)
	}
	reportGPUs(report)
	report("MPI", cmp.Or(strings.Join(mpi.Installed(), "\n"), "none; only several hosts need it"), nil)
	var installed []string
	for _, llvm := range toolchain.All() {
		installed = append(installed, llvm.String())
	}
	if len(installed) > 0 {
		report("LLVM found", strings.Join(installed, "\n"), nil)
	}
	llvm, noLLVM := toolchain.Find(host)
	if report("LLVM for CPU", llvm, noLLVM); noLLVM == nil {
		linker, err := llvm.Linker(host)
		report("Linker", linker, err)
	}
	llvm, err := toolchain.Find(target.Target{Arch: target.PTX, SM: "sm_80"})
	report("LLVM for PTX", llvm, err)
	ptxas, err := toolchain.FindPtxas()
	report("ptxas", ptxas, err)
	cache, noCache := toolchain.CacheDir()
	report("Cache", cache, noCache)

	if noLLVM != nil || noCache != nil {
		return errors.New("this machine cannot compile yet; it can run compiled folders")
	}
	_, err = fmt.Fprintln(out, "\nThis machine can compile and train. Only GPU targets need LLVM for PTX and ptxas.")
	return err
}
