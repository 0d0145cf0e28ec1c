package ptxsim

import "github.com/dscc-dev/dscc/internal/program"

// The tensor memory accelerator (TMA) copies between global and shared memory in pieces of 16 bytes.
// An mbarrier tracks a load, and the issuing thread's bulk groups track a store.
const (
	pieceBytes = 16
	boxAlign   = 128
)

// piece is part of a bulk copy. Only its first inside bytes are in global memory: the rest load as zeros, and are not stored.
type piece struct {
	shared, global uint64
	inside         int
}

// bulkCopy decodes cp.async.bulk, and the instructions that wait for its stores.
func bulkCopy(s *statement) {
	switch s.option("commit_group", "wait_group") {
	case "commit_group":
		s.act = func(t *thread) { t.bulkReads.commit(); t.bulkWrites.commit() }
	case "wait_group":
		onlyReads, latest := s.flag("read"), s.immediate()
		s.act = func(t *thread) {
			by := t.launch.visit(t.agent(), t.time, true)
			if t.bulkReads.wait(latest, by); !onlyReads {
				t.bulkWrites.wait(latest, by)
			}
		}
	default:
		startBulkCopy(s)
	}
}

func startBulkCopy(s *statement) {
	loads := s.require("global", "shared::cta", "shared::cluster") != "global"
	var shared address
	var global operand
	if loads {
		s.require("global")
		s.require("mbarrier::complete_tx::bytes")
		shared, global = s.address(), s.operand()
	} else {
		s.require("shared::cta")
		s.require("bulk_group")
		global, shared = s.operand(), s.address()
	}
	var cut func(*thread) []piece
	if s.flag("tensor") {
		cut = s.box(shared, global, loads)
	} else {
		cut = s.span(shared, s.addressIn(global))
	}
	if loads {
		at := s.address()
		s.act = func(t *thread) { t.loadPieces(cut(t), t.contributeTo(at)) }
	} else {
		s.act = func(t *thread) { t.storePieces(cut(t)) }
	}
}

// span decodes the size of a copy of contiguous bytes.
func (s *statement) span(shared, global address) func(*thread) []piece {
	size := s.source(s.operand(), u32)
	return func(t *thread) (pieces []piece) {
		n := uint64(t.count(size, pieceBytes))
		if n%pieceBytes != 0 {
			failf("misaligned: it copies %d bytes", n)
		}
		for at := uint64(0); at < n; at += pieceBytes {
			pieces = append(pieces, piece{shared.of(t) + at, global.of(t) + at, pieceBytes})
		}
		return pieces
	}
}

// box decodes the tensor map and the coordinates of a copy of a box.
func (s *statement) box(shared address, tensor operand, loads bool) func(*thread) []piece {
	s.flag("tile")
	rank := int(s.require("1d", "2d", "3d", "4d", "5d")[0] - '0')
	if len(tensor.coordinates) != rank {
		failf("it needs %d coordinates", rank)
	}
	var coordinates []slot
	for _, o := range tensor.coordinates {
		coordinates = append(coordinates, s.source(o, u32))
	}
	tensor.coordinates = nil
	at := s.addressIn(tensor)
	return func(t *thread) []piece {
		global, m := t.tensorMap(at)
		if len(m.Extents) != rank {
			failf("the tensor map has %d axes", len(m.Extents))
		}
		corner := make([]int, rank)
		for i, c := range coordinates {
			if corner[i] = int(int32(t.registers[c])); corner[i] < 0 && !loads {
				failf("out of bounds: a store starts at the coordinate %d", corner[i])
			}
		}
		return cutBox(m, shared.of(t), global, corner)
	}
}

