package ptxsim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
)

// TensorMapBytes is the size of an encoded tensor map.
const TensorMapBytes = 128

const (
	tensorMapAlign = 64
	maxRank        = 5
	tensorMapMagic = 0x70616D74
)

// TensorMap is an argument of [Module.Run]: a tensor map of Data, which the kernel takes by value. Its Buffer is not used.
type TensorMap struct {
	program.TensorMap
	Data []byte
}

// encodedMap is what the opaque bytes hold here. A GPU's are not documented, and a kernel must not look at them.
type encodedMap struct {
	Address                     uint64
	Magic                       uint32
	Rank, ElementBytes, Swizzle uint8
	Extents                     [maxRank]uint64
	Strides                     [maxRank - 1]uint64
	Box                         [maxRank]uint16
}

// EncodeTensorMap is cuTensorMapEncodeTiled for the tensor that starts at address, with no interleave, element strides of 1
// and zero fill. It refuses whatever cuda.h forbids. It does not use m's Buffer and Offset.
func EncodeTensorMap(address uint64, m program.TensorMap) (encoded [TensorMapBytes]byte, err error) {
	if err := catch(func() { checkTensorMap(address, m) }); err != nil {
		return encoded, fmt.Errorf("invalid tensor map: %w", err)
	}
	e := encodedMap{Address: address, Magic: tensorMapMagic, Rank: uint8(len(m.Extents)), ElementBytes: uint8(m.ElementBytes), Swizzle: uint8(m.Swizzle)}
	for i := range m.Extents {
		e.Extents[i], e.Box[i] = uint64(m.Extents[i]), uint16(m.Box[i])
	}
	for i, stride := range m.Strides {
		e.Strides[i] = uint64(stride)
	}
	_, err = binary.Encode(encoded[:], binary.LittleEndian, e)
	return encoded, err
}

// DecodeTensorMap undoes [EncodeTensorMap].
func DecodeTensorMap(encoded []byte) (address uint64, m program.TensorMap, err error) {
	var e encodedMap
	if _, err := binary.Decode(encoded, binary.LittleEndian, &e); err != nil || e.Magic != tensorMapMagic || e.Rank > maxRank {
		return 0, m, errors.New("invalid tensor map: these bytes were not encoded as one")
	}
	m.ElementBytes, m.Swizzle = int(e.ElementBytes), int(e.Swizzle)
	for i := range int(e.Rank) {
		m.Extents, m.Box = append(m.Extents, int(e.Extents[i])), append(m.Box, int(e.Box[i]))
		if i > 0 {
			m.Strides = append(m.Strides, int(e.Strides[i-1]))
		}
	}
	return e.Address, m, nil
}

func checkTensorMap(address uint64, m program.TensorMap) {
	switch rank := len(m.Extents); {
	case rank < 1 || rank > maxRank:
		failf("it has %d axes, and may have 1 to %d", rank, maxRank)
	case len(m.Box) != rank || len(m.Strides) != rank-1:
		failf("it has %d axes, a box of %d, and %d strides", rank, len(m.Box), len(m.Strides))
	case !slices.Contains([]int{1, 2, 4, 8}, m.ElementBytes):
		failf("no type has %d bytes", m.ElementBytes)
	case !slices.Contains([]int{0, 32, 64, 128}, m.Swizzle):
		failf("no swizzle has %d bytes", m.Swizzle)
	case address%16 != 0:
		failf("its address is not aligned to 16 bytes")
	case slices.Min(m.Extents) < 1 || slices.Max(m.Extents) > 1<<32:
		failf("the extents %v are not all from 1 to 2^32", m.Extents)
	case slices.Min(m.Box) < 1 || slices.Max(m.Box) > 256:
		failf("the sides of the box %v are not all from 1 to 256", m.Box)
	case m.Box[0]*m.ElementBytes%16 != 0:
		failf("a row of the box has %d bytes, which is no multiple of 16", m.Box[0]*m.ElementBytes)
	case m.Swizzle != 0 && m.Box[0]*m.ElementBytes > m.Swizzle:
		failf("a row of the box has %d bytes, and the swizzle only %d", m.Box[0]*m.ElementBytes, m.Swizzle)
	}
	inner := m.ElementBytes
	for i, stride := range m.Strides {
		if stride%16 != 0 || stride >= 1<<40 {
			failf("the stride %d is not a multiple of 16 below 2^40", stride)
		}
		if stride/inner < m.Extents[i] {
			failf("the stride %d does not span the axis before it, which has %d steps of %d bytes", stride, m.Extents[i], inner)
		}
		inner = stride
	}
}
