package target

import (
	"fmt"
	"strings"
	"testing"

	"github.com/klauspost/cpuid/v2"
)

func TestParse(t *testing.T) {
	_, refusal := Parse("sm_75")
	if refusal == nil || !strings.Contains(refusal.Error(), `unknown target "sm_75"`) {
		t.Fatalf("an old GPU gave %v", refusal)
	}
	for name, want := range map[string]string{
		"cpu":        Native().String(),
		"sse4":       "x86_64 (sse4.2)",
		"avx2":       "x86_64 (sse4.2 avx2 fma f16c)",
		"avx512":     "x86_64 (sse4.2 avx2 fma f16c avx512f avx512bw avx512dq avx512vl)",
		"avx512bf16": "x86_64 (sse4.2 avx2 fma f16c avx512f avx512bw avx512dq avx512vl avx512bf16)",
		"amx":        "x86_64 (sse4.2 avx2 fma f16c avx512f avx512bw avx512dq avx512vl avx512bf16 amx-tile amx-bf16)",
		"neon":       "aarch64 (neon)",
		"sm_80":      "sm_80",
		"sm_89":      "sm_89",
		"sm_90a":     "sm_90a",
	} {
		if got, err := Parse(name); err != nil || got.String() != want || got.IsGPU() != strings.HasPrefix(name, "sm_") {
			t.Errorf("%s: got %#v, %v; want %s", name, got, err, want)
		}
		if !strings.Contains(refusal.Error(), name) {
			t.Errorf("%q does not offer %s", refusal, name)
		}
	}
}

func TestEachX86TargetRunsOnTheRicherOnes(t *testing.T) {
	ladder := []Target{SSE4, AVX2, AVX512, AVX512BF16, AMX}
	for i, code := range ladder {
		for j, host := range ladder {
			if err := code.RunsOn(host); (err == nil) != (i <= j) {
				t.Errorf("%v on %v: %v", code, host, err)
			}
		}
	}
}

func TestOnlyIntelWithoutAMXAvoidsItsDotProducts(t *testing.T) {
	for _, c := range []struct {
		has    Target
		vendor cpuid.Vendor
		want   Target
	}{{AVX512BF16, cpuid.Intel, AVX512}, {AVX512BF16, cpuid.AMD, AVX512BF16}, {AMX, cpuid.Intel, AMX}, {AVX2, cpuid.Intel, AVX2}} {
		if got := c.has.fastestOn(c.vendor); got.String() != c.want.String() {
			t.Errorf("%v from %v is compiled for as %v, want %v", c.has, c.vendor, got, c.want)
		}
	}
}

func TestLoweredAMXRunsHereWithoutTileInstructions(t *testing.T) {
	lowered, err := Parse("amx-lowered")
	if err != nil || lowered.RunsOn(Host()) != nil || lowered.Has("amx-tile") || !lowered.CPU().HasTiles {
		t.Errorf("got %v, %v", lowered, err)
	}
}

func TestRunsOnSaysWhatIsMissing(t *testing.T) {
	for want, err := range map[string]error{
		"the code needs avx2, fma, f16c, which this CPU lacks":       AVX2.RunsOn(SSE4),
		"the code is for aarch64 (neon), and this machine is x86_64": NEON.RunsOn(AVX512),
		"the code is for sm_80, and this machine is aarch64":         Target{Arch: PTX, SM: "sm_80"}.RunsOn(NEON),
	} {
		if fmt.Sprint(err) != want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
