package driver

import (
	"context"
	"errors"
	"fmt"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/device/interpreter"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/profile"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/spin"
	"github.com/dscc-dev/dscc/runtime"
)

// RunOptions are the choices that a program leaves to run time.
type RunOptions struct {
	Seed    uint64 // of random numbers, and of the order of the data
	Threads int    // for each rank; 0 shares out the machine's cores. The bits do not depend on it
	Backend launch.Backend
	GPUs    []int // the ordinals of those that this machine's ranks take in turn; nil for all

	// KeepInitialWeights leaves the program's weights as they are, so that the next run starts from them again.
	KeepInitialWeights bool

	// Same is values, by name, on which a launcher's processes must agree. Run compares them before any
	// rank starts, along with the program, its config and the seed.
	Same map[string]string

	// OnStuck, if not nil, hears at once that the config's heartbeat_timeout or collective_timeout has passed.
	// Run stops the ranks itself, but cannot return while one is blocked in code that ignores its context.
	OnStuck func(error)

	Profile *profile.Profile // if not nil, records the kernels and collectives of this process's ranks

	neighbours launch.Neighbours
	joint      *cpu.JointArena      // of all the ranks, if they have one
	onDevice   func(runtime.Device) // see [Program.RunOnBench]
}

// Run opens an engine for each of this process's ranks, and calls rank with each on a goroutine of its own.
// Under mpirun or srun that is one rank (see [launch.Session]), and otherwise it is all of them.
// If one call fails the others are stopped, and Run returns that error.
//
// If all succeed, the weights that the engines end with become the program's; see [RunOptions.KeepInitialWeights].
//
// If the ranks' threads take every core, Run raises GOMAXPROCS a little, which makes steps faster.
func (p *Program) Run(ctx context.Context, o RunOptions, rank func(context.Context, *runtime.Engine) error) error {
	if o.KeepInitialWeights {
		return p.run(ctx, o, rank)
	}
	c := p.newCapture()
	err := p.run(ctx, o, func(ctx context.Context, engine *runtime.Engine) error {
		err := rank(ctx, engine)
		if err == nil {
			c.add(ctx, engine)
		}
		return err
	})
	if err == nil {
		c.adopt()
	}
	return err
}

func (p *Program) run(ctx context.Context, o RunOptions, rank rankFunc) error {
	if err := p.checkSchedule(); err != nil {
		return err
	}
	if overMPI, err := launch.OverMPI(o.Backend, p.source, p.config.Ranks, p.Target().IsGPU()); err != nil {
		return err
	} else if overMPI {
		return launch.Session(func() error { return p.runOverMPI(ctx, o, rank) }, nil)
	}
	return p.RunAlone(ctx, o, rank)
}

type rankFunc = func(context.Context, *runtime.Engine) error

// RunAlone runs all of p's ranks in this process, even under a launcher, and leaves p's weights as they are.
func (p *Program) RunAlone(ctx context.Context, o RunOptions, rank func(context.Context, *runtime.Engine) error) error {
	return p.runRanks(ctx, o, rank, func(transport local.Options) []collective.Group { return local.New(p.config.Ranks, transport) })
}

var errPanicked = errors.New("it has panicked")

// runRanks runs the members that connect gives it.
func (p *Program) runRanks(ctx context.Context, o RunOptions, rank rankFunc, connect func(local.Options) []collective.Group) error {
	threads, err := p.threads(o)
	if err != nil {
		return err
	}
	if o.Threads > threads {
		p.job.warn(fmt.Sprintf("each rank runs %d threads, not %d: the scratch memory of more would pass %v", threads, o.Threads, option.MemoryLimit))
	}
	if err := p.checkMemory(o, threads); err != nil {
		return err
	}
	library, err := p.prepare(ctx)
	if err != nil {
		return err
	}
	if library != nil && p.joinsArenas(o) {
		if o.joint, err = cpu.NewJointArena(p.layout); err != nil {
			return err
		}
		defer o.joint.Close()
	}
	transport := local.Options{Background: p.spareCores(o, threads) > 0}
	if p.spareCores(o, threads) >= 0 {
		transport.Spin = spin.Brief
	}
	if p.spareCores(o, threads) == 0 {
		launch.KeepProcessorsIdle(1)
	}
	if library != nil {
		transport.Add = library.Add
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := &runtime.Watchdog{OnStuck: func(err error) {
		if cancel(err); o.OnStuck != nil {
			o.OnStuck(err)
		}
	}}
	members := connect(transport)
	err = runtime.RunRanks(ctx, members, func(ctx context.Context, group collective.Group) error {
		engine, err := p.openEngine(ctx, group, o, watchdog)
		if err != nil {
			return err
		}
		defer func() {
			if err != nil && p.Target().IsGPU() {
				group.Abort(err) // first, for closing the engine may wait for ranks that are waiting for this one
			}
			_ = engine.Close()
		}()
		err = errPanicked // unless rank returns
		err = mapfile.Guard(func() error { return rank(ctx, engine) })
		return err
	})
	// The watchdog knows where each rank of this process is. Only the transport knows which others are late.
	if stuck := context.Cause(ctx); errors.Is(stuck, runtime.ErrStuck) && (len(members) == p.config.Ranks || !errors.Is(err, runtime.ErrStuck)) {
		return stuck
	}
	return err
}

// joinsArenas reports whether a run keeps one copy of the state that is common to its ranks. It can if they are all in this process.
func (p *Program) joinsArenas(o RunOptions) bool {
	return p.layout.CommonBytes > 0 && o.neighbours.OnHost == 0
}

// layoutFor is the program as a rank of a run follows it.
func (p *Program) layoutFor(rank int, o RunOptions) *program.Program {
	if o.joint != nil {
		return p.layout.InJointArena(rank)
	}
	return p.layout
}

func (p *Program) openDevice(ctx context.Context, rank int, o RunOptions) (runtime.Device, error) {
	threads, err := p.threads(o)
	if err != nil {
		return nil, err
	}
	library, err := p.prepare(ctx)
	if err != nil {
		return nil, err
	}
	part, options := p.layout.PartOf(rank), cpu.Options{Threads: threads, Joint: o.joint, Rank: rank}
	if p.spareCores(o, threads) >= 0 {
		options.Spin = spin.Brief
	}
	if p.Target().IsGPU() {
		return p.openGPU(rank, library, options, o)
	} else if library == nil {
		return interpreter.New(part, p.final), nil
	}
	return cpu.New(library, part, options)
}
