package ptxsim

import (
	"fmt"
	"slices"
)

// An mbarrier completes a phase when it has had its arrivals, and copies have brought the bytes that it was told to expect.
// Here a copy brings them at once. That hides no missing wait, since only a wait puts the phase in a thread's past.
//
// What a kernel does must not depend on how fast its warps run. So whatever counts towards a phase must happen after the
// phase before is known to be complete, and each wait for a phase must happen before the next one completes.

const (
	mbarrierBytes = 8
	mbarrierWarps = 4 // rows of a clock
	maxCount      = 1<<20 - 1
)

type mbarrier struct {
	address uint64
	name    string
	agent   agent
	valid   bool
	made    visit

	expected, pending int // arrivals
	bytes             int // expected less brought

	// These count phases since the block began, so that they go on rising if the barrier is initialised again.
	first, phases uint32 // before mbarrier.init; and so far
	copied        uint32 // the last that a copy counted towards
	observed      uint32 // the last that a wait returned for

	arrivals, completed *past    // of this phase, and of the last
	expectations        []visit  // the expect_tx operations of this phase that came with no arrival
	waited              []uint32 // for each thread, the time of its wait for the last phase, or 0
	sleepers            []*thread
}

func (b *mbarrier) String() string {
	return fmt.Sprintf("phase %d of %s", b.phases-b.first, b.name)
}

func memoryBarrier(s *statement) {
	operation := s.require("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait")
	s.option("shared", "shared::cta", "shared::cluster")
	s.option("cta", "cluster")
	s.require("b64")
	switch operation {
	case "init":
		at, count := s.address(), s.source(s.operand(), u32)
		s.act = func(t *thread) { t.initBarrier(at.of(t), t.count(count, 1)) }
	case "inval":
		at := s.address()
		s.act = func(t *thread) { t.mbarrier(at).invalidate(t) }
	case "expect_tx":
		s.flag("relaxed")
		at, bytes := s.address(), s.source(s.operand(), u32)
		s.act = func(t *thread) {
			b := t.contributeTo(at)
			b.bytes, b.expectations = b.bytes+t.count(bytes, 0), append(b.expectations, t.now())
			b.advance(t)
		}
	case "arrive":
		arrive(s)
	default:
		waitForPhase(s, operation == "try_wait")
	}
}

// count reads a number of arrivals or of bytes.
func (t *thread) count(from slot, least int) int {
	n := int(uint32(t.registers[from]))
	if n < least || n > maxCount {
		failf("the count %d is not from %d to %d", n, least, maxCount)
	}
	return n
}

func (l *launch) findBarrier(address uint64) *mbarrier {
	for _, b := range l.mbarriers {
		if b.address == address {
			return b
		}
	}
	return nil
}

func (t *thread) initBarrier(address uint64, count int) {
	l := t.launch
	a, offset := t.locate(sharedSpace, address, mbarrierBytes, mbarrierBytes)
	a.checkWrite(t, t.now(), offset, opaqueBytes)
	copy(a.data[offset:], opaqueBytes)
	a.eachCell(offset, mbarrierBytes, func(c *cell) { c.mbarrier = true })
	b := l.findBarrier(address)
	if b == nil {
		if len(l.mbarriers) == mbarrierWarps*warpSize {
			failf("more than %d mbarriers are not supported", len(l.mbarriers))
		}
		b = &mbarrier{address: address, name: fmt.Sprintf("the mbarrier at offset %d of %s", offset, a.name)}
		b.agent, b.waited = agent((len(l.warps)+1)*warpSize+len(l.mbarriers)), make([]uint32, len(l.threads))
		l.mbarriers = append(l.mbarriers, b)
	}
	b.valid, b.made, b.first, b.arrivals = true, t.now(), b.phases, l.beginning
	b.expected, b.pending, b.bytes, b.expectations = count, count, 0, nil
}

// opaqueBytes stands for an mbarrier's opaque bytes.
var opaqueBytes = slices.Repeat([]byte{0xFF}, mbarrierBytes)

// mbarrier returns the one at an address.
func (t *thread) mbarrier(at address) *mbarrier {
	b := t.launch.findBarrier(at.of(t))
	if b == nil || !b.valid {
		a, offset := t.locate(sharedSpace, at.of(t), mbarrierBytes, mbarrierBytes)
		failf("uninitialised: there is no mbarrier at offset %d of %s", offset, a.name)
	}
	if _, found := b.made.rival(t); found {
		failf("race on %s: this thread may use it before its mbarrier.init", b.name)
	}
	return b
}

// known is how many phases t knows to be complete.
func (b *mbarrier) known(t *thread) uint32 { return max(t.past.seen.at(b.agent), b.first) }

