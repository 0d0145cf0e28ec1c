//go:build cuda

// Command cudasim runs a command on a machine with imaginary GPUs, so that tests can prove the CUDA device right without one.
//
//	cudasim [-gpus N] [-capability N] [-memory BYTES] [-driver N] [-nccl N] COMMAND...
//
// The command finds the libraries in lib/ in place of NVIDIA's driver and NCCL. They hand every call to this process,
// which runs kernels in package ptxsim. Work runs as late as CUDA allows, so a host that does not wait sees stale data.
//
// It is stricter than the driver. It reports a fault, and exits with a failure, at:
//   - two accesses to the same bytes, one a write, that no stream, event or wait of the host orders;
//   - an address outside what is allocated on the right GPU, or a copy of host memory that is not pinned;
//   - a handle that is stale, or belongs to another context than the thread's;
//   - a call that stream capture forbids;
//   - more dynamic shared memory than the kernel was allowed;
//   - NCCL calls that do not match, two ranks on one GPU, or a wait that would never end;
//   - launches of two communicators on a GPU that nothing orders, or transfers that meet and were not captured together;
//   - allocating or freeing while a collective may be running on another GPU of the process;
//   - using a communicator or its stream while a call is in progress, or aborting it outside NCCL's contract;
//   - anything that a successful command has not freed, and an NVTX range that it has not closed.
//
// A command can make every call of a function fail, by naming it in the variable CUDASIM_FAIL. With
// CUDASIM_KERNEL=DEFECT:PATTERN, the kernels that it launches or captures whose names match the pattern have a defect:
//   - fault: they trap, and as after any trap all the process's work fails from then on;
//   - hang: they never end;
//   - wrong: all that they write is wrong.
//
// A communicator that is made while CUDASIM_LAX is set is exempt from the rules about other communicators and GPUs.
//
// Events measure an imaginary time: a launch takes 1000 ns, one more for each thread, and one for every 16 bytes of shared memory.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("cudasim: ")
	m := newMachine()
	flag.IntVar(&m.gpus, "gpus", 1, "how many GPUs there are")
	flag.IntVar(&m.capability, "capability", 80, "their compute capability, times 10")
	flag.IntVar(&m.memory, "memory", 1<<30, "the bytes that each has")
	flag.IntVar(&m.driver, "driver", driverVersion, "the version of CUDA that the driver has, such as 12020")
	flag.IntVar(&m.nccl, "nccl", 23000, "the version of NCCL, such as 22105")
	if flag.Parse(); flag.NArg() == 0 {
		log.Fatal("give a command to run")
	}
	err := m.host(flag.Args())
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		os.Exit(max(exit.ExitCode(), 1))
	} else if err != nil {
		log.Fatal(err)
	}
}

// host runs a command, with the libraries that lie beside this program.
func (m *machine) host(args []string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "cudasim")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	listener, err := net.Listen("unix", filepath.Join(dir, "socket"))
	if err != nil {
		return err
	}
	defer listener.Close()
	go m.accept(listener)

	libraries := filepath.Dir(self)
	command := exec.Command(args[0], args[1:]...)
	command.Stdin, command.Stdout, command.Stderr = os.Stdin, os.Stdout, os.Stderr
	command.Env = append(os.Environ(), "CUDASIM="+dir, "NVTX_INJECTION64_PATH="+filepath.Join(libraries, "libcuda.so.1"),
		fmt.Sprintf("LD_LIBRARY_PATH=%s:%s", libraries, os.Getenv("LD_LIBRARY_PATH")))
	if err := command.Run(); err != nil {
		return err
	}
	return m.verdict()
}
