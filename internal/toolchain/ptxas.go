package toolchain

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// ErrNoPtxas matches, under [errors.Is], the error of a machine that lacks ptxas.
var ErrNoPtxas = errors.New("no ptxas")

// Ptxas is NVIDIA's PTX assembler. It checks PTX on a machine that has no GPU.
type Ptxas struct {
	Path    string
	Release string // such as 12.9
}

var ptxasRelease = regexp.MustCompile(`release (\d+\.\d+)`)

// FindPtxas returns the ptxas that DSCC_PTXAS names, or else the first on PATH,
// in .tools/bin beside the running program, or under CUDA_HOME.
func FindPtxas() (*Ptxas, error) {
	if name := os.Getenv("DSCC_PTXAS"); name != "" {
		p, err := overriddenPtxas(name)
		if err != nil {
			return nil, badinput.Errorf("DSCC_PTXAS: %w; set it to another ptxas, or unset it", err)
		}
		return p, nil
	}
	dirs := searchPath()
	if home := os.Getenv("CUDA_HOME"); filepath.IsAbs(home) {
		dirs = append(dirs, filepath.Join(home, "bin"))
	}
	paths := searchIn(dirs, "ptxas")
	if len(paths) == 0 {
		return nil, fmt.Errorf("%w on PATH or under CUDA_HOME; run `make tools` in dscc's folder, or set DSCC_PTXAS to one", ErrNoPtxas)
	}
	return probePtxas(paths[0])
}

func overriddenPtxas(name string) (*Ptxas, error) {
	path, err := lookOverride(name)
	if err != nil {
		return nil, err
	}
	return probePtxas(path)
}

func probePtxas(path string) (*Ptxas, error) {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	out, _, err := run(ctx, "", path, "--version")
	if err != nil {
		return nil, err
	}
	releases := matches(ptxasRelease, out)
	if len(releases) == 0 {
		return nil, fmt.Errorf("%s is not a ptxas: it reports no release", path)
	}
	return &Ptxas{Path: path, Release: releases[0]}, nil
}

// Assemble checks that a PTX file assembles for a GPU generation, such as sm_80. It keeps no output.
func (p *Ptxas) Assemble(ctx context.Context, sm, ptxPath string) error {
	ptxPath, err := filepath.Abs(ptxPath) // so that a name like -x.ptx is not a flag
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", tempPrefix)
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	_, _, err = run(ctx, "", p.Path, "--gpu-name="+sm, "-o", filepath.Join(dir, "kernels.cubin"), ptxPath)
	return err
}

func (p *Ptxas) String() string { return fmt.Sprintf("ptxas %s (%s)", p.Release, p.Path) }
