package driver

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

func TestALaunchersProcessesNeverTrainApart(t *testing.T) {
	const mpirun = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2"
	p := loadMLP(t, Job{})
	for _, c := range []struct {
		environment string
		backend     launch.Backend
		phrase      string
	}{
		{"RANK=1 WORLD_SIZE=2", "", "torchrun started 2 processes"},
		{"SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", "", "give srun --mpi=pmix"},
		{"PMI_RANK=1 PMI_SIZE=3", "", "leave out Job.Ranks"},
		{mpirun, launch.Local, "each would train alone"},
		{mpirun, launch.NCCL, "compiled for the CPU"},
		{mpirun, "gloo", "use local, mpi or nccl"},
		{mpirun + " DSCC_MPI_LIBRARY=/no/such/libmpi.so", "", "no Open MPI library could be loaded"},
		{"", launch.MPI, "needs a launcher"},
	} {
		t.Run(c.phrase, func(t *testing.T) {
			for _, pair := range strings.Fields(c.environment) {
				name, value, _ := strings.Cut(pair, "=")
				t.Setenv(name, value)
			}
			err := p.Run(t.Context(), RunOptions{Backend: c.backend}, func(context.Context, *runtime.Engine) error { return errors.New("a rank ran") })
			if err == nil || !strings.Contains(err.Error(), c.phrase) {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestTheLauncherGivesTheWorldSize(t *testing.T) {
	t.Setenv("PMI_RANK", "2")
	t.Setenv("PMI_SIZE", "3")
	p := load(t, "../../testdata/models/mlp.onnx", Job{Loss: passes.CrossEntropy, Set: []string{"train_batch_size=12"}})
	if s := p.Settings(); s.Ranks != 3 || s.MicroBatch != 4 || launch.Rank() != 2 {
		t.Errorf("this is rank %d of %d, with micro-batches of %d", launch.Rank(), s.Ranks, s.MicroBatch)
	}
}

func TestP11ProcessesCompareTheirJobs(t *testing.T) {
	first, folder := loadMLP(t, Job{}), t.TempDir()
	check(t, first.WriteFolder(t.Context(), folder, func() error { return nil }))
	for phrase, second := range map[string]struct {
		*Program
		RunOptions
	}{
		"":                                       {load(t, folder, Job{}), RunOptions{Threads: 3}},
		"RunOptions.Seed is 0 there and 7 here;": {first, RunOptions{Seed: 7}},
		"the data is absent there and x here":    {first, RunOptions{Same: map[string]string{"the data": "x"}}},
		"and 0.125 here;":                        {loadMLP(t, Job{}, "gradient_clipping=0.125"), RunOptions{}},
		"the hash of the compiled model is":      {loadMLP(t, Job{Freeze: []string{"*bias"}}), RunOptions{}},
		"with a Job.Target that they all have":   {loadMLP(t, Job{Target: "sm_80"}), RunOptions{}},
	} {
		err := runtime.RunRanks(t.Context(), local.New(2, local.Options{}), func(ctx context.Context, group collective.Group) error {
			p, o := first, RunOptions{}
			if group.Rank() == 1 {
				p, o = second.Program, second.RunOptions
			}
			n, err := p.handshake(ctx, o, group)
			if want := (launch.Neighbours{OnHost: 2, LocalRank: group.Rank(), OnCores: 2}); err == nil && (phrase != "" || n != want) {
				t.Errorf("expecting %q, rank %d went ahead with %+v", phrase, group.Rank(), n)
			}
			return err
		})
		if err != nil && (phrase == "" || !errors.Is(err, ErrBadInput) || !strings.Contains(err.Error(), phrase)) {
			t.Errorf("got %v, want %q", err, phrase)
		}
	}
}
