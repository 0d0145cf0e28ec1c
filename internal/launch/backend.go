package launch

import (
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/launch/launcher"
	"github.com/dscc-dev/dscc/internal/option"
)

// Backend is what carries data among the ranks.
type Backend string

// The backends. With none named, a launcher's processes use MPI and all other ranks are local.
const (
	Local Backend = "local" // the ranks are goroutines of this process
	MPI   Backend = "mpi"   // each rank is a process that mpirun or srun started
	NCCL  Backend = "nccl"  // the ranks are GPUs. Under a launcher, MPI carries NCCL's setup
)

// OverMPI decides whether a program's ranks are a launcher's processes. It refuses whatever would let each of those train alone.
func OverMPI(backend Backend, model string, ranks int, onGPU bool) (bool, error) {
	l, err := launcher.Detect()
	switch {
	case err != nil:
		return false, err
	case backend != "" && backend != Local && backend != MPI && backend != NCCL:
		return false, badinput.Errorf("there is no backend %q; use local, mpi or nccl", backend)
	case backend == NCCL && !onGPU:
		return false, badinput.Errorf("%[1]v nccl joins GPUs, and %[2]s is compiled for the CPU; leave out %[1]v, or use %[3]v cuda", option.Backend, model, option.Device)
	case backend == Local && l.Several():
		return false, badinput.Errorf("%s started %d processes (%s=%d), and with %v local each would train alone; leave out %[5]v, or the launcher",
			l.Name, l.Size, l.Variable, l.Size, option.Backend)
	case backend == MPI && !l.Several() && l.MPI == launcher.NoMPI:
		return false, badinput.Errorf("%v mpi needs a launcher; start dscc with mpirun -n %d or srun, or leave out %[1]v", option.Backend, ranks)
	case backend != MPI && !l.Several():
		return false, nil
	case l.Size != ranks:
		return false, badinput.Errorf("the world size of %s is %d, and that of %s is %d (%s); leave out %v, or make them agree",
			model, ranks, l.Name, l.Size, l.Variable, option.Ranks)
	}
	return true, l.Usable()
}
