package toolchain

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/dscc-dev/dscc/internal/target"
)

var sm80 = target.Target{Arch: target.PTX, SM: "sm_80"}

const (
	mulAdd = `define float @mul_add(float %a, float %b, float %c) {
  %p = fmul float %a, %b
  %s = fadd float %p, %c
  ret float %s
}`
	caller = `declare float @mul_add(float, float, float)
define float @square_plus(float %a, float %c) {
  %r = call float @mul_add(float %a, float %a, float %c)
  ret float %r
}`
)

// eachLLVM runs a test with every llc installed, each on an empty cache.
func eachLLVM(t *testing.T, test func(*testing.T, *LLVM)) {
	for _, l := range installed(t) {
		t.Run(l.Release, func(t *testing.T) {
			t.Setenv("DSCC_CACHE", t.TempDir())
			test(t, l)
		})
	}
}

func installed(t *testing.T) []*LLVM {
	if _, err := Find(target.Host()); err != nil {
		t.Skip(err)
	}
	return All()
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got error %v, want one with %q", err, part)
		}
	}
}

// checkLibrary runs a build of mulAdd and caller, and checks that it stands alone.
func checkLibrary(t *testing.T, path string) {
	t.Helper()
	var squarePlus func(a, c float32) float32
	purego.RegisterLibFunc(&squarePlus, must(purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL))(t), "square_plus")
	// 4097² is 2^24 + 8193, which float32 rounds to 2^24 + 8192. Fused, the result would be 8193.
	if got := squarePlus(4097, -(1 << 24)); got != 8192 {
		t.Errorf("4097*4097 - 2^24 = %v, want 8192", got)
	}
	f := must(elf.Open(path))(t)
	defer f.Close()
	if needs := must(f.ImportedLibraries())(t); len(needs) > 0 {
		t.Errorf("the library needs %v", needs)
	}
	if !slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_GNU_STACK && p.Flags&elf.PF_X == 0 }) {
		t.Error("the library has an executable stack")
	}
}

func TestBuildRuns(t *testing.T) {
	eachLLVM(t, func(t *testing.T, l *LLVM) {
		checkLibrary(t, must(l.Build(t.Context(), target.Host(), []string{mulAdd, caller}))(t))
	})
}

func TestEveryLinker(t *testing.T) {
	l := installed(t)[0]
	t.Setenv("DSCC_CACHE", t.TempDir())
	objects := must(l.Objects(t.Context(), target.Host(), []string{mulAdd, caller}))(t)
	for _, linker := range search(append(versioned("ld.lld"), "ld", "cc")...) {
		t.Run(filepath.Base(linker), func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "kernels.so")
			write(t, path, string(must(link(t.Context(), linker, objects, t.TempDir()))(t)))
			checkLibrary(t, path)
			_, err := link(t.Context(), linker, objects[1:], t.TempDir())
			wantError(t, err, "undefined", "mul_add")
		})
	}
}

func TestObjectsForEveryCPU(t *testing.T) {
	eachLLVM(t, func(t *testing.T, l *LLVM) {
		machines := map[string]elf.Machine{target.X86: elf.EM_X86_64, target.ARM64: elf.EM_AARCH64}
		for _, cpu := range []target.Target{target.SSE4, target.AVX2, target.AVX512BF16, target.NEON} {
			f := must(elf.Open(must(l.Objects(t.Context(), cpu, []string{mulAdd}))(t)[0]))(t)
			if f.Machine != machines[cpu.Arch] {
				t.Errorf("%v: the object is for %v", cpu, f.Machine)
			}
			f.Close()
		}
	})
}

func TestInstructionChoice(t *testing.T) {
	double := func(lanes int) string {
		return strings.ReplaceAll(`define void @double(V* %p) {
  %x = load V, V* %p, align 4
  %y = fadd V %x, %x
  store V %y, V* %p, align 4
  ret void
}`, "V", fmt.Sprintf("<%d x float>", lanes))
	}
	const shift = "define i64 @shift(i64 %a, i64 %n) {\n %r = shl i64 %a, %n\n ret i64 %r\n}"
	tests := []struct {
		target           target.Target
		unit, want, shun string
	}{
		{target.SSE4, double(8), "xmm", "ymm"},
		{target.AVX2, double(8), "ymm", "xmm"}, // an unaligned access is not split
		{target.AVX2, double(16), "ymm", "zmm"},
		{target.AVX512, double(16), "zmm", "ymm"},
		{target.AVX512, shift, "shlq", "shlx"}, // no target lists BMI2
		{target.AVX2, mulAdd, "vmulss", "vfmadd"},
		{target.NEON, mulAdd, "fmul", "fmadd"},
		{sm80, mulAdd, "mul.rn.f32", "fma."},
		{sm80, mulAdd, "add.rn.f32", "fma."},
	}
	eachLLVM(t, func(t *testing.T, l *LLVM) {
		for _, test := range tests {
			args := slices.DeleteFunc(flags(test.target), func(f string) bool { return f == "-filetype=obj" })
			out, _, err := run(t.Context(), test.unit, l.Path, args...)
			if asm := string(out); err != nil || !strings.Contains(asm, test.want) || strings.Contains(asm, test.shun) {
				t.Errorf("%v: want %s and no %s, got %v\n%s", test.target, test.want, test.shun, err, asm)
			}
		}
	})
}

func TestPTXAssembles(t *testing.T) {
	ptxas, err := FindPtxas()
	if err != nil {
		t.Skip(err)
	}
	eachLLVM(t, func(t *testing.T, l *LLVM) {
		for _, sm := range []string{"sm_80", "sm_89", "sm_90a"} {
			gpu := must(target.Parse(sm))(t)
			path, err := l.Build(t.Context(), gpu, []string{mulAdd})
			if text := must(os.ReadFile(must(path, err)(t)))(t); !strings.Contains(string(text), ".target "+sm) {
				t.Errorf("the PTX is not for %s:\n%s", sm, text)
			}
			if err := ptxas.Assemble(t.Context(), sm, path); err != nil {
				t.Error(err)
			}
		}
	})
	t.Chdir(t.TempDir())
	write(t, "-bad name.ptx", ".version 7.0\n.target sm_80\nnonsense\n")
	wantError(t, ptxas.Assemble(t.Context(), "sm_80", "-bad name.ptx"), "-bad name.ptx", "nonsense")
}

func TestBuildErrors(t *testing.T) {
	l := installed(t)[0]
	t.Setenv("DSCC_CACHE", t.TempDir())
	_, err := l.Build(t.Context(), target.Host(), []string{mulAdd, "nonsense"})
	wantError(t, err, "unit 1", "nonsense")
	_, err = l.Build(t.Context(), target.Host(), nil)
	wantError(t, err, "no LLVM IR")
	_, err = l.Build(t.Context(), sm80, []string{mulAdd, caller})
	wantError(t, err, "one unit")
	_, err = l.Objects(t.Context(), target.Target{Arch: target.X86, Features: []string{"avx9"}}, []string{mulAdd})
	wantError(t, err, "does not know the target", "avx9")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err = l.Build(ctx, target.Host(), []string{caller}); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled build returned %v", err)
	}
}

// write makes an executable file.
func write(t *testing.T, path, content string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o755); err != nil {
		t.Fatal(err)
	}
}
