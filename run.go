package dscc

import (
	"context"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/profile"
	"github.com/dscc-dev/dscc/runtime"
)

// RunOptions is the choices that a program leaves to run time. [driver.RunOptions] documents the fields:
//   - Seed seeds dropout and the order of the data.
//   - Threads, Backend and GPUs say where the ranks run and how they communicate.
//   - KeepInitialWeights leaves the program's weights as they were.
//   - Same adds values that a launcher's processes must agree on.
//   - OnStuck hears of a timeout, and Profile records kernels and collectives.
type RunOptions = driver.RunOptions

// Backend is what carries data among the ranks.
type Backend = launch.Backend

// The backends. With none named, a launcher's processes use MPI and all other ranks are local.
const (
	Local Backend = launch.Local // the ranks are goroutines of this process
	MPI   Backend = launch.MPI   // each rank is a process that mpirun or srun started
	NCCL  Backend = launch.NCCL  // the ranks are GPUs. Under a launcher, MPI carries NCCL's setup
)

// Profile times the kernels and collectives of a run on a CPU. Put a new one in [RunOptions], and afterwards
// call its WriteTrace or WriteTable. See [profile.Profile].
type Profile = profile.Profile

// Run opens an engine for each of this process's ranks, and calls rank with each on a goroutine of its own.
// Under mpirun or srun that is one rank (see [Session]), and otherwise it is all of them.
// If one call fails the others are stopped, and Run returns that error.
//
// If all succeed, the weights that the engines end with become the program's, unless o.KeepInitialWeights is set.
//
// If the ranks' threads take every core, Run raises GOMAXPROCS a little, which makes steps faster.
func (p *Program) Run(ctx context.Context, o RunOptions, rank func(context.Context, *runtime.Engine) error) error {
	return p.compiled.Run(ctx, o, rank)
}

// OpenEngine returns an engine, with its weights loaded, for one member of a group that has as many
// ranks as the program. Every member must call it at the same time. Close the engine before the program.
func (p *Program) OpenEngine(ctx context.Context, group collective.Group, o RunOptions) (*runtime.Engine, error) {
	return p.compiled.OpenEngine(ctx, group, o)
}

// Rank is the first rank that this process runs: the one that mpirun or srun gave it, and otherwise 0.
// A program should print, and write its logs, only where it is 0.
func Rank() int { return launch.Rank() }

// Session keeps this process in its launcher's job while body runs. If body fails in any process, Session
// returns the first cause in all of them, and calls report with it in just one, before any can exit.
// With no launcher, it calls body, and then report if that failed. report may be nil.
//
// MPI can start only once in a process. So a program that calls [Program.Run], [Program.Train] or
// [Program.Evaluate] more than once must do so inside one Session, in the same order in every process.
// Outside a Session, each of those calls is a session of its own.
func Session(body func() error, report func(error)) error { return launch.Session(body, report) }