// contributeTo returns an mbarrier for an operation that counts towards its present phase.
func (t *thread) contributeTo(at address) *mbarrier {
	b := t.mbarrier(at)
	if b.known(t) < b.phases {
		failf("race on %v: no wait for the phase before comes first, or that phase expected too few arrivals or bytes", b)
	}
	return b
}

// track makes a copy part of the present phase, and returns the visit that stands for its accesses.
func (b *mbarrier) track(l *launch, async bool) visit {
	b.copied = b.phases + 1
	return l.visit(b.agent, b.copied, async)
}

func arrive(s *statement) {
	s.flag("release")
	state, at := s.destination(s.operand()), s.address()
	count, bytes := s.parser.constant(1), slotZero
	if s.flag("expect_tx") {
		bytes = s.source(s.operand(), u32)
	} else if len(s.operands) > 0 {
		count = s.source(s.operand(), u32)
	}
	s.act = func(t *thread) {
		b := t.contributeTo(at)
		b.bytes += t.count(bytes, 0)
		n := t.count(count, 1)
		t.registers[state] = uint64(b.phases - b.first)
		b.arrive(t, n)
	}
}

func (b *mbarrier) arrive(t *thread, count int) {
	if count > b.pending {
		failf("too many arrivals: %v awaits %d, and %d bytes", b, b.pending, b.bytes)
	}
	b.pending, b.arrivals = b.pending-count, b.arrivals.join(t.release())
	b.advance(t)
}

// advance completes the phase, if it lacks nothing.
func (b *mbarrier) advance(t *thread) {
	switch {
	case b.pending == 0 && b.bytes < 0:
		failf("wrong expect_tx count: copies bring %d bytes more than %v expects", -b.bytes, b)
	case b.pending > 0 || b.bytes > 0:
		return
	}
	for _, v := range b.expectations {
		if other, found := v.missing(b.arrivals.seen, 0); found {
			failf("race on %v: it may complete before the expect_tx of thread %d", b, other)
		}
	}
	if w, found := b.lateWarp(b.arrivals.seen); found {
		failf("lapped: %v may complete before warp %d has seen the phase before it", b, w)
	}
	b.phases++
	b.completed, b.arrivals = b.arrivals.with(b.agent, b.phases), t.launch.beginning
	for _, sleeper := range b.sleepers {
		sleeper.state = runnable
		sleeper.pc--
	}
	b.pending, b.expectations, b.sleepers = b.expected, nil, b.sleepers[:0]
}

// lateWarp returns a warp whose wait for the last phase is not in c, and forgets those waits.
// The lanes of a warp are taken to wait together, so any of them vouches for the rest.
func (b *mbarrier) lateWarp(c clock) (_ int, found bool) {
	for w := 0; w*warpSize < len(b.waited); w++ {
		waited, past := false, false
		for lane, time := range b.waited[w*warpSize : min((w+1)*warpSize, len(b.waited))] {
			waited, past = waited || time != 0, past || time != 0 && c[w][lane] >= time
		}
		if waited && !past {
			return w, true
		}
	}
	clear(b.waited)
	return 0, false
}

func (b *mbarrier) invalidate(t *thread) {
	if b.known(t) < b.copied {
		failf("not waited for: a copy has yet to signal %s", b.name)
	}
	if w, found := b.lateWarp(t.release().seen); found {
		failf("race on %s: warp %d may still wait for it", b.name, w)
	}
	b.valid = false
	a, offset := t.locate(sharedSpace, b.address, mbarrierBytes, mbarrierBytes)
	a.eachCell(offset, mbarrierBytes, func(c *cell) { c.mbarrier, c.write = false, t.now() })
}

// waitForPhase decodes try_wait and test_wait. Unless the thread already knows that the phase is complete, its first try
// fails, as it may on hardware, and its second sleeps until it can succeed.
func waitForPhase(s *statement, timed bool) {
	s.flag("acquire")
	s.flag("parity") // the state that an arrival returns is the number of its phase, so both forms test the low bit
	done, at, parity := s.destination(s.operand()), s.address(), s.source(s.operand(), u32)
	if timed && len(s.operands) > 0 {
		s.source(s.operand(), u32)
	}
	s.act = func(t *thread) {
		b := t.mbarrier(at)
		wanted := b.known(t)
		if (wanted-b.first)&1 == uint32(t.registers[parity])&1 {
			wanted++
		}
		switch {
		case wanted < b.phases:
			failf("lapped: %v has begun, and for all that this thread knows it waits for phase %d", b, int(wanted-b.first)-1)
		case wanted > b.known(t) && !t.polled:
			t.registers[done], t.polled = 0, true
		case wanted > b.phases:
			t.state, b.sleepers = asleep, append(b.sleepers, t)
		default:
			if wanted > b.first {
				t.acquire(b.completed)
			}
			t.registers[done], t.polled = 1, false
			b.observed, b.waited[t.index] = wanted, t.time
		}
	}
}
