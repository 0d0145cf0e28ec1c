package toolchain

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/target"
)

// machine is a PATH of stand-in programs that log their runs.
type machine struct {
	t   *testing.T
	bin string
}

func newMachine(t *testing.T) machine {
	m := machine{t, t.TempDir()}
	t.Setenv("PATH", m.bin)
	t.Setenv("DSCC_CACHE", t.TempDir())
	for _, name := range []string{"DSCC_LLC", "DSCC_PTXAS", "CUDA_HOME"} {
		t.Setenv(name, "")
	}
	return m
}

func (m machine) install(name, script string) string {
	path := filepath.Join(m.bin, name)
	write(m.t, path, fmt.Sprintf("#!/bin/sh\necho %s >>\"${0%%/*}/log\"\n%s\n", name, script))
	return path
}

// installLLC adds an llc that compiles a one-line unit to itself, after its flags.
func (m machine) installLLC(name, release string, gpuFeatures ...string) string {
	about := "LLVM version " + release + "\n  x86-64 - x\n  aarch64 - x\n  nvptx64 - x\n  ptx70 - x\n"
	for _, feature := range gpuFeatures {
		about += "  " + feature + " - x\n"
	}
	return m.install(name, `case "$*" in *version | *help) echo '`+about+`' ;; *) read -r unit; echo "$* $unit" ;; esac`)
}

// installLinker adds a linker whose output is the list of its objects.
func (m machine) installLinker(name string) string {
	return m.install(name, `while [ "$1" != -o ]; do shift; done; out=$2; shift 2; echo "$@" >"$out"`)
}

// wantRuns checks which programs have run since it was last called.
func (m machine) wantRuns(want string) {
	m.t.Helper()
	if got := m.runs(); got != want {
		m.t.Errorf("ran %q, want %q", got, want)
	}
}

func (m machine) runs() string {
	path := filepath.Join(m.bin, "log")
	log, _ := os.ReadFile(path)
	write(m.t, path, "")
	return strings.Join(strings.Fields(string(log)), " ")
}

func TestFindPrefersTheNewestThatServes(t *testing.T) {
	m := newMachine(t)
	m.installLinker("ld")
	old := m.installLLC("llc-14", "14.0.6", "sm_80", "ptx81")
	m.installLLC("llc", "20.1.0")
	m.installLLC("llc-18", "18.1.8", "sm_80", "sm_89")
	m.install("llc-22", "exit 1")
	if err := os.Symlink(old, filepath.Join(m.bin, "llc-15")); err != nil {
		t.Fatal(err)
	}
	var versions []int
	for _, l := range All() {
		versions = append(versions, l.Version)
	}
	if diff := cmp.Diff([]int{20, 18, 14}, versions); diff != "" {
		t.Error(diff)
	}
	if l := must(Find(target.Host()))(t); l.Version != 20 {
		t.Errorf("found %v for the CPU", l)
	}
	if l := must(Find(sm80))(t); l.Version != 18 {
		t.Errorf("found %v for sm_80", l)
	}
	if l := must(Find(must(target.Parse("sm_90a"))(t)))(t); l.Version != 18 {
		t.Errorf("found %v for sm_90a, which any llc that knows sm_80 serves", l)
	}
	m.installLLC("llc-14", "14.0.6")
	m.installLLC("llc-18", "18.1.8", "sm_75")
	_, err := Find(sm80)
	wantNoLLVM(t, err, "LLVM 18.1.8", "cannot compile for sm_80", "llc-22: exit status 1")
}

func wantNoLLVM(t *testing.T, err error, parts ...string) {
	t.Helper()
	wantError(t, err, append(parts, "install")...)
	if !errors.Is(err, ErrNoLLVM) {
		t.Errorf("%v is not ErrNoLLVM", err)
	}
}

func TestFindSaysWhatIsMissing(t *testing.T) {
	m := newMachine(t)
	_, err := Find(target.Host())
	wantNoLLVM(t, err, "no llc of version 14 to 22")

	m.installLLC("llc", "13.0.1")
	_, err = Find(target.Host())
	wantNoLLVM(t, err, "LLVM 13.0.1", "not of version 14 to 22")

	m.installLLC("llc-19", "19.1.7", "sm_80")
	must(Find(sm80))(t)
	_, err = Find(target.Host())
	wantNoLLVM(t, err, "no linker")

	foreign := target.NEON
	if target.Host().Arch == target.ARM64 {
		foreign = target.AVX2
	}
	m.installLinker("ld")
	must(Find(target.Host()))(t)
	_, err = Find(foreign)
	wantNoLLVM(t, err, "no linker for "+foreign.Arch)
	m.installLinker("ld.lld-19")
	must(Find(foreign))(t)

	t.Chdir(m.bin)
	for _, path := range []string{"", "."} {
		t.Setenv("PATH", path)
		_, err = Find(target.Host())
		wantNoLLVM(t, err, "no llc")
	}
}

func TestOverrides(t *testing.T) {
	m := newMachine(t)
	m.installLLC("llc-22", "22.1.0", "sm_80")
	t.Setenv("DSCC_LLC", m.installLLC("mine", "15.0.7", "sm_80"))
	if l := must(Find(sm80))(t); l.Version != 15 {
		t.Errorf("found %v", l)
	}
	for _, bad := range []string{"missing", m.install("other", "echo hello")} {
		t.Setenv("DSCC_LLC", bad)
		t.Setenv("DSCC_PTXAS", bad)
		_, llcErr := Find(sm80)
		_, ptxasErr := FindPtxas()
		for name, err := range map[string]error{"DSCC_LLC": llcErr, "DSCC_PTXAS": ptxasErr} {
			wantError(t, err, name, bad)
			if !errors.Is(err, badinput.Err) {
				t.Errorf("%v is not bad input", err)
			}
		}
	}
}

func TestWarmFindRunsNothing(t *testing.T) {
	m := newMachine(t)
	m.installLLC("llc", "19.1.7", "sm_80")
	must(Find(sm80))(t)
	m.wantRuns("llc llc")
	must(Find(sm80))(t)
	m.wantRuns("")

	m.installLLC("llc", "20.1.10", "sm_80")
	if l := must(Find(sm80))(t); l.Version != 20 {
		t.Errorf("found %v after an upgrade", l)
	}
}

func TestFindPtxas(t *testing.T) {
	m := newMachine(t)
	if _, err := FindPtxas(); !errors.Is(err, ErrNoPtxas) {
		t.Errorf("got %v, want ErrNoPtxas", err)
	}
	wantRelease := func(want string) {
		t.Helper()
		if p := must(FindPtxas())(t); p.Release != want {
			t.Errorf("found %v, want release %s", p, want)
		}
	}
	home := t.TempDir()
	cuda := machine{t, filepath.Join(home, "bin")}
	if err := os.Mkdir(cuda.bin, 0o755); err != nil {
		t.Fatal(err)
	}
	cuda.install("ptxas", "echo release 12.1,")
	t.Setenv("CUDA_HOME", home)
	wantRelease("12.1")
	m.install("ptxas", "echo release 12.2,")
	wantRelease("12.2")
	t.Setenv("DSCC_PTXAS", m.install("mine", "echo release 12.3,"))
	wantRelease("12.3")
}
