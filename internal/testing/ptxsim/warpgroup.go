package ptxsim

import "slices"

const (
	groupWarps   = 4
	registerFile = 64 << 10 // registers that the blocks on a processor share
)

// warpGroup is four neighbouring warps, which must all run the same wgmma and setmaxnreg instructions.
type warpGroup struct {
	warps   []warp
	trace   []step    // of those instructions, as far as the foremost warp has come
	resizes [][]visit // for each setmaxnreg, the warps that have run it
}

// step is an entry in a trace: where a wgmma instruction is, or the registers that a setmaxnreg asks for, wherever it is.
type step struct{ pc, registers int }

// follow demands that the other warps of the group take the same next step, though not at the same moment.
func (w *warp) follow(next step) {
	if w.traced == len(w.group.trace) {
		w.group.trace = append(w.group.trace, next)
	}
	if w.group.trace[w.traced] != next {
		failf("divergent warpgroup: another of its warps has run a different wgmma or setmaxnreg instruction")
	}
	w.traced++
}

// wholeGroup makes the instruction one that all warps of a warpgroup run.
func (s *statement) wholeGroup(run func(w *warp, lanes *[warpSize]*thread)) {
	s.wholeWarp(func(lanes *[warpSize]*thread) {
		lanes[0].warp.follow(step{pc: lanes[0].pc})
		run(lanes[0].warp, lanes)
	})
}

// checkWarpGroups is for when all warps have exited.
func (l *launch) checkWarpGroups() {
	for i := range l.warps {
		if w := &l.warps[i]; w.traced != len(w.group.trace) || w.traced > 0 && len(w.group.warps) < groupWarps {
			l.current = &w.lanes[0]
			failf("divergent warpgroup: not all of its %d warps have run the same wgmma and setmaxnreg instructions", groupWarps)
		}
	}
}

// registersAtEntry is how many ptxas gives each thread of a kernel that uses setmaxnreg, or 0 if the kernel sets no bound.
func (k *kernel) registersAtEntry() int {
	threads := max(k.maxThreads, k.requiredThreads)
	if k.maxRegisters != 0 || threads == 0 || k.minBlocks == 0 {
		return (k.maxRegisters + 7) &^ 7
	}
	return min(registerFile/(threads*k.minBlocks)&^7, 256)
}

// setMaxRegisters decodes setmaxnreg. A block's pool starts empty, so a warp can take only what others have given up.
func setMaxRegisters(s *statement) {
	grows := s.require("inc", "dec") == "inc"
	s.require("u32")
	n := s.immediate()
	if n < 24 || n > 256 || n%8 != 0 {
		failf("%d is not a multiple of 8 from 24 to 256", n)
	}
	if s.parser.kernel.registersAtEntry() == 0 {
		failf("the kernel needs .maxnreg, or .minnctapersm and a bound on its threads")
	}
	s.wholeWarp(func(lanes *[warpSize]*thread) {
		t, w, g := lanes[0], lanes[0].warp, lanes[0].warp.group
		switch {
		case n == w.registers:
			return
		case grows != (n > w.registers):
			failf("wrong direction: the warp has %d registers", w.registers)
		}
		if w.follow(step{registers: n}); w.resizes > 0 {
			last := g.resizes[w.resizes-1]
			if len(last) < groupWarps || slices.ContainsFunc(last, func(v visit) bool { _, found := v.rival(t); return found }) {
				failf("race on registers: the warpgroup has not synchronised since its last setmaxnreg")
			}
		}
		if w.resizes == len(g.resizes) {
			g.resizes = append(g.resizes, nil)
		}
		g.resizes[w.resizes] = append(g.resizes[w.resizes], t.now())
		t.launch.spareRegisters += w.registers - n
		w.registers, w.resizes = n, w.resizes+1
	})
	s.warp.awaits = func(t *thread) string {
		if n-t.warp.registers > t.launch.spareRegisters && grows {
			return "more registers than the block's pool has"
		}
		return ""
	}
}
