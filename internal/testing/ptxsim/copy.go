package ptxsim

import "slices"

// queue holds asynchronous operations, which are committed in groups and finish in order.
type queue struct {
	open      []finisher
	committed [][]finisher
}

// finisher finishes an operation, whose accesses then count as the given visit.
type finisher func(visit)

func (q *queue) start(finish finisher) { q.open = append(q.open, finish) }

func (q *queue) commit() { q.committed, q.open = append(q.committed, q.open), nil }

// wait finishes all but the latest groups. Nothing finishes sooner than it must.
func (q *queue) wait(latest int, by visit) {
	for ; len(q.committed) > latest; q.committed = q.committed[1:] {
		for _, finish := range q.committed[0] {
			finish(by)
		}
	}
}

func (q *queue) drain(by visit) {
	q.commit()
	q.wait(0, by)
}

func (q *queue) idle() bool {
	return len(q.open) == 0 && !slices.ContainsFunc(q.committed, func(group []finisher) bool { return len(group) > 0 })
}

// asyncCopy decodes cp.async, and the instructions that wait for it.
func asyncCopy(s *statement) {
	s.require("async")
	switch s.option("commit_group", "wait_group", "wait_all", "mbarrier", "bulk") {
	case "commit_group":
		s.act = func(t *thread) { t.copies.commit() }
	case "wait_group":
		latest := s.immediate()
		s.act = func(t *thread) { t.copies.wait(latest, t.now()) }
	case "wait_all":
		s.act = func(t *thread) { t.copies.drain(t.now()) }
	case "mbarrier":
		arriveAfterCopies(s)
	case "bulk":
		bulkCopy(s)
	default:
		startCopy(s)
	}
}

// arriveAfterCopies decodes cp.async.mbarrier.arrive, which makes the thread's copies part of a phase.
// Without .noinc it also adds its arrival to those that the phase awaits, and the two cancel.
func arriveAfterCopies(s *statement) {
	s.require("arrive")
	s.option("shared", "shared::cta")
	s.require("b64")
	counts, at := s.flag("noinc"), s.address()
	s.act = func(t *thread) {
		b := t.contributeTo(at)
		if t.copies.drain(b.track(t.launch, false)); counts {
			b.arrive(t, 1)
		}
	}
}

// startCopy decodes a copy from global to shared memory. It may read fewer bytes than it writes; the rest are zeros.
func startCopy(s *statement) {
	cached := s.require("ca", "cg") == "ca"
	s.require("shared", "shared::cta")
	s.require("global")
	to, from, size := s.address(), s.address(), s.immediate()
	if size != 16 && (!cached || size != 4 && size != 8) {
		failf("it cannot copy %d bytes", size)
	}
	taken := s.parser.constant(uint64(size))
	if len(s.operands) > 0 {
		taken = s.source(s.operand(), u32)
	}
	s.act = func(t *thread) {
		var staged [16]byte
		if n := int(uint32(t.registers[taken])); n > size {
			failf("out of bounds: it reads %d bytes to write %d", n, size)
		} else if n > 0 {
			source, offset := t.locate(globalSpace, from.of(t), n, size)
			source.checkRead(t, t.now(), offset, n, true)
			copy(staged[:n], source.data[offset:])
		}
		target, offset := t.locate(sharedSpace, to.of(t), size, size)
		t.copies.start(target.startWrite(t, false, offset, staged[:size]))
	}
}

// startWrite writes some memory, and keeps all others from it until the write is finished.
func (a *array) startWrite(t *thread, async bool, offset int, value []byte) finisher {
	size := len(value)
	a.write(t, t.launch.visit(t.agent(), t.time, async), offset, value)
	a.eachCell(offset, size, func(c *cell) { c.arriving = true })
	return func(by visit) {
		a.eachCell(offset, size, func(c *cell) {
			by.next = c.write.next
			c.arriving, c.write = false, by
		})
	}
}
