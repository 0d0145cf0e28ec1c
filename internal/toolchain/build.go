package toolchain

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/dscc-dev/dscc/internal/target"
)

// Build compiles units of LLVM IR in parallel and returns the path, in the cache,
// of a shared object or, for a GPU, of the PTX of the one unit. The file must not be changed.
func (l *LLVM) Build(ctx context.Context, t target.Target, units []string) (string, error) {
	switch {
	case len(units) == 0:
		return "", errors.New("there is no LLVM IR to build")
	case t.IsGPU() && len(units) > 1:
		return "", fmt.Errorf("a GPU's code is one unit of LLVM IR, not %d", len(units))
	}
	j, err := l.newJob(t)
	if err != nil {
		return "", err
	}
	if t.IsGPU() {
		return j.compile(ctx, units[0])
	}
	key := keyOf(slices.Concat([]string{"link", l.Release}, j.flags, linkFlags, units)...)
	path, _, err := j.cache.fetch(key, ".so", func() ([]byte, error) {
		linker, err := l.Linker(t)
		if err != nil {
			return nil, err
		}
		objects, err := j.compileAll(ctx, units)
		if err != nil {
			return nil, err
		}
		return link(ctx, linker, objects, j.cache.dir)
	})
	return path, err
}

// Objects is [LLVM.Build] without the link: it returns an object file for each unit.
// It needs no linker, so it serves for any CPU that l supports.
func (l *LLVM) Objects(ctx context.Context, t target.Target, units []string) ([]string, error) {
	if t.IsGPU() {
		return nil, fmt.Errorf("%v has no object files; build its PTX instead", t)
	}
	j, err := l.newJob(t)
	if err != nil {
		return nil, err
	}
	return j.compileAll(ctx, units)
}

// Remember returns the JSON that the cache has under a key for this release of LLVM, and calls produce if it has none.
func (l *LLVM) Remember(key string, produce func() ([]byte, error)) ([]byte, error) {
	c, err := openCache()
	if err != nil {
		return nil, err
	}
	_, text, err := c.fetch(keyOf("remember", l.Release, key), ".json", produce)
	return text, err
}

// job is an llc set up for one target.
type job struct {
	llvm   *LLVM
	flags  []string
	ext    string // of the files that it writes
	header string // of PTX
	cache  *cache
}

func (l *LLVM) newJob(t target.Target) (*job, error) {
	if !l.Supports(t) {
		return nil, fmt.Errorf("%w: %v cannot compile for %v; %s", ErrNoLLVM, l, t, installLLVM)
	}
	c, err := openCache()
	if err != nil {
		return nil, err
	}
	j := &job{llvm: l, flags: flags(t), ext: ".o", cache: c}
	if t.IsGPU() {
		j.ext, j.header = ".ptx", fmt.Sprintf(".version %s\n.target %s", t.PTXVersion(), t.SM)
	}
	return j, nil
}

func (j *job) compileAll(ctx context.Context, units []string) ([]string, error) {
	// Longest first, so that no core is left with a long unit at the end.
	order := make([]int, len(units))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(len(units[b]), len(units[a])) })

	paths := make([]string, len(units))
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(runtime.GOMAXPROCS(0))
	for _, i := range order {
		g.Go(func() (err error) {
			if paths[i], err = j.compile(ctx, units[i]); err != nil {
				return fmt.Errorf("unit %d: %w", i, err)
			}
			return nil
		})
	}
	if err := g.Wait(); err != nil {
		return nil, err
	}
	return paths, nil
}

func (j *job) compile(ctx context.Context, unit string) (string, error) {
	key := keyOf(slices.Concat([]string{"llc", j.llvm.Release, j.header}, j.flags, []string{unit})...)
	path, _, err := j.cache.fetch(key, j.ext, func() ([]byte, error) {
		code, warnings, err := run(ctx, unit, j.llvm.Path, j.flags...)
		if bytes.Contains(warnings, []byte("is not a recognized")) { // llc ignores the feature and succeeds
			return nil, fmt.Errorf("%v does not know the target:%s", j.llvm, excerpt(warnings))
		}
		if j.header != "" {
			code = addFarOffsets(ptxHeader.ReplaceAllLiteral(code, []byte(j.header)))
		}
		return code, err
	})
	return path, err
}

// LLVM compiles for the oldest generation, which every supported version knows, and its PTX is valid for the
// later ones too. What only they have is inline assembly, so all that they need is another header.
const (
	baseGeneration = "sm_80"
	baseVersion    = "ptx70"
)

var ptxHeader = regexp.MustCompile(`(?m)^\.version .*\n\.target .*$`)

// wideTuning describes the cores that have AVX2. It steers the choice among instructions and enables none.
var wideTuning = []string{
	"-slow-unaligned-mem-32", "-slow-3ops-lea", "-slow-incdec",
	"+fast-variable-crosslane-shuffle", "+fast-variable-perlane-shuffle",
}

// flags is llc's command line for t. A multiplication and an addition are never fused: rounding is the IR's choice.
func flags(t target.Target) []string {
	common := []string{"-O2", "-fp-contract=off", "-o", "-"}
	if t.IsGPU() {
		// Level 0 spells out mul.rn and add.rn, which stops ptxas from fusing them too.
		// Strength reduction can take four fifths of llc's time, and ptxas does its own. Accesses are as wide as
		// they may be already, and the vectorizer of LLVM 22 would widen three words to four, past the end of a buffer.
		return append(common, "-mtriple=nvptx64-nvidia-cuda", "-mcpu="+baseGeneration, "-mattr=+"+baseVersion, "-nvptx-fma-level=0",
			"-disable-lsr", "-disable-nvptx-load-store-vectorizer")
	}
	// The processor is the architecture's baseline. Any other would bring instructions that t does not list,
	// and t is all that a host is checked against.
	cpu := "generic"
	if t.Arch == target.X86 {
		cpu = "x86-64"
	}
	var attributes []string
	for _, f := range t.Features {
		attributes = append(attributes, "+"+f)
	}
	// The machine scheduler may hoist all the loads of an unrolled microkernel, and then spill its sums. With only 16 registers it does more good than harm.
	if t.CPU().Registers == 32 {
		common = append(common, "-enable-misched=false")
	}
	if t.Has("avx2") {
		attributes = append(attributes, wideTuning...)
	}
	return append(common, "-mtriple="+t.Arch+"-unknown-linux-gnu", "-mcpu="+cpu, "-mattr="+strings.Join(attributes, ","),
		"-relocation-model=pic", "-filetype=obj")
}
