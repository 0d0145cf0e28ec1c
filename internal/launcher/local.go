package launcher

import (
	"os"
	"strconv"
)

// LocalRank is this process's place among those on its own host. If the launcher does not say, it is the rank.
func (l Launch) LocalRank() int {
	for _, variable := range []string{"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"} { // inner launchers first
		if n, err := strconv.Atoi(os.Getenv(variable)); err == nil && n >= 0 {
			return n
		}
	}
	return l.Rank
}
