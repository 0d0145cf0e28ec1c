package ptxsim

import (
	"fmt"
	"slices"
	"strings"
)

// thread runs alone until it exits or has to wait for others.
type thread struct {
	registers []uint64
	pc        int // of the next instruction
	state     state
	meeting   meeting // if it is at or in a barrier
	polled    bool    // its last try at an mbarrier failed
	branches  int

	time uint32
	past *past

	copies, bulkReads, bulkWrites queue

	index  int // in its block
	warp   *warp
	launch *launch
}

func (t *thread) agent() agent { return agent(t.index) }

type warp struct {
	lanes    []thread // the last warp of a block may have fewer than warpSize
	products products

	group     *warpGroup
	traced    int // instructions of the group's trace that it has run
	resizes   int // how many of those were setmaxnreg
	registers int // that each lane may use
}

func (w *warp) setState(s state) {
	for i := range w.lanes {
		w.lanes[i].state = s
	}
}

type state uint8

const (
	runnable  state = iota
	atWarpOp        // it waits for other lanes, or until the instruction is ready
	atBarrier       // it waits for the other lanes
	inBarrier       // its warp has arrived, and waits for others
	asleep          // it waits for an mbarrier
	exited
)

func (t *thread) run() {
	code, r := t.launch.kernel.code, t.registers
	for t.state == runnable {
		in := &code[t.pc]
		if t.pc++; in.registers != nil {
			t.warp.products.checkRegisters(in)
		}
		switch {
		case r[in.guard]&1 == in.skipIf:
		case in.compute != nil:
			r[in.dst] = in.compute(r[in.src[0]], r[in.src[1]], r[in.src[2]], r[in.src[3]])
		case in.act != nil:
			in.act(t)
		default:
			t.state = atWarpOp
		}
	}
}

// last returns the instruction at which t stopped.
func (t *thread) last() *instruction { return &t.launch.kernel.code[t.pc-1] }

func (t *thread) position() string {
	return fmt.Sprintf("at line %d (%s)", t.last().line, t.last().opcode)
}

func (l *launch) allocateThreads() {
	l.threads = make([]thread, l.grid.Threads)
	l.warps = make([]warp, (l.grid.Threads+warpSize-1)/warpSize)
	for i := range l.threads {
		l.threads[i].registers = make([]uint64, len(l.kernel.registers))
	}
	l.beginning = emptyPast(len(l.warps) + 1 + mbarrierWarps)
}

func (l *launch) startBlock(block int) {
	l.running = running{block: uint32(block + 1), visits: append(l.visits[:0], visit{})}
	for i := range l.threads {
		r := l.threads[i].registers
		copy(r, l.kernel.registers)
		r[slotTid], r[slotNtid], r[slotLaneid] = uint64(i), uint64(l.grid.Threads), uint64(i%warpSize)
		r[slotCtaid], r[slotNctaid] = uint64(block), uint64(l.grid.Blocks)
		l.threads[i] = thread{registers: r, time: 1, past: l.beginning, index: i, warp: &l.warps[i/warpSize], launch: l}
	}
	groups := make([]warpGroup, (len(l.warps)+groupWarps-1)/groupWarps)
	for w := range l.warps {
		lanes := l.threads[w*warpSize : min((w+1)*warpSize, len(l.threads))]
		group := &groups[w/groupWarps]
		group.warps = l.warps[w/groupWarps*groupWarps : w+1]
		l.warps[w] = warp{lanes: lanes, group: group, registers: l.kernel.registersAtEntry()}
		if n := len(l.kernel.registers); l.kernel.multiplies {
			l.warps[w].products = products{busy: make([]int32, n), touched: make([]int32, n)}
		}
	}
	for _, v := range l.variables {
		if v.space == sharedSpace {
			v.history.forget()
		}
	}
}

