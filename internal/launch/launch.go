// Package launch ties a process to the others that mpirun or srun started: it holds MPI's session, checks that
// they run one job, and shares out each machine's cores.
package launch

import "github.com/dscc-dev/dscc/internal/launch/launcher"

// current is for callers that have no error to return. A run refuses an environment that cannot be read.
func current() launcher.Launch {
	l, _ := launcher.Detect()
	return l
}

// Rank is the rank that the launcher gave this process, or 0 if there is no launcher.
func Rank() int { return current().Rank }

// Size is the number of processes that the launcher started, or 0 if there is no launcher.
func Size() int { return current().Size }

// Several reports whether the job has other processes.
func Several() bool { return current().Several() }
