package ptxsim

import (
	"fmt"
	"slices"
)

// thread runs alone until it exits or has to wait for others.
type thread struct {
	registers []uint64
	pc        int // of the next instruction
	state     state
	barrier   meeting // where it waits, if atBarrier
	branches  int
	copies    queue
	fencedAt  uint32 // the time of its last fence.proxy.async

	index  int    // in its block
	id     uint32 // in the launch, from 1
	warp   *warp
	launch *launch
}

type warp struct {
	group
	products products
}

type state uint8

const (
	runnable state = iota
	atWarpOp
	atBarrier
	exited
)

func (t *thread) run() {
	code, r := t.launch.kernel.code, t.registers
	multiplying := !t.warp.products.idle() && t.warp.products.busy != nil
	for t.state == runnable {
		in := &code[t.pc]
		if t.pc++; multiplying {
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
}

// lanes returns the threads of a warp. The last of a block may have fewer than warpSize.
func (l *launch) lanes(w int) []thread {
	return l.threads[w*warpSize : min((w+1)*warpSize, len(l.threads))]
}

// thread returns a thread of the running block.
func (l *launch) thread(id uint32) *thread { return &l.threads[id-l.block.first] }

func (l *launch) startBlock(block int) {
	for i := range l.threads {
		r := l.threads[i].registers
		copy(r, l.kernel.registers)
		r[slotTid], r[slotNtid], r[slotLaneid] = uint64(i), uint64(l.grid.Threads), uint64(i%warpSize)
		r[slotCtaid], r[slotNctaid] = uint64(block), uint64(l.grid.Blocks)
		l.threads[i] = thread{registers: r, index: i, id: uint32(block*l.grid.Threads + i + 1), warp: &l.warps[i/warpSize], launch: l}
	}
	groupOf := func(threads []thread) group { return group{first: threads[0].id, last: threads[len(threads)-1].id} }
	l.block = groupOf(l.threads)
	for w := range l.warps {
		l.warps[w] = warp{group: groupOf(l.lanes(w))}
	}
	for _, v := range l.variables {
		if v.space == sharedSpace {
			for _, p := range v.history.pages {
				clear(p.cells)
			}
		}
	}
}

func (l *launch) runBlock(block int) {
	l.startBlock(block)
	for {
		for w := range l.warps {
			l.runWarp(l.lanes(w))
		}
		l.checkWarpGroups()
		waiting := slices.IndexFunc(l.threads, func(t thread) bool { return t.state == atBarrier })
		if waiting < 0 {
			return
		}
		l.current = &l.threads[waiting]
		for i := range l.threads {
			t := &l.threads[i]
			if t.state != atBarrier || t.barrier != l.current.barrier {
				failf("divergent barrier: thread %d is %s", i, t.position())
			}
			t.state = runnable
		}
		l.meet(&l.block)
	}
}

// runWarp runs lanes until each has exited or waits at a barrier.
func (l *launch) runWarp(lanes []thread) {
	for {
		for i := range lanes {
			l.current = &lanes[i]
			l.current.run()
		}
		var stuck, missing *thread
		progress := false
		for i := range lanes {
			if t := &lanes[i]; t.state == atWarpOp {
				if absent := l.tryWarpOp(lanes, t); absent == nil {
					progress = true
				} else {
					stuck, missing = t, absent
				}
			}
		}
		switch {
		case progress:
		case stuck == nil:
			return
		default:
			l.current = stuck
			failf("divergent warp: thread %d is %s, or has another mask", missing.index, missing.position())
		}
	}
}

// tryWarpOp runs the instruction at which t waits, or else returns a lane that has yet to come.
// As in hardware, lanes that have exited are not waited for.
func (l *launch) tryWarpOp(lanes []thread, t *thread) (absent *thread) {
	l.current = t
	op := t.last().warp
	mask := uint32(t.registers[op.mask])
	if mask>>(t.index%warpSize)&1 == 0 {
		failf("divergent warp: the mask %#x leaves this thread out", mask)
	}
	var present [warpSize]*thread
	count := 0
	for i := range lanes {
		switch other := &lanes[i]; {
		case mask>>i&1 == 0 || other.state == exited:
		case other.state != atWarpOp || other.pc != t.pc || uint32(other.registers[op.mask]) != mask:
			return other
		default:
			present[i] = other
			count++
		}
	}
	op.run(&present)
	for _, other := range present {
		if other != nil {
			other.state = runnable
		}
	}
	if op.orders && count == len(lanes) {
		l.meet(&t.warp.group)
	}
	return nil
}
