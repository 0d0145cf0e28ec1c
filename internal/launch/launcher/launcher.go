// Package launcher reads from the environment whether this process is one rank of several, and who started it.
package launcher

import (
	"os"
	"strconv"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// Family is a set of MPI libraries with one binary interface, and one way to reach their launcher.
type Family string

// The families.
const (
	NoMPI   Family = ""
	OpenMPI Family = "Open MPI"
	MPICH   Family = "MPICH"
)

// Launch is this process's rank in a job, and who started it. With no launcher it is the zero value.
type Launch struct {
	Name       string // of the launcher
	Variable   string // the one that gave Size
	Rank, Size int
	MPI        Family // the libraries that can join this job
}

// Several reports whether the job has other processes.
func (l Launch) Several() bool { return l.Size > 1 }

// A launcher that runs inside another inherits its variables, so the inner ones come first. Slurm sets
// SLURM_NTASKS in a batch script too, where only one process runs, but the step's variables only under srun.
var launchers = []struct {
	name, rank, size string
	needs            string // a variable that must be set as well
	mpi              Family
}{
	{"Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "", OpenMPI},
	{"MPICH's mpirun or srun --mpi=pmi2", "PMI_RANK", "PMI_SIZE", "", MPICH},
	{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "PMIX_RANK", OpenMPI},
	{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "PMI_RANK", MPICH},
	{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "", NoMPI},
	{"torchrun", "RANK", "WORLD_SIZE", "", NoMPI},
}

// Detect reads this process's environment.
func Detect() (Launch, error) {
	var found Launch
	for _, l := range launchers {
		if os.Getenv(l.size) == "" || l.needs != "" && os.Getenv(l.needs) == "" {
			continue
		}
		rank, rankErr := strconv.Atoi(os.Getenv(l.rank))
		size, sizeErr := strconv.Atoi(os.Getenv(l.size))
		this := Launch{Name: l.name, Variable: l.size, Rank: rank, Size: size, MPI: l.mpi}
		switch inner := l.name == "torchrun" && size > found.Size; { // as under srun, with a torchrun on each host
		case found.Size > 0 && !inner, sizeErr == nil && size == 1 && rankErr != nil:
		case rankErr != nil || sizeErr != nil || rank < 0 || rank >= size:
			return Launch{}, badinput.Errorf("%s=%q and %s=%q, which %s sets, are not a rank and a world size; correct them, or unset both",
				l.rank, os.Getenv(l.rank), l.size, os.Getenv(l.size), l.name)
		default:
			found = this
		}
	}
	for _, variable := range []string{"PMIX_RANK", "PMI_RANK", "PMI_ID"} {
		if found.Size == 0 && os.Getenv(variable) != "" {
			return Launch{}, badinput.Errorf("%s says that a launcher started this process, but no variable gives the world size; use mpirun or srun, or unset it", variable)
		}
	}
	return found, nil
}

// Usable refuses a job of several processes that MPI cannot join, in which each would train alone.
func (l Launch) Usable() error {
	if !l.Several() || l.MPI != NoMPI {
		return nil
	}
	fix := "start dscc with mpirun or srun"
	if l.Name == "srun" {
		fix = "give srun --mpi=pmix for Open MPI, or --mpi=pmi2 for MPICH"
	}
	return badinput.Errorf("%s started %d processes (%s=%d) with no way for MPI to join them, so each would train alone; %s",
		l.Name, l.Size, l.Variable, l.Size, fix)
}
