package ptx

import (
	"fmt"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// A warp-specialised block is some warpgroups of consumers, which multiply, and then one that produces their operands.
// The producers need few registers, and give the rest to the consumers.

const (
	groupThreads = groupWarps * warpSize

	registerFile = 64 << 10 // of a processor
	registerUnit = 8        // a thread has a multiple of this
	maxRegisters = 255

	// Barrier 0 is the whole block's, and the next two are each role's own. A nest may use those from firstFreeBarrier to 15.
	consumersBarrier = 1
	producersBarrier = 2
	firstFreeBarrier = 3
)

// specialise adds a warpgroup of producers, which keep some registers each, to the threads that were launched, which become
// the consumers. Each role's code sees only its own threads, in k.thread, k.threads and [kernel.barrier]. Nothing may follow it.
func (k *kernel) specialise(producerRegisters int, produce, consume func()) {
	consumers := k.threads
	k.threads += groupThreads
	k.Kernel.Alone = true
	k.barrier()

	warps := k.threads / warpSize
	atEntry := registerFile / k.threads / registerUnit * registerUnit
	role := func(first, threads, barrier int, change string, registers int, body func()) func() {
		return func() {
			if atEntry <= maxRegisters { // otherwise every thread has all that it can name
				k.asm(fmt.Sprintf("setmaxnreg.%s.sync.aligned.u32 %d;", change, registers), 0)
			}
			// Finding the thread again keeps all that follows from it after the change. Before it, registers are scarce.
			warp, lane := k.findWarp(warps)
			within := index.Of(warp.Plus(-first/warpSize).Value(k.Builder, loop.I64), threads/warpSize)
			k.among(within.Times(warpSize).Add(lane), threads, index.Const(barrier), body)
		}
	}
	consumerRegisters := (atEntry*k.threads - producerRegisters*groupThreads) / consumers / registerUnit * registerUnit
	warp, _ := k.findWarp(warps)
	k.If(k.Imm(loop.Lt, k.int32(warp), int64(consumers/warpSize)),
		role(0, consumers, consumersBarrier, "inc", consumerRegisters, consume),
		role(consumers, groupThreads, producersBarrier, "dec", producerRegisters, produce))
}

// findWarp reads where in the block this thread is.
func (k *kernel) findWarp(warps int) (warp, lane index.Index) {
	thread := k.asm("mov.u32 $0, %tid.x;", 1)[0]
	own := k.uniform(k.Imm(loop.DivUnsigned, thread, warpSize))
	return index.Of(k.Convert(own, loop.I64), warps), index.Of(k.Convert(k.Imm(loop.And, thread, warpSize-1), loop.I64), warpSize)
}

// among builds body for some of the block's threads as if they were all of it. They have a named barrier of their own.
func (k *kernel) among(thread index.Index, threads int, barrier index.Index, body func()) {
	outerThread, outerThreads, outerBarrier := k.thread, k.threads, k.ownBarrier
	k.thread, k.threads, k.ownBarrier = thread, threads, &barrier
	body()
	k.thread, k.threads, k.ownBarrier = outerThread, outerThreads, outerBarrier
}

// elect builds body for one thread of a role's first warp. With elect.sync, ptxas knows that it is alone.
func (k *kernel) elect(body func()) {
	k.If(k.Imm(loop.Eq, k.int32(k.thread.Div(k.Builder, warpSize)), 0), func() {
		elected := k.asm("{\n\t.reg .pred elected;\n\telect.sync _|elected, -1;\n\tselp.b32 $0, 1, 0, elected;\n\t}", 1)[0]
		k.If(k.Imm(loop.Ne, elected, 0), body, nil)
	}, nil)
}

// syncAt waits at a named barrier until some threads, this one among them, have reached it.
func (k *kernel) syncAt(barrier index.Index, threads int) {
	k.asm(fmt.Sprintf("bar.sync $0, %d;", threads), 0, k.int32(barrier))
}

// arriveAt reaches a named barrier, and goes on.
func (k *kernel) arriveAt(barrier index.Index, threads int) {
	k.asm(fmt.Sprintf("bar.arrive $0, %d;", threads), 0, k.int32(barrier))
}

// syncWarp orders the accesses of a warp's threads to shared memory.
func (k *kernel) syncWarp() { k.asm("bar.warp.sync -1;", 0) }
