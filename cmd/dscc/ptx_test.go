package main

import (
	"bytes"
	"encoding/json"
	"flag"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/kernelcheck"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/testing/ptxsim"
	"github.com/dscc-dev/dscc/internal/toolchain"
)

var (
	everyCase   = flag.String("assemble", "", "folders of reference cases, with commas between them, all of which TestPTXAssembles then assembles")
	everyGPU    = flag.String("gpus", "sm_80,sm_89,sm_90a", "the targets that -assemble uses, with commas between them")
	interpreted = flag.String("interpret", "^$", "a pattern of CASE/TARGET, whose kernels TestPTXAssembles also runs in the interpreter")
)

// casesIn lists the cases in some folders, which have commas between them.
func casesIn(t *testing.T, folders string) (dirs []string) {
	for folder := range strings.SplitSeq(folders, ",") {
		cases, err := filepath.Glob(filepath.Join(folder, "*", "case.json"))
		if len(cases) == 0 {
			t.Fatalf("%s holds no cases (%v)", folder, err)
		}
		for _, path := range cases {
			dirs = append(dirs, filepath.Dir(path))
		}
	}
	return dirs
}

func TestPTXAssembles(t *testing.T) {
	ptxas, err := toolchain.FindPtxas()
	if err != nil {
		t.Fatalf("run make test, which installs ptxas: %v", err)
	}
	targets := map[string][]string{testdata + "cases/gpt2-ddp": {"sm_89"}, testdata + "cases/gpt2-bf16": {"sm_80", "sm_90a"}}
	if *everyCase != "" {
		clear(targets)
		for _, dir := range casesIn(t, *everyCase) {
			targets[dir] = strings.Split(*everyGPU, ",")
		}
	}
	var tried sync.Map
	for dir, gpus := range targets {
		for _, sm := range gpus {
			t.Run(filepath.Base(dir)+"/"+sm, func(t *testing.T) {
				t.Parallel()
				c, folder := loadCaseFrom(t, dir), t.TempDir()
				expect(t, command(t, "compile", c.Model, c.job(), "--target", sm, "-o", folder), exitOK)
				ptx := filepath.Join(folder, "kernels.ptx")
				check(t, ptxas.Assemble(t.Context(), sm, ptx))

				var plan struct{ Kernels int }
				check(t, json.Unmarshal([]byte(expect(t, command(t, "plan", folder, "--json"), exitOK)), &plan))
				if entries := bytes.Count(readFile(t, ptx), []byte(".entry ")); entries != plan.Kernels || entries == 0 {
					t.Errorf("the PTX has %d of the step's %d kernels", entries, plan.Kernels)
				}
				expect(t, command(t, "train", folder, "--data", c.Data), exitBadInput, "compiled for "+sm, "--target cpu")
				if regexp.MustCompile(*interpreted).MatchString(filepath.Base(dir) + "/" + sm) {
					interpretKernels(t, folder, string(readFile(t, ptx)), &tried)
				}
			})
		}
	}
}

// interpretKernels compares a compiled folder's kernels with their IR, but for those whose fingerprints have been tried.
func interpretKernels(t *testing.T, folder, ptx string, tried *sync.Map) {
	p, err := driver.Load(folder, driver.Job{})
	check(t, err)
	defer func() { check(t, p.Close()) }()
	module, err := ptxsim.Parse(ptx)
	check(t, err)
	code, ran := kernelcheck.SplitPTX(ptx), 0
	for _, part := range p.Layout().Parts() {
		device := kernelcheck.InMemory(part, func(k program.Kernel, buffers [][]byte) error { return module.LaunchKernel(k, buffers...) })
		for _, trial := range kernelcheck.Trials(part, p.Final()) {
			if _, seen := tried.LoadOrStore(trial.Fingerprint(code), true); seen {
				continue
			}
			ran++
			if coverage, err := trial.Check(t.Context(), device); err != nil {
				t.Error(err)
			} else if len(coverage.Vacuous) > 0 {
				t.Errorf("%v would pass with zeros in its results %v", trial, coverage.Vacuous)
			}
		}
	}
	t.Logf("%d more kernels were interpreted", ran)
}
