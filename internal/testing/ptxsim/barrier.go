package ptxsim

import "strings"

const namedBarriers = 16

// meeting is what a thread says at a barrier.
type meeting struct {
	id, threads uint32 // 0 threads means the block
	pc          int    // if the instruction is aligned
	waits       bool
}

// namedBarrier counts the warps that have arrived since it last completed.
type namedBarrier struct {
	phases  uint32
	first   meeting
	arrived uint32 // a bit for each warp
	count   int
	past    *past
}

// barrier decodes a named barrier, or one for the lanes of a warp.
func barrier(s *statement) {
	waits := s.require("sync", "arrive") == "sync"
	if waits && s.flag("warp") {
		s.warp = &warpOp{mask: s.source(s.operand(), u32), run: func(lanes *[warpSize]*thread) { meet(lanes) }}
		return
	}
	s.flag("cta")
	aligned := s.flag("aligned") || strings.HasPrefix(s.opcode, "bar.")
	id, count, counted := s.source(s.operand(), u32), slotZero, !waits || len(s.operands) > 0
	if counted {
		count = s.source(s.operand(), u32)
	}
	s.act = func(t *thread) {
		m := meeting{id: uint32(t.registers[id]), threads: uint32(t.registers[count]), waits: waits}
		if m.id >= namedBarriers || counted && (m.threads == 0 || m.threads%warpSize != 0) {
			failf("there is no barrier %d for %d threads", m.id, m.threads)
		}
		if aligned {
			m.pc = t.pc
		}
		t.state, t.meeting = atBarrier, m
	}
}

// tryBarrier lets a warp arrive, if all of its lanes have come to the same barrier.
func (l *launch) tryBarrier(w *warp) bool {
	var lanes [warpSize]*thread
	t := &w.lanes[0]
	for i := range w.lanes {
		if lanes[i] = &w.lanes[i]; lanes[i].state != atBarrier || lanes[i].meeting != t.meeting {
			return false
		}
	}
	l.current = t
	m, arrival, bit := t.meeting, meet(&lanes), uint32(1)<<t.agent().warp()
	b, self := &l.barriers[m.id], agent(len(l.warps)*warpSize+int(m.id))
	if b.count == 0 {
		b.first, b.past = m, arrival
	}
	switch {
	case b.arrived&bit != 0 || arrival.seen.at(self) < b.phases:
		failf("race on barrier %d: this warp may arrive before the barrier's last use is complete", m.id)
	case m.threads != b.first.threads || m.threads == 0 && m.pc != b.first.pc:
		failf("divergent barrier: other warps have come to barrier %d with another count, or at another instruction", m.id)
	}
	b.past, b.arrived, b.count = b.past.join(arrival), b.arrived|bit, b.count+1
	if m.waits {
		w.setState(inBarrier)
	} else {
		w.setState(runnable)
	}
	if b.count*warpSize == int(m.threads) || m.threads == 0 && b.count == len(l.warps) {
		all := b.past.with(self, b.phases+1)
		*b = namedBarrier{phases: b.phases + 1}
		for i := range l.threads {
			if t := &l.threads[i]; t.state == inBarrier && t.meeting.id == m.id {
				t.state, t.past = runnable, all
			}
		}
	}
	return true
}
