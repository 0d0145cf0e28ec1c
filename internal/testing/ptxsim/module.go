// Package ptxsim interprets PTX, so that tests can prove GPU code right on a machine without a GPU.
//
// It is stricter than hardware. An instruction or a modifier that it does not know is an error, and a launch stops at:
//   - an access that is out of bounds, misaligned or in the wrong state space;
//   - a race on shared or global memory, whatever order the threads happened to run in;
//   - a read of shared memory that the block has not written;
//   - a non-coherent load (ld.global.nc) of what the launch has written;
//   - a barrier, a shuffle or a tensor-core instruction that some of its threads do not reach, or any other deadlock;
//   - a use of what a copy or a wgmma writes, or a change to what it reads, before the wait for it, or an exit before that wait;
//   - a wgmma without its fence, or a wgmma or a bulk copy that follows an ordinary access with no fence.proxy.async between;
//   - a barrier or an mbarrier whose phases depend on how fast the warps run, or a wrong count of arrivals or bytes;
//   - a tensor map that cuda.h forbids, or a setmaxnreg that the PTX ISA does;
//   - an integer division by zero, or a loop that does not end.
//
// Approximate instructions, such as ex2.approx, and tensor-core sums return the nearest float32, which hardware need not.
package ptxsim

import "fmt"

// Module is a parsed PTX file. It is safe for concurrent launches on separate buffers.
type Module struct {
	target  string
	kernels map[string]*kernel
}

// kernel is an entry point, decoded.
type kernel struct {
	name string
	code []instruction

	// registers is what each thread starts with. Constants have slots too, so that every source is a slot.
	registers  []uint64
	multiplies bool // it has a wgmma
	params     []param
	variables  []*variable // the first holds all the parameters

	maxThreads, requiredThreads, minBlocks, maxRegisters int // 0 if the kernel does not say
}

type param struct{ offset, size int }

// variable is a named array in some state space.
type variable struct {
	name        string
	space       space
	size, align int
	dynamic     bool   // shared memory that the launch gives a size
	init        []byte // of a table in global or constant memory
}

// slot is an index into a thread's registers. A value is read from a slot's low bits; the rest mean nothing.
type slot int32

// The slots that every kernel has.
const (
	slotZero slot = iota
	slotSink      // the destination _
	slotTid
	slotNtid
	slotCtaid
	slotNctaid
	slotLaneid
	fixedSlots
)

// poison fills what is not yet set. It is a NaN as a float32 and far out of bounds as an index.
const poison = 0x7FDEAD00_7FDEAD01

// instruction does one of three things, according to which of its functions is set.
type instruction struct {
	compute func(a, b, c, d uint64) uint64 // sets dst from src
	act     func(*thread)                  // anything else that one thread does alone
	warp    *warpOp                        // what threads of a warp do together

	dst    slot
	src    [4]slot
	guard  slot
	skipIf uint64 // the value of the guard that turns the instruction off

	registers []slot // those that it reads or writes as values; once the kernel is parsed, only those that a wgmma uses too

	line   int
	opcode string
}

// warpOp is an instruction that waits for the lanes that a mask names and then runs once for them all.
type warpOp struct {
	mask   slot
	awaits func(*thread) string           // what else it is still waiting for, if anything; it may be nil
	run    func(lanes *[warpSize]*thread) // a lane that takes no part is nil
}

// failure carries an error up from the depths of the parser or of a thread.
type failure struct{ error }

func failf(format string, args ...any) {
	panic(failure{fmt.Errorf(format, args...)})
}

// catch runs f and returns the error with which it called failf, if it did.
func catch(f func()) (err error) {
	defer func() {
		switch r := recover().(type) {
		case nil:
		case failure:
			err = r.error
		default:
			panic(r)
		}
	}()
	f()
	return nil
}
