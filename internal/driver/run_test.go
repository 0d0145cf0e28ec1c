package driver

import (
	"context"
	"errors"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/store/folder"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func load(t *testing.T, path string, job Job) *Program {
	t.Helper()
	if _, err := toolchain.Find(target.Host()); err != nil {
		t.Fatalf("run make test, which installs LLVM: %v", err)
	}
	p, err := Load(path, job)
	check(t, err)
	t.Cleanup(func() { check(t, p.Close()) })
	return p
}

func loadMLP(t *testing.T, job Job, set ...string) *Program {
	t.Helper()
	job.Config, job.Set, job.Ranks, job.Loss = "../../testdata/cases/mlp-ddp/config.json", set, 2, passes.CrossEntropy
	return load(t, "../../testdata/models/mlp.onnx", job)
}

func doNothing(context.Context, *runtime.Engine) error { return nil }

func TestMemoryLimitIsExact(t *testing.T) {
	peak := cpu.Footprint(loadMLP(t, Job{}).layout, 1)
	p := loadMLP(t, Job{MemoryLimit: peak})
	if threads, err := p.threads(RunOptions{Threads: 8}); err != nil || cpu.Footprint(p.layout, threads) != peak {
		t.Errorf("%d threads do not fit the plan: %v", threads, err)
	}
	p.job.MemoryLimit--
	if _, err := Load(p.source, p.job); !errors.Is(err, ErrBadInput) {
		t.Errorf("a limit one byte short gave %v", err)
	}
}

func TestAnyFolderThatRunsHereAgreesWithTheTargetCPU(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "mlp")
	check(t, loadMLP(t, Job{Target: "amx-lowered"}).WriteFolder(t.Context(), dir, func() error { return nil }))
	load(t, dir, Job{Target: "cpu"})
	if _, err := Load(dir, Job{Target: "amx"}); !errors.Is(err, ErrBadInput) {
		t.Errorf("another target gave %v", err)
	}
}

func TestFolderIsCheckedBeyondItsChecksums(t *testing.T) {
	for phrase, change := range map[string]func(*program.Program){
		"needs warp-drive, which this CPU lacks": func(p *program.Program) { p.Target.Features = []string{"warp-drive"} },
		"the code is for riscv64":                func(p *program.Program) { p.Target.Arch = "riscv64" },
		"not inside the arena":                   func(p *program.Program) { p.ArenaBytes /= 2 },
	} {
		dir := filepath.Join(t.TempDir(), "mlp")
		check(t, loadMLP(t, Job{}).WriteFolder(t.Context(), dir, func() error { return nil }))
		m, err := folder.Open(dir)
		check(t, err)
		change(&m.Program)
		check(t, folder.Format.Write(dir, m))
		p, err := Load(dir, Job{})
		if err == nil {
			err = p.Run(t.Context(), RunOptions{}, doNothing)
		}
		if !errors.Is(err, ErrBadInput) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v; want bad input that says %q", err, phrase)
		}
	}
}