// cutBox lays the rows of a box one after another in shared memory, and swizzles them.
func cutBox(m program.TensorMap, shared, global uint64, corner []int) (pieces []piece) {
	rowBytes, start, rows := m.Box[0]*m.ElementBytes, corner[0]*m.ElementBytes, 1
	switch {
	case shared%boxAlign != 0:
		failf("misaligned: the box is not at a multiple of %d bytes in shared memory", boxAlign)
	case start%pieceBytes != 0:
		failf("misaligned: the box starts %d bytes along a row of the tensor", start)
	case m.Swizzle != 0 && rowBytes != m.Swizzle:
		failf("a box whose rows are shorter than its swizzle is not supported")
	}
	for _, side := range m.Box[1:] {
		rows *= side
	}
	if rows*rowBytes > maxCount {
		failf("out of bounds: the box has %d bytes", rows*rowBytes)
	}
	for r := range rows {
		offset, length := 0, m.Extents[0]*m.ElementBytes
		for axis, rest := 1, r; axis < len(corner); axis, rest = axis+1, rest/m.Box[axis] {
			i := corner[axis] + rest%m.Box[axis]
			if offset += i * m.Strides[axis-1]; i < 0 || i >= m.Extents[axis] {
				length = 0
			}
		}
		for at := start; at < start+rowBytes; at, shared = at+pieceBytes, shared+pieceBytes {
			p := piece{shared: swizzle(shared, m.Swizzle), global: global + uint64(offset+at)}
			if at >= 0 {
				p.inside = min(max(length-at, 0), pieceBytes)
			}
			pieces = append(pieces, p)
		}
	}
	return pieces
}

// swizzle permutes the 16-byte pieces of a row of 32, 64 or 128 bytes by the address bits above 128. A width of 0 does not.
func swizzle(address uint64, width int) uint64 {
	return address ^ address>>3&uint64(max(width-pieceBytes, 0))
}

func (t *thread) loadPieces(pieces []piece, b *mbarrier) {
	by := b.track(t.launch, true)
	for _, p := range pieces {
		var staged [pieceBytes]byte
		if p.inside > 0 {
			from, offset := t.locate(globalSpace, p.global, p.inside, pieceBytes)
			from.checkRead(t, by, offset, p.inside, true)
			copy(staged[:p.inside], from.data[offset:])
		}
		to, offset := t.locate(sharedSpace, p.shared, pieceBytes, pieceBytes)
		to.write(t, by, offset, staged[:])
	}
	b.bytes -= len(pieces) * pieceBytes
	b.advance(t)
}

func (t *thread) storePieces(pieces []piece) {
	for _, p := range pieces {
		from, source := t.locate(sharedSpace, p.shared, pieceBytes, pieceBytes)
		if p.inside == 0 {
			continue
		}
		if p.inside < pieceBytes { // the manual says that it stops there, but an H100 has been seen to write the whole piece
			failf("misaligned: the store crosses the end of a row whose bytes are no multiple of %d", pieceBytes)
		}
		from.hold(t, source, p.inside)
		t.bulkReads.start(func(by visit) { from.letGo(t, by, source, p.inside) })
		to, offset := t.locate(globalSpace, p.global, p.inside, pieceBytes)
		t.bulkWrites.start(to.startWrite(t, true, offset, from.data[source:][:p.inside]))
	}
}

// tensorMap reads the one at a generic address.
func (t *thread) tensorMap(at address) (global uint64, m program.TensorMap) {
	if at.of(t)&genericParam == 0 {
		failf("wrong state space: the tensor map's address does not come from cvta.param")
	}
	a, offset := t.locate(paramSpace, at.of(t)&^genericParam, TensorMapBytes, tensorMapAlign)
	global, m, err := DecodeTensorMap(a.data[offset:][:TensorMapBytes])
	if err != nil {
		failf("%w", err)
	}
	return global, m
}

// prefetch decodes the hint that a tensor map, or a line of global memory, will be needed.
func prefetch(s *statement) {
	at := s.address()
	if s.require("tensormap", "L1", "L2") != "tensormap" {
		s.flag("global")
		s.act = func(t *thread) { t.locate(globalSpace, at.of(t), 1, 1) }
		return
	}
	s.act = func(t *thread) { t.tensorMap(at) }
}
