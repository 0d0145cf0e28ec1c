// Package toolchain finds and runs the outside programs that turn LLVM IR into machine code:
// llc, a linker and ptxas. What they produce is kept in a cache on disk.
package toolchain

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/target"
)

// The major versions of LLVM that are supported.
const (
	MinVersion = 14
	MaxVersion = 22
)

// ErrNoLLVM matches, under [errors.Is], the error of a machine that lacks an llc or a linker for a target.
var ErrNoLLVM = errors.New("no usable LLVM")

const installLLVM = "run `make tools` in dscc's folder, or install LLVM with your package manager " +
	"(`apt install llvm lld`, `dnf install llvm lld`), or set DSCC_LLC to an llc"

// LLVM is one installed llc.
type LLVM struct {
	Path    string
	Version int    // the major version
	Release string // the whole version, such as 19.1.7

	archs       []string // as llc spells them
	gpuFeatures []string // generations and versions of PTX
}

// Find returns the newest llc that compiles for t, having checked that a CPU's code can be linked too.
// It looks for llc and llc-N on PATH and in .tools/bin beside the running program. DSCC_LLC overrides the search.
func Find(t target.Target) (*LLVM, error) {
	found, rejected := discover()
	for _, l := range found {
		if !l.Supports(t) {
			rejected = append(rejected, fmt.Sprintf("%v cannot compile for %v", l, t))
			continue
		}
		if !t.IsGPU() {
			if _, err := l.Linker(t); err != nil {
				return nil, err
			}
		}
		return l, nil
	}
	switch {
	case os.Getenv("DSCC_LLC") != "":
		return nil, badinput.Errorf("DSCC_LLC: %s; set it to another llc, or unset it", rejected[0])
	case len(rejected) == 0:
		rejected = []string{fmt.Sprintf("there is no llc of version %d to %d on PATH", MinVersion, MaxVersion)}
	}
	return nil, fmt.Errorf("%w: %s; %s", ErrNoLLVM, strings.Join(rejected, "; "), installLLVM)
}

// All returns every llc of a supported version in the places where [Find] looks, newest first.
func All() []*LLVM {
	found, _ := discover()
	return found
}

// Supports reports whether l compiles for t. An llc that lacks a GPU generation only warns, so it is asked beforehand.
func (l *LLVM) Supports(t target.Target) bool {
	if t.IsGPU() {
		return slices.Contains(l.gpuFeatures, baseGeneration) && slices.Contains(l.gpuFeatures, baseVersion)
	}
	return slices.Contains(l.archs, strings.ReplaceAll(t.Arch, "_", "-"))
}

func (l *LLVM) String() string { return fmt.Sprintf("LLVM %s (%s)", l.Release, l.Path) }

// discover returns the usable llc programs, newest first, and what is wrong with each of the others.
func discover() (found []*LLVM, rejected []string) {
	paths := search(versioned("llc")...)
	if name := os.Getenv("DSCC_LLC"); name != "" {
		path, err := lookOverride(name)
		if err != nil {
			return nil, []string{err.Error()}
		}
		paths = []string{path}
	}
	probed, errs := make([]*LLVM, len(paths)), make([]error, len(paths))
	var wg sync.WaitGroup
	for i, path := range paths {
		wg.Go(func() { probed[i], errs[i] = probe(path) })
	}
	wg.Wait()
	for i, l := range probed {
		switch {
		case errs[i] != nil:
			rejected = append(rejected, errs[i].Error())
		case l.Version < MinVersion || l.Version > MaxVersion:
			rejected = append(rejected, fmt.Sprintf("%v is not of version %d to %d", l, MinVersion, MaxVersion))
		default:
			found = append(found, l)
		}
	}
	slices.SortStableFunc(found, func(a, b *LLVM) int { return cmp.Compare(b.Version, a.Version) })
	return found, rejected
}

// versioned lists the names under which an LLVM program is installed, newest first.
func versioned(program string) []string {
	var names []string
	for v := MaxVersion; v >= MinVersion; v-- {
		names = append(names, program+"-"+strconv.Itoa(v))
	}
	return append(names, program)
}

// probeTimeout bounds the wait for a program that only has to describe itself.
const probeTimeout = 30 * time.Second

// description is what an llc says of itself.
type description struct {
	Release            string
	Archs, GPUFeatures []string
}

// probe describes the llc at path. The answer is cached until the file changes, so a warm start runs nothing.
func probe(path string) (*LLVM, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	// The fields are in the key because other versions of dscc share the cache.
	key := keyOf(fmt.Sprintf("%#v", description{}), path, fmt.Sprint(info.Size(), info.ModTime().UnixNano()))
	c, err := openCache()
	if err != nil {
		return nil, err
	}
	_, text, err := c.fetch(key, ".json", func() ([]byte, error) {
		d, err := describe(path)
		if err != nil {
			return nil, err
		}
		return json.Marshal(d)
	})
	if err != nil {
		return nil, err
	}
	var d description
	if err := json.Unmarshal(text, &d); err != nil {
		return nil, err
	}
	major, _, _ := strings.Cut(d.Release, ".")
	version, err := strconv.Atoi(major)
	return &LLVM{Path: path, Version: version, Release: d.Release, archs: d.Archs, gpuFeatures: d.GPUFeatures}, err
}

var (
	releaseLine = regexp.MustCompile(`LLVM version (\d+\.\S+)`)
	archLine    = regexp.MustCompile(`(?m)^\s+([\w-]+)\s+- `)
	gpuLine     = regexp.MustCompile(`(?m)^\s+(sm_\w+|ptx\d+)\s+- `)
)

func describe(path string) (description, error) {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	out, _, err := run(ctx, "", path, "--version")
	if err != nil {
		return description{}, err
	}
	releases := matches(releaseLine, out)
	if len(releases) == 0 {
		return description{}, fmt.Errorf("%s is not an llc: it reports no LLVM version", path)
	}
	d := description{Release: releases[0], Archs: matches(archLine, out)}
	if slices.Contains(d.Archs, target.PTX) {
		stdout, stderr, err := run(ctx, "", path, "-march="+target.PTX, "-mcpu=help")
		if err != nil {
			return description{}, err
		}
		d.GPUFeatures = matches(gpuLine, bytes.Join([][]byte{stdout, stderr}, []byte("\n")))
	}
	return d, nil
}

// matches returns the first group of every match.
func matches(re *regexp.Regexp, text []byte) []string {
	var groups []string
	for _, m := range re.FindAllSubmatch(text, -1) {
		groups = append(groups, string(m[1]))
	}
	return groups
}
