package ptxsim

import "slices"

const (
	groupWarps   = 4
	registerFile = 64 << 10 // registers that the blocks on a processor share
)

// warpGroup is four neighbouring warps, which must all run the same wgmma and setmaxnreg instructions.
type warpGroup struct {
	trace   []int     // of those instructions, as far as the foremost warp has come
	resizes [][]visit // for each setmaxnreg, the warps that have run it
}

// wholeGroup makes the instruction one that all warps of a warpgroup run, though not at the same moment.
func (s *statement) wholeGroup(run func(w *warp, lanes *[warpSize]*thread)) {
	s.wholeWarp(func(lanes *[warpSize]*thread) {
		w, pc := lanes[0].warp, lanes[0].pc
		if w.traced == len(w.group.trace) {
			w.group.trace = append(w.group.trace, pc)
		}
		if w.group.trace[w.traced] != pc {
			failf("divergent warpgroup: another of its warps has run line %d instead", lanes[0].launch.kernel.code[w.group.trace[w.traced]-1].line)
		}
		w.traced++
		run(w, lanes)
	})
}

// checkWarpGroups is for when all warps have exited.
func (l *launch) checkWarpGroups() {
	for i := range l.warps {
		if w := &l.warps[i]; w.traced != len(w.group.trace) || w.traced > 0 && i >= len(l.warps)/groupWarps*groupWarps {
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
	s.wholeGroup(func(w *warp, lanes *[warpSize]*thread) {
		t, g := lanes[0], w.group
		if grows && n < w.registers || !grows && n > w.registers {
			failf("wrong direction: the warp has %d registers", w.registers)
		}
		if w.resizes > 0 {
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
	s.warp.ready = func(t *thread) bool { return !grows || n-t.warp.registers <= t.launch.spareRegisters }
}
