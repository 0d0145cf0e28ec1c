package program

import (
	"strings"
	"testing"
)

func TestTensorMapsThatTheDriverOrTheBufferCannotTakeAreRefused(t *testing.T) {
	const bufferBytes = 16 + 2*1024 + 9*96 + 40*2 // the last element ends it
	for i, c := range []struct {
		change func(*TensorMap)
		want   string
	}{
		{func(*TensorMap) {}, ""},
		{func(m *TensorMap) { m.Extents[0]++ }, "past its buffer"},
		{func(m *TensorMap) { m.Extents[2]++ }, "past its buffer"},
		{func(m *TensorMap) { m.Offset += 16 }, "past its buffer"},
		{func(m *TensorMap) { m.Extents[1], m.Strides[0] = 1<<25+1, 1<<39 }, "past its buffer"}, // the product wraps to 0
		{func(m *TensorMap) { m.Buffer = 2 }, "there are 2"},
		{func(m *TensorMap) { m.Offset = -16 }, "multiples of 16"},
		{func(m *TensorMap) { m.Strides[0] = 88 }, "multiples of 16"},
		{func(m *TensorMap) { m.Box[0] = 12 }, "multiples of 16"},
		{func(m *TensorMap) { m.Box[1] = 257 }, "from 1 to 256"},
		{func(m *TensorMap) { m.Box = m.Box[:2] }, "a box of as many"},
		{func(m *TensorMap) { m.Extents[1] = 0 }, "an extent"},
		{func(m *TensorMap) { m.ElementBytes = 3 }, "an element"},
		{func(m *TensorMap) { m.Swizzle = 64 }, "a swizzle"},
	} {
		m := TensorMap{Buffer: 1, Offset: 16, ElementBytes: 2, Extents: []int{40, 10, 3}, Strides: []int{96, 1024}, Box: []int{64, 8, 1}, Swizzle: 128}
		c.change(&m)
		err := Kernel{TensorMaps: []TensorMap{m}}.CheckTensorMaps([]int{0, bufferBytes})
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("case %d: got the error %v, want %q", i, err, c.want)
		}
	}
}
