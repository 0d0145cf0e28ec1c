package launcher

import (
	"cmp"
	"errors"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
)

func TestDetect(t *testing.T) {
	const step = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 "
	for _, c := range []struct {
		environment string
		rank, size  int
		mpi         Family
		refusal     string
	}{
		{"", 0, 0, NoMPI, ""},
		{"SLURM_PROCID=0 SLURM_NTASKS=4", 0, 0, NoMPI, ""}, // a batch script
		{"WORLD_SIZE=1", 0, 0, NoMPI, ""},
		{"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", 0, 1, NoMPI, ""},
		{step + "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 PMIX_RANK=5", 5, 8, OpenMPI, ""},
		{step + "PMI_RANK=5 PMI_SIZE=8", 5, 8, MPICH, ""},
		{step + "PMIX_RANK=1", 1, 2, OpenMPI, ""},
		{step + "PMIX_RANK=1 RANK=1 WORLD_SIZE=2", 1, 2, OpenMPI, ""},
		{step, 1, 2, NoMPI, "--mpi=pmix"},
		{step + "PMIX_RANK=1 RANK=9 WORLD_SIZE=16", 9, 16, NoMPI, "torchrun started 16 processes (WORLD_SIZE=16)"},
		{"RANK=0 WORLD_SIZE=2", 0, 2, NoMPI, "start dscc with mpirun or srun"},
		{"WORLD_SIZE=2", 0, 0, NoMPI, `RANK="" and WORLD_SIZE="2"`},
		{"PMI_RANK=4 PMI_SIZE=4", 0, 0, NoMPI, "not a rank and a world size"},
		{"PMIX_RANK=0", 0, 0, NoMPI, "no variable gives the world size"},
	} {
		t.Run(c.environment, func(t *testing.T) {
			for _, l := range launchers {
				t.Setenv(l.rank, "")
				t.Setenv(l.size, "")
			}
			for _, pair := range strings.Fields("PMIX_RANK= PMI_ID= " + c.environment) {
				name, value, _ := strings.Cut(pair, "=")
				t.Setenv(name, value)
			}
			l, err := Detect()
			if l.Rank != c.rank || l.Size != c.size || l.MPI != c.mpi {
				t.Errorf("got %+v", l)
			}
			switch err = cmp.Or(err, l.Usable()); {
			case err == nil && c.refusal == "":
			case c.refusal == "" || !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), c.refusal):
				t.Errorf("got %v, want %q", err, c.refusal)
			}
		})
	}
}
