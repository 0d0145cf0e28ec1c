package mpi

import (
	"os"
	"strconv"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// OrderedRanksVariable is the environment variable that gives the size of the largest group whose float sums are added in rank order.
const OrderedRanksVariable = "DSCC_MPI_ORDERED_RANKS"

// Among this few ranks, the library's trees would save hardly any messages.
const defaultOrderedRanks = 8

func orderedRanks() (int, error) {
	text := os.Getenv(OrderedRanksVariable)
	if text == "" {
		return defaultOrderedRanks, nil
	}
	n, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		return 0, badinput.Errorf("%s is %q; give a number of ranks, such as %d", OrderedRanksVariable, text, defaultOrderedRanks)
	}
	return int(n), nil
}

// settings are given to the MPI libraries through the environment.
var settings = map[string]string{
	// UCX would rewrite the C library's mmap as it loads, when Go may be running that code to start a thread.
	// The hooks would not see Go's own mappings anyway, and MPI is never given a GPU's memory. See also ucx.go.
	hookMode:                 "none",
	"UCX_MEM_CUDA_HOOK_MODE": "none",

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
