package ptxsim

import (
	"fmt"
	"slices"
)

// The four warps of a warpgroup multiply 64 rows together, straight from shared memory and in the background.
// Here each warp computes its 16 rows at once, but holds its sums and both operands until it waits.

// products is the state of one warp's multiplies.
type products struct {
	queue
	started int // the length of the warpgroup's trace at the last one
	fences  int32
	busy    []int32 // for each register, how many multiplies in flight use it
	touched []int32 // for each register, how many fences came before the last other instruction that used it
}

func groupInstruction(s *statement) {
	switch s.require("mma_async", "fence", "commit_group", "wait_group") {
	case "mma_async":
		groupMultiply(s)
	case "fence":
		s.wholeGroup(func(w *warp, _ *[warpSize]*thread) { w.products.fences++ })
	case "commit_group":
		s.wholeGroup(func(w *warp, _ *[warpSize]*thread) { w.products.commit() })
	case "wait_group":
		latest := s.immediate()
		s.wholeGroup(func(w *warp, lanes *[warpSize]*thread) {
			by := lanes[0].launch.visit(lanes[0].agent(), align(lanes), true)
			by.lanes = 0
			w.products.wait(latest, by)
		})
		s.warp.awaits = func(t *thread) string {
			if slices.ContainsFunc(t.warp.group.warps, func(w warp) bool { return w.traced < t.warp.products.started }) {
				return "a wgmma that the rest of its warpgroup has not started"
			}
			return ""
		}
	}
}

func groupMultiply(s *statement) {
	f, columns := decodeFactors(s), 8
	for ; !s.flag(fmt.Sprintf("m64n%dk%d", columns, f.depth())); columns += 8 {
		if columns == 256 {
			failf("it has no shape that is supported")
		}
	}
	sums := s.destinations(columns / 2)
	var a slot
	var words []slot // of A, if it is in registers
	if len(s.operands) > 0 && s.operands[0].elements != nil {
		words = s.sources(4, u32)
	} else {
		a = s.source(s.operand(), u64)
	}
	b, accumulate := s.source(s.operand(), u64), s.source(s.operand(), pred)
	if signs := [2]int{s.immediate(), s.immediate()}; signs != [2]int{1, 1} {
		failf("negated operands are not supported")
	}
	var transposed [2]bool
	if f[0].bytes() == 2 {
		transposed = [2]bool{words == nil && s.immediate() == 1, s.immediate() == 1}
	}
	s.registers = nil // one multiply may follow another into the same sums
	zeros, held := make([]slot, len(sums)), slices.Concat(sums, words)
	for _, r := range held {
		s.parser.multiplied[r] = true
	}
	s.wholeGroup(func(w *warp, lanes *[warpSize]*thread) {
		// A lane in the middle speaks for the warp, since the first or the elected one may know more than the rest.
		t, addends, p := lanes[warpSize/2], sums, &w.products
		if slices.ContainsFunc(held, func(r slot) bool { return p.touched[r] == p.fences }) {
			failf("no wgmma.fence comes between it and the last other use of its registers")
		}
		for lane, other := range lanes {
			if other.registers[a] != t.registers[a] || other.registers[b] != t.registers[b] || (other.registers[accumulate]^t.registers[accumulate])&1 != 0 {
				failf("divergent warp: lane %d has other descriptors, or another predicate", lane)
			}
		}
		if t.registers[accumulate]&1 == 0 {
			addends = zeros
		}
		var rows []line
		if words != nil {
			rows = rowsIn(lanes, words)
		} else {
			rows = t.readMatrix(t.registers[a], groupWarps*warpRows, transposed[0])[t.index/warpSize%groupWarps*warpRows:][:warpRows]
		}
		f.multiply(lanes, rows, t.readMatrix(t.registers[b], columns, transposed[1]), sums, addends)
		p.hold(held)
		p.started = w.traced
	})
}

// hold keeps other instructions from some registers until the multiply that was just started has finished.
func (p *products) hold(sums []slot) {
	add := func(n int32) {
		for _, r := range sums {
			p.busy[r] += n
		}
	}
	add(1)
	p.start(func(visit) { add(-1) })
}

func (p *products) checkRegisters(in *instruction) {
	for _, r := range in.registers {
		if p.busy[r] > 0 {
			failf("not waited for: a wgmma is still using one of its registers")
		}
		p.touched[r] = p.fences
	}
}

// readMatrix reads the n lines that a descriptor describes, and holds their memory until the warp waits.
//
// Memory is rows of 128, 64 or 32 bytes, in sets of eight that are a stride apart. A row is part of one line
// or, if transposed, one element of each of several; then the next lines are a leading offset away.
func (t *thread) readMatrix(descriptor uint64, n int, transposed bool) []line {
	field := func(at int) int { return int(descriptor >> at & (1<<14 - 1) << 4) }
	start, leading, stride, mode := field(0), field(16), field(32), descriptor>>62
	if mode == 0 || descriptor>>49&7 != 0 {
		failf("the descriptor %#x has no swizzle, or has a base offset; neither is supported", descriptor)
	}
	dynamic := t.launch.kernel.firstDynamic()
	if dynamic < 0 {
		failf("a descriptor is taken to point into dynamic shared memory, and the kernel has none")
	}
	shared, width := &t.launch.variables[dynamic], 256>>mode
	held := make([]int, 0, 2*n)
	piece := func(row, at int) []byte {
		at += start + row/8*stride + row%8*width
		_, offset := t.locate(sharedSpace, swizzle(shared.address+uint64(at), width), pieceBytes, pieceBytes)
		shared.hold(t, offset, pieceBytes)
		held = append(held, offset)
		return shared.data[offset:][:16]
	}
	lines := make([]line, n)
	for x := 0; x < n; x += 8 {
		for i := range 16 {
			if !transposed {
				copy(lines[x+i/2][i%2*16:], piece(x+i/2, i%2*16))
				continue
			}
			elements := piece(i, 2*x/width*leading+2*x%width)
			for j := range 8 {
				lines[x+j][2*i], lines[x+j][2*i+1] = elements[2*j], elements[2*j+1]
			}
		}
	}
	t.warp.products.start(func(by visit) {
		for _, offset := range held {
			shared.letGo(t, by, offset, pieceBytes)
		}
	})
	return lines
}
