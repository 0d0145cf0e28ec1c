package mpi

import "os"

// settings are given to the MPI libraries through the environment.
var settings = map[string]string{
	// UCX would rewrite the C library's mmap as it loads, when Go may be running that code to start a thread.
	// The hooks would not see Go's own mappings anyway.
	"UCX_MEM_EVENTS":         "no",
	"UCX_MEM_MMAP_HOOK_MODE": "none",

	// No rank reads another's private memory. That fails once the other has died, and UCX then aborts
	// the reader before it can say what happened. Many containers forbid it too.
	"UCX_TLS": "^cma",
	"OMPI_MCA_btl_vader_single_copy_mechanism": "none", // Open MPI 4
	"OMPI_MCA_smsc": "^cma", // Open MPI 5

	// UCX would then rather imitate such access over TCP, even within a host, than use shared memory.
	"UCX_TCP_PUT_ENABLE": "n",
}

// applySettings leaves alone what the user has set.
func applySettings() {
	for name, value := range settings {
		if _, set := os.LookupEnv(name); !set {
			_ = os.Setenv(name, value) // the name is valid
		}
	}
}
