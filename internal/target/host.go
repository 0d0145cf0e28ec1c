package target

import (
	"fmt"
	"runtime"

	"github.com/klauspost/cpuid/v2"
	"golang.org/x/sys/cpu"
)

// Host is the richest target that this machine's CPU runs.
func Host() Target {
	x := &cpu.X86
	switch avx512 := x.HasAVX512F && x.HasAVX512BW && x.HasAVX512DQ && x.HasAVX512VL; {
	case runtime.GOARCH == "arm64":
		return NEON
	case avx512 && x.HasAVX512BF16 && x.HasAMXTile && x.HasAMXBF16 && mayUseTiles():
		return AMX
	case avx512 && x.HasAVX512BF16:
		return AVX512BF16
	case avx512:
		return AVX512
	case x.HasAVX2 && x.HasFMA: // every such CPU has F16C
		return AVX2
	}
	return SSE4
}

// Native is the target that is fastest on this machine's CPU, with the size of its cache.
func Native() Target {
	t := Host().fastestOn(cpuid.CPU.VendorID)
	t.CacheBytes = max(cpuid.CPU.Cache.L2, 0)
	return t
}

// Processor names this machine's model of CPU.
func Processor() string {
	return fmt.Sprintf("%s, family %d, model %d", cpuid.CPU.BrandName, cpuid.CPU.Family, cpuid.CPU.Model)
}

// fastestOn leaves out what a vendor's processors have but run slowly. Intel's vdpbf16ps has half the rate of widening and FMA.
func (t Target) fastestOn(vendor cpuid.Vendor) Target {
	if vendor == cpuid.Intel && t.Has("avx512bf16") && !t.Has("amx-bf16") {
		return AVX512
	}
	return t
}

// loweredAMX runs AMX's kernels on this machine's vector unit, with the same bits.
func loweredAMX() Target {
	t := Host()
	if t.Has("amx-bf16") {
		t = AVX512BF16
	}
	t.LowersTiles = true
	return t
}
