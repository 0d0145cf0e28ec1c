package ir

import "math"

// [NF4] is QLoRA's 4-bit NormalFloat, stored in blocks that run over a tensor in row-major order. An element is one of 16 levels
// times its block's scale. A block begins with that scale, as a bfloat16. Its byte i after that has the code of element i in its
// low half, and that of element i+32 in its high half, so that a vector of neighbours takes one load and one shift.
const (
	NF4Block      = 64 // elements
	NF4ScaleBytes = 2
	NF4BlockBytes = NF4ScaleBytes + NF4Block/2
)

// NF4Levels is the value of each code, as in bitsandbytes.
var NF4Levels = [16]float32{
	-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0,
	0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1,
}

func decodeNF4(data []byte, i int) float64 {
	block, at := data[i/NF4Block*NF4BlockBytes:], i%NF4Block
	code := block[NF4ScaleBytes+at%(NF4Block/2)] >> (at / (NF4Block / 2) * 4) & 15
	return float64(NF4Levels[code] * math.Float32frombits(uint32(le.Uint16(block))<<16))
}

// encodeNF4 gives each element of src the level nearest to its share of its block's largest magnitude, which becomes the scale.
// A block with an element that is not finite has such a scale too, so nothing hides it.
func encodeNF4(dst []byte, src *Tensor) {
	wide := NewTensor(TypeOf(F32, 64*NF4Block)) // which the first-level cache holds
	for first := 0; first < src.Size(); first += wide.Size() {
		n := min(wide.Size(), src.Size()-first)
		clear(wide.Data[4*n:])
		wide.SetElements(&Tensor{TypeOf(src.DType, n), src.Data[first*src.DType.Size():]})
		for at := 0; at < n; at, dst = at+NF4Block, dst[NF4BlockBytes:] {
			encodeNF4Block((*[NF4BlockBytes]byte)(dst), (*[4 * NF4Block]byte)(wide.Data[4*at:]))
		}
	}
}

func encodeNF4Block(block *[NF4BlockBytes]byte, floats *[4 * NF4Block]byte) {
	var largest uint32 // magnitudes are ordered as their bits are, with NaN the largest
	for i := range NF4Block {
		largest = max(largest, le.Uint32(floats[4*i:])&math.MaxInt32)
	}
	absmax := math.Float32frombits(largest)
	*block = [NF4BlockBytes]byte{}
	le.PutUint16(block[:], uint16(dtypes[BF16].encode(float64(absmax))))
	if !(0 < absmax && absmax <= math.MaxFloat32) {
		return
	}
	code := func(i int) byte { return nearestLevel(math.Float32frombits(le.Uint32(floats[4*i:])) / absmax) }
	for i := range NF4Block / 2 {
		block[NF4ScaleBytes+i] = code(i) | code(i+NF4Block/2)<<4
	}
}

// nearestLevel takes x in [-1, 1]. It has no branch, since a weight's would be mispredicted half of the time.
func nearestLevel(x float32) byte {
	cell := &levelCells[int((x+1)*cellsPerUnit)]
	return cell.code + byte(math.Float32bits(cell.midpoint-x)>>31)
}

// cellsPerUnit cuts [-1, 1] so finely that no cell holds two of the midpoints between levels.
const cellsPerUnit = 16

type levelCell struct {
	code     byte    // of its lower edge
	midpoint float32 // above which the next code is nearer
}

var levelCells = func() (cells [2*cellsPerUnit + 1]levelCell) {
	midpoint := func(code byte) float32 {
		if code == 15 {
			return 2
		}
		return (NF4Levels[code] + NF4Levels[code+1]) / 2
	}
	var code byte
	for i := range cells {
		for midpoint(code) < float32(i)/cellsPerUnit-1 {
			code++
		}
		cells[i] = levelCell{code, midpoint(code)}
	}
	return cells
}()

// verifyQuantized lets a quantized tensor only be loaded, moved whole and cast. A view would cut its blocks.
func verifyQuantized(v *Value) {
	moves := v.Op == OpLoad && v.Global.Frozen || v.Op == OpArg || v.Op == OpResult || v.Op == OpCall || v.Op == OpAllGather || v.Op.IsTransfer()
	quantized := v.DType.IsQuantized()
	for _, arg := range v.Args {
		quantized = quantized || arg.DType.IsQuantized() && v.Op != OpCast
	}
	if quantized && !moves {
		Fail("%v cannot take or give %v; only a frozen parameter may have that type, and it must be cast before any use", v.Op, NF4)
	}
}
