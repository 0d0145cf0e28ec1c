package ptxsim

import "encoding/binary"

// A tensor core multiplies 16 rows of A by some columns of B, each 32 bytes long whatever their type.
// Lane 4g+t of a warp holds word t of row g of each 8 × 16-byte piece of an operand, and
// columns 2t and 2t+1 of row g of each 8 × 8 piece of the sums.
const (
	warpRows  = 16
	lineBytes = 32
)

// line is a row of A or a column of B.
type line [lineBytes]byte

// factors are the types of A and B.
type factors [2]*minifloat

// decodeFactors reads the types .f32.A.B of a tensor-core instruction.
func decodeFactors(s *statement) (f factors) {
	s.require("f32")
	for i := range f {
		f[i] = minifloats[s.require("bf16", "f16", "e4m3", "e5m2")]
	}
	if f[0] != f[1] && f[0].bytes()+f[1].bytes() > 2 {
		failf("only 8-bit types can be mixed")
	}
	return f
}

func (f factors) depth() int { return lineBytes / f[0].bytes() }

// widen appends the elements of some lines.
func (f *minifloat) widen(wide []float64, lines []line) []float64 {
	values := f.values()
	for i := range lines {
		if l := &lines[i]; f.bytes() == 1 {
			for _, code := range l {
				wide = append(wide, float64(values[code]))
			}
		} else {
			for at := 0; at < lineBytes; at += 2 {
				wide = append(wide, float64(values[uint16(l[at])|uint16(l[at+1])<<8]))
			}
		}
	}
	return wide
}

// multiply sets each lane's registers d to a·b plus its registers c. It rounds once, which hardware need not.
func (f factors) multiply(lanes *[warpSize]*thread, a, b []line, d, c []slot) {
	l, depth := lanes[0].launch, f.depth()
	l.widened = f[1].widen(f[0].widen(l.widened[:0], a), b)
	rows, columns := l.widened[:warpRows*depth], l.widened[warpRows*depth:]
	for lane, t := range lanes {
		r, top, bottom := t.registers, rows[lane/4*depth:][:depth], rows[(lane/4+8)*depth:][:depth]
		for i := 0; i < len(d); i += 4 {
			left, right := columns[(2*i+lane%4*2)*depth:][:depth], columns[(2*i+lane%4*2+1)*depth:][:depth]
			addend := func(n int) float64 { return float64(toFloat(r[c[i+n]])) }
			s0, s1, s2, s3 := addend(0), addend(1), addend(2), addend(3)
			for k, x := range top {
				s0, s1, s2, s3 = s0+x*left[k], s1+x*right[k], s2+bottom[k]*left[k], s3+bottom[k]*right[k]
			}
			r[d[i]], r[d[i+1]], r[d[i+2]], r[d[i+3]] = fromFloat(float32(s0)), fromFloat(float32(s1)), fromFloat(float32(s2)), fromFloat(float32(s3))
		}
	}
}

// wholeWarp makes the instruction one that all 32 lanes run together. It orders none of their accesses.
func (s *statement) wholeWarp(run func(lanes *[warpSize]*thread)) {
	s.require("sync")
	s.require("aligned")
	s.warp = &warpOp{mask: s.parser.constant(1<<warpSize - 1), run: func(lanes *[warpSize]*thread) {
		for lane, t := range lanes {
			if t == nil {
				failf("divergent warp: lane %d takes no part", lane)
			}
		}
		run(lanes)
	}}
}

func matrixMultiply(s *statement) {
	s.require("row")
	s.require("col")
	f := decodeFactors(s)
	s.require("f32")
	s.require(map[int]string{16: "m16n8k16", 32: "m16n8k32"}[f.depth()])
	d, a, b, c := s.destinations(4), s.sources(4, u32), s.sources(2, u32), s.sources(4, f32)
	s.wholeWarp(func(lanes *[warpSize]*thread) {
		var columns [8]line
		for lane, t := range lanes {
			for i, r := range b {
				binary.LittleEndian.PutUint32(columns[lane/4][i*16+lane%4*4:], uint32(t.registers[r]))
			}
		}
		f.multiply(lanes, rowsIn(lanes, a), columns[:], d, c)
	})
}

// rowsIn gathers the rows of A from four registers of each lane.
func rowsIn(lanes *[warpSize]*thread, words []slot) []line {
	rows := make([]line, warpRows)
	for lane, t := range lanes {
		for i, r := range words {
			binary.LittleEndian.PutUint32(rows[lane/4+i%2*8][i/2*16+lane%4*4:], uint32(t.registers[r]))
		}
	}
	return rows
}

// matrices is what ldmatrix and stmatrix have in common. They move 8 × 8 matrices of 16-bit elements, each in a register
// of every lane. Lane 8i+r gives the address of row r of the ith.
type matrices struct {
	count      int
	transposed bool
}

func decodeMatrices(s *statement) matrices {
	s.require("m8n8")
	s.require("shared", "shared::cta")
	s.require("b16")
	return matrices{int(s.require("x1", "x2", "x4")[1] - '0'), s.flag("trans")}
}

// place returns the row, and the byte in it, of the low or the high half of a lane's register.
func (m matrices) place(lane, half int) (row, at int) {
	if m.transposed {
		return lane%4*2 + half, lane / 4 * 2
	}
	return lane / 4, lane%4*4 + half*2
}

func loadMatrices(s *statement) {
	m := decodeMatrices(s)
	dst, from := s.destinations(m.count), s.address()
	s.wholeWarp(func(lanes *[warpSize]*thread) {
		var rows [warpSize][pieceBytes]byte
		for lane, t := range lanes[:8*m.count] {
			t.launch.current = t
			a, offset := t.locate(sharedSpace, from.of(t), pieceBytes, pieceBytes)
			a.checkRead(t, t.now(), offset, pieceBytes, true)
			rows[lane] = [pieceBytes]byte(a.data[offset:])
		}
		for lane, t := range lanes {
			lowRow, low := m.place(lane, 0)
			highRow, high := m.place(lane, 1)
			for i, d := range dst {
				t.registers[d] = getBits(rows[8*i+lowRow][low:][:2]) | getBits(rows[8*i+highRow][high:][:2])<<16
			}
		}
	})
}

func storeMatrices(s *statement) {
	m := decodeMatrices(s)
	to, src := s.address(), s.sources(m.count, u32)
	s.wholeWarp(func(lanes *[warpSize]*thread) {
		var rows [warpSize][pieceBytes]byte
		for lane, t := range lanes {
			for half := range 2 {
				row, at := m.place(lane, half)
				for i, r := range src {
					putBits(rows[8*i+row][at:][:2], t.registers[r]>>(16*half))
				}
			}
		}
		for lane, t := range lanes[:8*m.count] {
			t.launch.current = t
			a, offset := t.locate(sharedSpace, to.of(t), pieceBytes, pieceBytes)
			a.write(t, t.now(), offset, rows[lane][:])
		}
	})
}
