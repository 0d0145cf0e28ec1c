package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	goruntime "runtime"
	"sync"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/device/interpreter"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/profile"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/spin"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/runtime"
)

// maxThreads is the most threads that a rank may have.
const maxThreads = 1024

// The interpreter takes a program up to these sizes, over all ranks. At them a step already takes seconds.
const (
	maxInterpretedWork  = 2e9
	maxInterpretedBytes = 256 << 20
)

// RunOptions are the choices that a program leaves to run time.
type RunOptions struct {
	Seed    uint64 // of random numbers, and of the order of the data
	Threads int    // for each rank; 0 shares out the machine's cores. The bits do not depend on it
	Backend Backend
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

	neighbours neighbours
}

// Run opens an engine for each of this process's ranks, and calls rank with each on a goroutine of its own.
// Under mpirun or srun that is one rank (see [Session]), and otherwise it is all of them.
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
	if overMPI, err := p.overMPI(o.Backend); err != nil {
		return err
	} else if overMPI {
		return Session(func() error { return p.runOverMPI(ctx, o, rank) }, nil)
	}
	return p.runRanks(ctx, o, rank, func(transport local.Options) []collective.Group { return local.New(p.config.Ranks, transport) })
}

type rankFunc = func(context.Context, *runtime.Engine) error

// runRanks runs the members that connect gives it.
func (p *Program) runRanks(ctx context.Context, o RunOptions, rank rankFunc, connect func(local.Options) []collective.Group) error {
	threads, err := p.threads(o)
	if err != nil {
		return err
	}
	if o.Threads > threads {
		p.job.warn(fmt.Sprintf("each rank runs %d threads, not %d: the scratch memory of more would pass --memory-limit", threads, o.Threads))
	}
	if err := p.checkMemory(cmp.Or(o.neighbours.onHost, p.config.Ranks), threads); err != nil {
		return err
	}
	library, err := p.prepare(ctx)
	if err != nil {
		return err
	}
	transport := local.Options{Background: p.spareCores(o, threads) > 0}
	if p.spareCores(o, threads) >= 0 {
		transport.Spin = spin.Brief
	}
	if p.spareCores(o, threads) == 0 {
		keepProcessorsIdle(1)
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
		defer engine.Close()
		if err = mapfile.Guard(func() error { return rank(ctx, engine) }); err != nil && p.Target().IsGPU() {
			group.Abort(err) // first, for closing the engine may wait for ranks that are waiting for this one
		}
		return err
	})
	// The watchdog knows where each rank of this process is. Only the transport knows which others are late.
	if stuck := context.Cause(ctx); errors.Is(stuck, runtime.ErrStuck) && (len(members) == p.config.Ranks || !errors.Is(err, runtime.ErrStuck)) {
		return stuck
	}
	return err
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
	part, options := p.layout.PartOf(rank), cpu.Options{Threads: threads}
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

// Close unloads the program's code. Its engines must be closed first.
func (p *Program) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	library := p.library
	if p.library = nil; library == nil {
		return nil
	}
	return library.Close()
}

// cores is how many threads can run at once, within any limit that a container sets.
var cores = sync.OnceValue(func() int { return min(goruntime.GOMAXPROCS(0), goruntime.NumCPU()) })

// keepProcessorsIdle gives Go's scheduler some processors more than there are cores. To the scheduler a
// kernel is a system call, and with no processor idle it wakes every 20 µs to take back the callers'.
func keepProcessorsIdle(n int) {
	if goruntime.GOMAXPROCS(0) < cores()+n {
		goruntime.GOMAXPROCS(cores() + n)
	}
}

// sharers is the number of ranks that run on this process's cores.
func (p *Program) sharers(o RunOptions) int { return cmp.Or(o.neighbours.onCores, p.config.Ranks) }

func (p *Program) spareCores(o RunOptions, threads int) int { return cores() - p.sharers(o)*threads }

// threads is the number that each rank gets: those asked for, or fewer if the memory limit is tight.
func (p *Program) threads(o RunOptions) (int, error) {
	asked := o.Threads
	if asked < 0 || asked > maxThreads {
		return 0, badinput.Errorf("--threads is %d; use 1 to %d", asked, maxThreads)
	}
	if asked == 0 {
		asked = max(cores()/p.sharers(o), 1)
	}
	for limit := p.job.MemoryLimit; limit > 0 && asked > 1 && cpu.Footprint(p.largest(), asked) > limit; {
		asked--
	}
	return asked, nil
}

// checkMemory refuses now what the system would otherwise kill later.
func (p *Program) checkMemory(ranks, threads int) error {
	each := 0
	for _, part := range p.layout.Parts() {
		each += cpu.Footprint(hostSide(part), threads) / len(p.layout.Parts())
	}
	if free, known := cpu.AvailableMemory(); known && each+cpu.Overhead > free/ranks {
		return badinput.Errorf("%w: %d ranks need %s each (%s), and this machine has %s available; use fewer ranks, or %s",
			cpu.ErrNoMemory, ranks, show.Bytes(each+cpu.Overhead), p.describeMemory(), show.Bytes(free), lessMemory)
	}
	return nil
}

// prepare returns the program's CPU code, loaded, or nil if it has none or the interpreter must stand in for it.
func (p *Program) prepare(ctx context.Context) (*cpu.Library, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.library != nil || p.interpreted {
		return p.library, nil
	}
	if p.Target().IsGPU() {
		err := p.prepareGPU(ctx)
		return p.library, err
	}
	if err := p.Target().RunsOn(target.Host()); err != nil {
		return nil, badinput.Errorf("%s: %w; compile the model on this machine, or with a --target that it has", p.source, err)
	}
	err := p.build(ctx)
	if errors.Is(err, toolchain.ErrNoLLVM) {
		return nil, p.interpret(err)
	}
	if err == nil {
		p.library, err = cpu.Load(p.code)
	}
	return p.library, err
}

// build gives p its machine code, unless it has it. The caller holds mu.
func (p *Program) build(ctx context.Context) error {
	if err := p.buildHost(ctx); err != nil || p.code != nil {
		return err
	}
	llvm, err := toolchain.Find(p.Target())
	if err != nil {
		return err
	}
	path, err := llvm.Build(ctx, p.Target(), p.units)
	if err != nil {
		return err
	}
	p.code, err = os.ReadFile(path)
	return err
}

func (p *Program) interpret(noLLVM error) error {
	cost, err := runtime.StepCost(p.largest())
	if err != nil {
		return err
	}
	if ranks := p.config.Ranks; cost.Work*float64(ranks) > maxInterpretedWork || p.largest().ArenaBytes > maxInterpretedBytes/ranks {
		return fmt.Errorf("%s is too large to run without generated code: %w", p.source, noLLVM)
	}
	p.job.warn(fmt.Sprintf("RUNNING IN THE INTERPRETER, which is hundreds of times slower than generated code: %v", noLLVM))
	p.interpreted = true
	return nil
}
