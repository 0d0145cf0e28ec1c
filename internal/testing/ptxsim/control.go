package ptxsim

// maxBranches is how many branches a thread may take before its loop is held to be endless.
const maxBranches = 1 << 24

func branch(s *statement) {
	s.flag("uni")
	o := s.operand()
	o.mustBeScalar()
	to := s.parser.label(o.name)
	s.act = func(t *thread) {
		if t.branches++; t.branches > maxBranches {
			failf("endless loop: the thread has taken %d branches", maxBranches)
		}
		t.pc = to.pc
	}
}

func stop(act func(*thread)) func(*statement) {
	return func(s *statement) { s.act = act }
}

func exit(t *thread) { t.state = exited }

// elect picks the last lane that takes part. Hardware may pick any, and a kernel must not count on the first.
func elect(s *statement) {
	s.require("sync")
	result := s.operand()
	if result.second == nil {
		failf("it needs a predicate to set")
	}
	elected := s.destination(*result.second)
	result.second = nil
	leader := s.destination(result)
	s.warp = &warpOp{mask: s.source(s.operand(), u32), run: func(lanes *[warpSize]*thread) {
		last := warpSize - 1
		for lanes[last] == nil {
			last--
		}
		for _, t := range lanes {
			if t != nil {
				t.registers[leader], t.registers[elected] = uint64(last), 0
			}
		}
		lanes[last].registers[elected] = 1
	}}
}

func shuffle(s *statement) {
	s.require("sync")
	s.require("b32")
	mode := s.require("up", "down", "bfly", "idx")
	result, inRange := s.operand(), slotSink
	if result.second != nil {
		inRange, result.second = s.destination(*result.second), nil
	}
	dst := s.destination(result)
	value, b, c := s.source(s.operand(), u32), s.source(s.operand(), u32), s.source(s.operand(), u32)
	s.warp = &warpOp{mask: s.source(s.operand(), u32), run: func(lanes *[warpSize]*thread) {
		var values, valid [warpSize]uint64
		for lane, t := range lanes {
			if t == nil {
				continue
			}
			from, ok := shuffleSource(mode, lane, t.registers[b], t.registers[c])
			if ok {
				valid[lane] = 1
			}
			if lanes[from] == nil {
				failf("divergent shuffle: lane %d reads lane %d, which takes no part", lane, from)
			}
			values[lane] = lanes[from].registers[value]
		}
		for lane, t := range lanes {
			if t != nil {
				t.registers[dst], t.registers[inRange] = values[lane], valid[lane]
			}
		}
		meet(lanes)
	}}
}

// shuffleSource returns the lane that lane reads, which is itself if the other is outside its segment of the warp.
// b is the distance or the index. c holds a clamp, and from bit 8 the mask that picks the segment.
func shuffleSource(mode string, lane int, b, c uint64) (from int, inRange bool) {
	operand, clamp, segment := int(b&31), int(c&31), int(c>>8&31)
	bound := lane&segment | clamp&^segment
	switch mode {
	case "up":
		from = lane - operand
	case "down":
		from = lane + operand
	case "bfly":
		from = lane ^ operand
	case "idx":
		from = lane&segment | operand&^segment
	}
	if mode == "up" && from < bound || mode != "up" && from > bound {
		return lane, false
	}
	return from, true
}
