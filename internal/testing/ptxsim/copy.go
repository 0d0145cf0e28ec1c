package ptxsim

// queue holds asynchronous operations, which are committed in groups and finish in order.
// Each is the function that finishes it.
type queue struct {
	open      []func()
	committed [][]func()
}

func (q *queue) start(finish func()) { q.open = append(q.open, finish) }

func (q *queue) commit() { q.committed, q.open = append(q.committed, q.open), nil }

// wait finishes all but the latest groups. Nothing finishes sooner than it must.
func (q *queue) wait(latest int) {
	for ; len(q.committed) > latest; q.committed = q.committed[1:] {
		for _, finish := range q.committed[0] {
			finish()
		}
	}
}

func (q *queue) idle() bool { return len(q.open)+len(q.committed) == 0 }

// asyncCopy decodes cp.async, and the instructions that wait for it.
func asyncCopy(s *statement) {
	s.require("async")
	switch s.option("commit_group", "wait_group", "wait_all") {
	case "commit_group":
		s.act = func(t *thread) { t.copies.commit() }
	case "wait_group":
		latest := s.immediate()
		s.act = func(t *thread) { t.copies.wait(latest) }
	case "wait_all":
		s.act = func(t *thread) { t.copies.commit(); t.copies.wait(0) }
	default:
		startCopy(s)
	}
}

// startCopy decodes a copy from global to shared memory. It may read fewer bytes than it writes; the rest are zeros.
func startCopy(s *statement) {
	cached := s.require("ca", "cg") == "ca"
	s.require("shared")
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
			source.checkRead(t, offset, n, true)
			copy(staged[:n], source.data[offset:])
		}
		target, offset := t.locate(sharedSpace, to.of(t), size, size)
		target.checkWrite(t, offset, staged[:size])
		copy(target.data[offset:], staged[:size])
		target.eachCell(offset, size, func(c *cell) { c.arriving, c.stored = true, false })
		t.copies.start(func() {
			target.eachCell(offset, size, func(c *cell) { c.arriving = false; c.write.add(t) })
		})
	}
}
