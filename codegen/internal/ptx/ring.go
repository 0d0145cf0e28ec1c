package ptx

import (
	"math"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// ring hands the stages of shared memory back and forth between a producer and its consumers, as CUTLASS's PipelineTmaAsync does.
// Each stage has two mbarriers. One completes a phase when the stage is full, and the other when it is empty again.
//
//	producer: slot.acquire(bytes), and start the copies        consumers: slot.await(), multiply, wait for that, slot.release()
type ring struct {
	*kernel
	stages    int
	mbarriers *loop.Buffer // the full ones, then the empty ones
}

const mbarrierBytes = 8

// newRing sets up a ring whose stages are each filled by some arrivals, of which [slot.acquire] is one, and read by some warps. It comes before
// [kernel.specialise], which shows it to all threads, and after the stages' own buffer, which must be the first to be aligned for the swizzle.
func (k *kernel) newRing(stages, writers, readers int) ring {
	r := ring{k, stages, k.Buffer(loop.Local, loop.I64, 2*stages)}
	k.If(k.Imm(loop.Eq, k.int32(k.thread), 0), func() {
		for i := range 2 * stages {
			arrivals := []int{writers, readers}[i/stages]
			k.asm("mbarrier.init.shared::cta.b64 [$0], $1;", 0, r.mbarrier(index.Const(i)), k.Int(loop.I32, int64(arrivals)))
		}
		k.asm("fence.mbarrier_init.release.cluster;", 0)
	}, nil)
	return r
}

func (r ring) mbarrier(i index.Index) *loop.Value {
	return r.Op(loop.Add, r.Start(r.mbarriers), r.int32(i.Times(mbarrierBytes)))
}

// slot is one use of a stage.
type slot struct {
	ring
	stage, lap index.Index
}

// slot is the use that has some number of others before it, since the kernel began.
func (r ring) slot(before *loop.Value) slot {
	lap, stage := index.Of(r.Convert(before, loop.I64), math.MaxInt32).DivMod(r.Builder, r.stages)
	return slot{r, stage, lap}
}

// full is the mbarrier that the slot's copies count towards.
func (s slot) full() *loop.Value  { return s.mbarrier(s.stage) }
func (s slot) empty() *loop.Value { return s.mbarrier(s.stage.Plus(s.stages)) }

// acquire waits until the stage is empty, and says how many bytes will fill it. Only one thread calls it.
// On the first lap it does not wait: a new mbarrier is as if it had just completed an odd phase.
func (s slot) acquire(bytes int) {
	s.awaitEmpty()
	s.expect(bytes)
}

func (s slot) awaitEmpty() { s.awaitPhase(s.empty(), s.lap.Plus(1)) }

func (s slot) expect(bytes int) {
	s.asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", 0, s.full(), s.Int(loop.I32, int64(bytes)))
}

// arrive says that this thread has stored its part of the stage.
func (s slot) arrive() { s.asm("mbarrier.arrive.shared::cta.b64 _, [$0];", 0, s.full()) }

// await waits until the stage is full. A phase is known only by its parity, so the stage's previous use must be known to have arrived.
func (s slot) await() { s.awaitPhase(s.full(), s.lap) }

// release says that this warp has finished with the stage. All its lanes call it, and the first speaks for them.
func (s slot) release() {
	s.asm("{\n\t.reg .pred first;\n\tsetp.eq.u32 first, $1, 0;\n\t@first mbarrier.arrive.shared::cta.b64 _, [$0];\n\t}",
		0, s.empty(), s.int32(s.member(warpSize)))
}

func (k *kernel) awaitPhase(mbarrier *loop.Value, phase index.Index) {
	k.asm("{\n\t.reg .pred done;\n\twaiting:\n\tmbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;\n\t@!done bra waiting;\n\t}",
		0, mbarrier, k.Imm(loop.And, k.int32(phase), 1))
}
