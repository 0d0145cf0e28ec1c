package toolchain

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/target"
)

// linkFlags make a shared object that needs no other, not even libc, and whose calls to itself stay inside it.
var linkFlags = []string{"-z", "defs", "-z", "noexecstack", "-Bsymbolic"}

// Linker returns the program that links l's objects for the CPU t.
// That is lld, which links for every CPU, or else the GNU linker or the C compiler for t's architecture.
func (l *LLVM) Linker(t target.Target) (string, error) {
	dirs := searchPath()
	if llc, err := filepath.EvalSymlinks(l.Path); err == nil {
		dirs = append(dirs, filepath.Dir(llc))
	}
	names := append(versioned("ld.lld"), t.Arch+"-linux-gnu-ld")
	if t.Arch == target.Host().Arch {
		names = append(names, "ld", "cc")
	}
	if found := searchIn(dirs, names...); len(found) > 0 {
		return found[0], nil
	}
	return "", fmt.Errorf("%w: there is no linker for %s on PATH; install lld (`apt install lld`, `dnf install lld`)", ErrNoLLVM, t.Arch)
}

// link returns the shared object made of objects. It works in a new folder under scratch.
func link(ctx context.Context, linker string, objects []string, scratch string) ([]byte, error) {
	dir, err := os.MkdirTemp(scratch, tempPrefix)
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	out := filepath.Join(dir, "kernels.so")
	args := linkFlags
	if filepath.Base(linker) == "cc" {
		args = []string{"-nostdlib", "-Wl," + strings.Join(linkFlags, ",")}
	}
	if _, _, err := run(ctx, "", linker, slices.Concat(args, []string{"-shared", "-o", out}, objects)...); err != nil {
		return nil, err
	}
	return os.ReadFile(out)
}
