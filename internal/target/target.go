// Package target describes the machine that a program is compiled for.
package target

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// The architectures, under LLVM's names.
const (
	X86   = "x86_64"
	ARM64 = "aarch64"
	PTX   = "nvptx64"
)

// Target is a kind of processor.
type Target struct {
	Arch     string   `json:"arch"`
	Features []string `json:"features,omitempty"` // a CPU's extensions, under LLVM's names
	SM       string   `json:"sm,omitempty"`       // a GPU's generation, such as sm_80

	// Processors is how many multiprocessors a GPU's kernels are tiled for. They run on any number.
	Processors int `json:"processors,omitempty"`
	// CacheBytes is the second-level cache that a CPU's kernels are blocked for, or 0 for a usual one. No result depends on it.
	CacheBytes int `json:"cache_bytes,omitempty"`
	// LowersTiles says that kernels are built as for AMX, but with vector code that gives the same bits for each tile instruction.
	LowersTiles bool `json:"lowers_tiles,omitempty"`
}

// Fixed CPU targets, for output that must not depend on the host.
var (
	SSE4       = Target{Arch: X86, Features: []string{"sse4.2"}}
	AVX2       = SSE4.with("avx2", "fma", "f16c")
	AVX512     = AVX2.with("avx512f", "avx512bw", "avx512dq", "avx512vl")
	AVX512BF16 = AVX512.with("avx512bf16")
	AMX        = AVX512BF16.with("amx-tile", "amx-bf16")
	NEON       = Target{Arch: ARM64, Features: []string{"neon"}}
)

func (t Target) with(features ...string) Target {
	t.Features = slices.Concat(t.Features, features)
	return t
}

// Parse reads the name of a target: "cpu" for the host, a CPU family, or a GPU generation.
func Parse(name string) (Target, error) {
	cpus := map[string]Target{
		"cpu": Native(), "sse4": SSE4, "avx2": AVX2, "avx512": AVX512, "avx512bf16": AVX512BF16, "amx": AMX, "amx-lowered": loweredAMX(), "neon": NEON,
	}
	if t, ok := cpus[name]; ok {
		return t, nil
	}
	if gpu, ok := gpus[name]; ok {
		return Target{Arch: PTX, SM: name, Processors: gpu.processors}, nil
	}
	return Target{}, fmt.Errorf("unknown target %q; use cpu (this machine), sse4, avx2, avx512, avx512bf16, amx, amx-lowered, neon, %s",
		name, strings.Join(slices.Sorted(maps.Keys(gpus)), ", "))
}

// IsGPU reports whether t runs PTX.
func (t Target) IsGPU() bool { return t.Arch == PTX }

// Has reports whether t has a CPU feature.
func (t Target) Has(feature string) bool { return slices.Contains(t.Features, feature) }

// RunsOn returns nil if code for t runs on host, and otherwise an error that says what host lacks.
func (t Target) RunsOn(host Target) error {
	if t.Arch != host.Arch {
		return fmt.Errorf("the code is for %v, and this machine is %s", t, host.Arch)
	}
	if missing := slices.DeleteFunc(slices.Clone(t.Features), host.Has); len(missing) > 0 {
		return fmt.Errorf("the code needs %s, which this CPU lacks", strings.Join(missing, ", "))
	}
	return nil
}

func (t Target) String() string {
	if t.IsGPU() {
		return t.SM
	}
	if t.LowersTiles {
		t = t.with("amx-lowered")
	}
	return t.Arch + " (" + strings.Join(t.Features, " ") + ")"
}
