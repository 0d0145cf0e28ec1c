package target

// ptxReleases has the oldest PTX with what each generation needs, so that old drivers load it, and the CUDA that brought it.
var ptxReleases = map[string]struct {
	version string
	cuda    int
}{"sm_80": {"7.0", 11000}, "sm_89": {"8.4", 12040}, "sm_90a": {"8.0", 12000}}

// PTXVersion is that of the code for a GPU.
func (t Target) PTXVersion() string { return ptxReleases[t.SM].version }

// OldestDriver is the first CUDA whose driver compiles that code: 12040 for 12.4.
func (t Target) OldestDriver() int { return ptxReleases[t.SM].cuda }
