package mpi

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/ebitengine/purego"

	"github.com/dscc-dev/dscc/internal/launch/launcher"
)

// LibraryVariable is the environment variable that names the MPI library to load.
const LibraryVariable = "DSCC_MPI_LIBRARY"

// Intel MPI and MVAPICH keep MPICH's binary interface, under its name for it. So does Cray MPICH, in a module of its own.
var libraryNames = map[launcher.Family][]string{
	launcher.OpenMPI: {"libmpi.so.40"},
	launcher.MPICH:   {"libmpi.so.12", "libmpich.so.12"},
	launcher.NoMPI:   {"libmpi.so.40", "libmpi.so.12", "libmpich.so.12"},
}

// abi is what mpi.h would have said. Open MPI's handles are the addresses of its globals, and MPICH's are 32-bit numbers.
type abi struct {
	world, bytes, errorsReturn uintptr
	sum, max                   uintptr
	integers, floats           map[int]uintptr // by size
	noStatus                   uintptr
	anySource                  int
	requestBytes               int
	tellsUCX                   bool // of what is unmapped
}

// These are the same in both.
const (
	threadFunneled = 1
	maxErrorString = 512
)

var mpichABI = abi{
	world: 0x44000000, bytes: 0x4c00010d, errorsReturn: 0x54000001, sum: 0x58000003, max: 0x58000001,
	integers: map[int]uintptr{1: 0x4c000137, 2: 0x4c000238, 4: 0x4c000439, 8: 0x4c00083a},
	floats:   map[int]uintptr{4: 0x4c00040a, 8: 0x4c00080b},
	noStatus: 1, anySource: -2, requestBytes: 4,
}

// function is one of a library's, or of the C library that it brings.
type function struct {
	name    string
	address uintptr
}

// functions is all that is called.
type functions struct {
	initThread, commRank, commSize, setErrhandler, errorString, finalize       function
	isend, irecv, testsome, cancel, ibarrier                                   function
	commGroup, groupIncl, groupFree, commCreateGroup, commFree                 function
	iallreduce, ireduceScatterBlock, iallgather, ibcast, ialltoall, ialltoallv function
	usleep                                                                     function
}

// Installed describes the MPI libraries that this machine has, without starting any.
func Installed() (found []string) {
	applySettings()
	defer keepSignals()()
	for _, family := range []launcher.Family{launcher.OpenMPI, launcher.MPICH} {
		for _, name := range libraryNames[family] {
			if _, err := purego.Dlopen(name, purego.RTLD_LAZY|purego.RTLD_LOCAL); err == nil {
				found = append(found, fmt.Sprintf("%s (%s)", name, family))
			}
		}
	}
	return found
}

// load opens the first library of a family that the dynamic linker finds.
func load(family launcher.Family) (path string, handle uintptr, err error) {
	names := libraryNames[family]
	if chosen := os.Getenv(LibraryVariable); chosen != "" {
		names = []string{chosen}
	}
	var failures []string
	for _, path := range names {
		// Open MPI's plug-ins look for its symbols among the global ones.
		handle, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_GLOBAL)
		if err == nil {
			return path, handle, nil
		}
		failures = append(failures, err.Error())
	}
	advice := "install it"
	if family == launcher.MPICH {
		advice = "install it (on a Cray, module load cray-mpich-abi)"
	}
	return "", 0, fmt.Errorf("no %s library could be loaded (%s); %s, put its folder in LD_LIBRARY_PATH, or set %s to its path",
		family, strings.Join(failures, "; "), advice, LibraryVariable)
}

func resolve(handle uintptr) (a abi, f functions, err error) {
	find := func(name string) function {
		address, missing := purego.Dlsym(handle, name)
		if missing != nil && err == nil {
			err = errors.Join(missing, fmt.Errorf("set %s to the path of Open MPI's or MPICH's library", LibraryVariable))
		}
		return function{name, address}
	}
	a = mpichABI
	if world, missing := purego.Dlsym(handle, "ompi_mpi_comm_world"); missing == nil {
		global := func(name string) uintptr { return find("ompi_mpi_" + name).address }
		a = abi{
			world: world, bytes: global("byte"), errorsReturn: global("errors_return"), sum: global("op_sum"), max: global("op_max"),
			integers:  map[int]uintptr{1: global("int8_t"), 2: global("int16_t"), 4: global("int32_t"), 8: global("int64_t")},
			floats:    map[int]uintptr{4: global("float"), 8: global("double")},
			anySource: -1, requestBytes: 8, tellsUCX: true,
		}
	}
	f = functions{
		find("MPI_Init_thread"), find("MPI_Comm_rank"), find("MPI_Comm_size"), find("MPI_Comm_set_errhandler"), find("MPI_Error_string"), find("MPI_Finalize"),
		find("MPI_Isend"), find("MPI_Irecv"), find("MPI_Testsome"), find("MPI_Cancel"), find("MPI_Ibarrier"),
		find("MPI_Comm_group"), find("MPI_Group_incl"), find("MPI_Group_free"), find("MPI_Comm_create_group"), find("MPI_Comm_free"),
		find("MPI_Iallreduce"), find("MPI_Ireduce_scatter_block"), find("MPI_Iallgather"), find("MPI_Ibcast"), find("MPI_Ialltoall"), find("MPI_Ialltoallv"),
		find("usleep"),
	}
	return a, f, err
}