func (l *launch) runBlock(block int) {
	l.startBlock(block)
	for progress := true; progress; {
		progress = false
		for w := range l.warps {
			for l.step(&l.warps[w]) {
				progress = true
			}
		}
	}
	l.checkDeadlock()
	l.checkWarpGroups()
	l.checkNothingInFlight()
}

// step runs each lane of a warp until it stops, and then what they have stopped for. It reports whether anything ran.
func (l *launch) step(w *warp) (progress bool) {
	for i := range w.lanes {
		if t := &w.lanes[i]; t.state == runnable {
			l.current, progress = t, true
			t.run()
		}
	}
	for i := range w.lanes {
		if t := &w.lanes[i]; t.state == atWarpOp && l.tryWarpOp(t) == nil {
			progress = true
		}
	}
	return l.tryBarrier(w) || progress
}

// tryWarpOp runs the instruction at which t waits, or else returns a lane that has yet to come, or t if it is not ready.
// As in hardware, lanes that have exited are not waited for.
func (l *launch) tryWarpOp(t *thread) (absent *thread) {
	l.current = t
	op, lanes := t.last().warp, t.warp.lanes
	mask := uint32(t.registers[op.mask])
	if mask>>(t.index%warpSize)&1 == 0 {
		failf("divergent warp: the mask %#x leaves this thread out", mask)
	}
	present := &l.present
	clear(present[:])
	for i := range lanes {
		switch other := &lanes[i]; {
		case mask>>i&1 == 0 || other.state == exited:
		case other.state != atWarpOp || other.pc != t.pc || uint32(other.registers[op.mask]) != mask:
			return other
		default:
			present[i] = other
		}
	}
	if op.awaits != nil && op.awaits(t) != "" {
		return t
	}
	op.run(present)
	for _, other := range present {
		if other != nil {
			other.state = runnable
		}
	}
	return nil
}

// checkDeadlock is for when no thread can run. Of the reasons, it gives the likeliest to be the cause of the others.
func (l *launch) checkDeadlock() {
	find := func(is func(*thread) bool) *thread {
		for i := range l.threads {
			if is(&l.threads[i]) {
				return &l.threads[i]
			}
		}
		return nil
	}
	if t := find(func(t *thread) bool { return t.state == atWarpOp && l.tryWarpOp(t).state != asleep }); t != nil {
		if absent := l.tryWarpOp(t); absent != t {
			failf("divergent warp: thread %d is %s, or has another mask", absent.index, absent.position())
		}
		failf("deadlock: the warp waits for %s", t.last().warp.awaits(t))
	}
	var waits []string
	for _, b := range l.mbarriers {
		if len(b.sleepers) > 0 {
			l.current = b.sleepers[0]
			waits = append(waits, fmt.Sprintf("thread %d waits %s for %v, which lacks %d arrivals and %d bytes",
				l.current.index, l.current.position(), b, b.pending, b.bytes))
		}
	}
	if waits != nil {
		failf("deadlock: %s", strings.Join(waits, "; "))
	}
	if t := find(func(t *thread) bool { return t.state != exited }); t != nil {
		l.current = t
		if other := find(func(other *thread) bool { return other.state == exited || other.meeting != t.meeting }); other != nil {
			failf("deadlock at a divergent barrier: thread %d is %s", other.index, other.position())
		}
		failf("deadlock: barrier %d awaits %d threads", t.meeting.id, t.meeting.threads)
	}
}

// checkNothingInFlight is for when all threads have exited, and the next block may be given their shared memory.
func (l *launch) checkNothingInFlight() {
	for i := range l.threads {
		if t := &l.threads[i]; !t.copies.idle() || !t.bulkReads.idle() || !t.warp.products.idle() {
			l.current = t
			failf("not waited for: the block exits with a copy or a wgmma of this thread in flight")
		}
	}
	if i := slices.IndexFunc(l.mbarriers, func(b *mbarrier) bool { return b.copied > b.observed }); i >= 0 {
		failf("not waited for: the block exits with a copy in flight that signals %s", l.mbarriers[i].name)
	}
}
