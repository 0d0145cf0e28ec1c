package driver

import (
	"cmp"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/option"
)

// maxThreads is the most threads that a rank may have.
const maxThreads = 1024

// sharers is the number of ranks that run on this process's cores.
func (p *Program) sharers(o RunOptions) int { return cmp.Or(o.neighbours.OnCores, p.config.Ranks) }

func (p *Program) spareCores(o RunOptions, threads int) int {
	return launch.Cores() - p.sharers(o)*threads
}

// threads is the number that each rank gets: those asked for, or fewer if the memory limit is tight.
func (p *Program) threads(o RunOptions) (int, error) {
	asked := o.Threads
	if asked < 0 || asked > maxThreads {
		return 0, badinput.Errorf("%v is %d; use 1 to %d", option.Threads, asked, maxThreads)
	}
	if asked == 0 {
		asked = max(launch.Cores()/p.sharers(o), 1)
	}
	for limit := p.job.MemoryLimit; limit > 0 && asked > 1 && cpu.Footprint(p.Largest(), asked) > limit; {
		asked--
	}
	return asked, nil
}
