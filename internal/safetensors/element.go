package safetensors

import (
	"encoding/binary"
	"fmt"

	"github.com/dscc-dev/dscc/ir"
)

// element is one of the format's types, and the IR type that holds it.
type element struct {
	size  int
	dtype ir.DType
	widen func([]byte) int64 // nil if dtype has the same bits
}

var le = binary.LittleEndian

var elements = map[string]element{
	"BOOL": {1, ir.Bool, nil},
	"I32":  {4, ir.I32, nil},
	"I64":  {8, ir.I64, nil},
	"BF16": {2, ir.BF16, nil},
	"F16":  {2, ir.F16, nil},
	"F32":  {4, ir.F32, nil},
	"F64":  {8, ir.F64, nil},

	"I8":  {1, ir.I32, func(b []byte) int64 { return int64(int8(b[0])) }},
	"U8":  {1, ir.I32, func(b []byte) int64 { return int64(b[0]) }},
	"I16": {2, ir.I32, func(b []byte) int64 { return int64(int16(le.Uint16(b))) }},
	"U16": {2, ir.I32, func(b []byte) int64 { return int64(le.Uint16(b)) }},
	"U32": {4, ir.I64, func(b []byte) int64 { return int64(le.Uint32(b)) }},
	"U64": {8, ir.I64, func(b []byte) int64 { return int64(le.Uint64(b)) }},
}

func (e element) tensor(shape ir.Shape, data []byte) (*ir.Tensor, error) {
	t := ir.TypeOf(e.dtype, shape...)
	if e.widen == nil {
		return &ir.Tensor{Type: t, Data: data}, nil
	}
	wide := ir.NewTensor(t)
	for i := range t.Size() {
		x := e.widen(data[i*e.size:])
		if x < 0 && e.size == 8 {
			return nil, fmt.Errorf("element %d is %d, which int64 cannot hold; save the tensor as I64", i, uint64(x))
		}
		wide.SetInt(i, x)
	}
	return wide, nil
}

// typeName is the format's name for dtype, or "" if it has none.
func typeName(dtype ir.DType) string {
	for name, e := range elements {
		if e.dtype == dtype && e.widen == nil {
			return name
		}
	}
	return ""
}
