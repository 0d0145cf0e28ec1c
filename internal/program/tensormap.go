package program

import (
	"errors"
	"fmt"
	"slices"
)

// MaxTensorMapRank is the most axes that a tensor map has.
const MaxTensorMapRank = 5

// CheckTensorMaps makes sure that the driver can encode each of k's tensor maps, and that none reaches past its buffer.
func (k Kernel) CheckTensorMaps(bufferBytes []int) error {
	for i, m := range k.TensorMaps {
		if m.Buffer < 0 || m.Buffer >= len(bufferBytes) {
			return fmt.Errorf("tensor map %d is of buffer %d, and there are %d", i, m.Buffer, len(bufferBytes))
		}
		if err := m.Check(bufferBytes[m.Buffer]); err != nil {
			return fmt.Errorf("tensor map %d, %+v: %w", i, m, err)
		}
	}
	return nil
}

// Check has the rules that cuda.h gives for cuTensorMapEncodeTiled.
func (m TensorMap) Check(bufferBytes int) error {
	const alignment, maxBox, maxExtent, strideLimit = 16, 256, 1 << 32, 1 << 40
	switch rank := len(m.Extents); {
	case rank < 1 || rank > MaxTensorMapRank || len(m.Box) != rank || len(m.Strides) != rank-1:
		return fmt.Errorf("it needs 1 to %d extents, a box of as many, and one stride fewer", MaxTensorMapRank)
	case !slices.Contains([]int{1, 2, 4, 8}, m.ElementBytes):
		return errors.New("an element must have 1, 2, 4 or 8 bytes")
	case slices.Min(m.Extents) < 1 || slices.Max(m.Extents) > maxExtent:
		return fmt.Errorf("an extent must be from 1 to %d", maxExtent)
	case slices.Min(m.Box) < 1 || slices.Max(m.Box) > maxBox:
		return fmt.Errorf("a box's side must be from 1 to %d", maxBox)
	case !slices.Contains([]int{0, 32, 64, 128}, m.Swizzle) || m.Swizzle > 0 && m.Box[0]*m.ElementBytes > m.Swizzle:
		return errors.New("a swizzle must span 32, 64 or 128 bytes, and hold a row of the box")
	}
	for _, n := range append([]int{m.Offset, m.Box[0] * m.ElementBytes}, m.Strides...) {
		if n < 0 || n >= strideLimit || n%alignment != 0 {
			return fmt.Errorf("the offset, the strides and a row of the box must be multiples of %d bytes, below %d", alignment, strideLimit)
		}
	}
	room := bufferBytes - m.Offset - m.Extents[0]*m.ElementBytes
	for i, stride := range m.Strides {
		if steps := m.Extents[i+1] - 1; steps > 0 && stride > room/steps {
			room = -1
		} else {
			room -= steps * stride
		}
	}
	if room < 0 {
		return fmt.Errorf("it reaches past its buffer of %d bytes", bufferBytes)
	}
	return nil
}
