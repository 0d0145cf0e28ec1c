package driver

import (
	"context"
	"errors"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/launch/launcher"
	"github.com/dscc-dev/dscc/ir"
)

// Backend is what carries data among the ranks.
type Backend string

// The backends. With none named, a launcher's processes use MPI and all other ranks are local.
const (
	Local Backend = "local" // the ranks are goroutines of this process
	MPI   Backend = "mpi"   // each rank is a process that mpirun or srun started
	NCCL  Backend = "nccl"  // the ranks are GPUs. Under a launcher, MPI introduces them
)

// overMPI decides whether a program's ranks are a launcher's processes. It never lets several of those train apart.
func (p *Program) overMPI(backend Backend) (bool, error) {
	l, err := launcher.Detect()
	switch {
	case err != nil:
		return false, err
	case backend != "" && backend != Local && backend != MPI && backend != NCCL:
		return false, badinput.Errorf("there is no backend %q; use local, mpi or nccl", backend)
	case backend == NCCL && !p.Target().IsGPU():
		return false, badinput.Errorf("--backend nccl joins GPUs, and %s is compiled for the CPU; leave out --backend, or use --device cuda", p.source)
	case backend == Local && l.Several():
		return false, badinput.Errorf("%s started %d processes (%s=%d), and with --backend local each would train alone; leave out --backend, or the launcher",
			l.Name, l.Size, l.Variable, l.Size)
	case backend == MPI && !l.Several() && l.MPI == launcher.NoMPI:
		return false, badinput.Errorf("--backend mpi needs a launcher; start dscc with mpirun -n %d or srun, or leave out --backend", p.config.Ranks)
	case backend != MPI && !l.Several():
		return false, nil
	case l.Size != p.config.Ranks:
		return false, badinput.Errorf("the world size of %s is %d, and that of %s is %d (%s); leave out --ranks, or make them agree",
			p.source, p.config.Ranks, l.Name, l.Size, l.Variable)
	}
	return true, l.Usable()
}

// runOverMPI is Run for one of a launcher's processes, inside a Session.
func (p *Program) runOverMPI(ctx context.Context, o RunOptions, rank rankFunc) (err error) {
	world, err := session.join(ctx, p.layout.Settings.Timeout())
	if err != nil {
		return err
	}
	add := collective.Adder(collective.Add) // until there is generated code
	group := world.Group(func(dtype ir.DType, dst, src []byte) { add(dtype, dst, src) })
	defer func() {
		if err != nil {
			group.Abort(err)
		}
		err = errors.Join(err, group.Close())
	}()
	if o.neighbours, err = p.greet(ctx, o, group); err != nil {
		return err
	}
	if err := p.compareCode(ctx, group); err != nil {
		return err
	}
	keepProcessorsIdle(2) // the thread that serves MPI takes one
	return p.runRanks(ctx, o, rank, func(transport local.Options) []collective.Group {
		if transport.Add != nil {
			add = transport.Add
		}
		return []collective.Group{group}
	})
}

// greet makes sure that the processes are one job, before any of them compiles for it or takes its memory.
func (p *Program) greet(ctx context.Context, o RunOptions, group collective.Group) (neighbours, error) {
	facts, err := p.facts(o)
	if err != nil {
		return neighbours{}, err
	}
	ctx, cancel := withPatience(ctx, p.layout.Settings.Timeout())
	defer cancel()
	if err := compareFacts(ctx, group, facts); err != nil {
		return neighbours{}, err
	}
	return findNeighbours(ctx, group)
}

// compareCode refuses a job in which only some hosts have LLVM. The interpreter adds in another order, so replicas would drift apart.
func (p *Program) compareCode(ctx context.Context, group collective.Group) error {
	if _, err := p.prepare(ctx); err != nil {
		return err
	}
	ctx, cancel := withPatience(ctx, p.layout.Settings.Timeout())
	defer cancel()
	return compareFacts(ctx, group, map[string]string{llvmFact: map[bool]string{false: "present", true: "missing"}[p.interpreted]})
}
