package onnx

import (
	"encoding/binary"
	"fmt"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/dscc-dev/dscc/ir"
)

// elementType is TensorProto.DataType.
type elementType int64

const (
	typeFloat elementType = iota + 1
	typeUint8
	typeInt8
	typeUint16
	typeInt16
	typeInt32
	typeInt64
	typeString
	typeBool
	typeFloat16
	typeDouble
	typeUint32
	typeUint64
	typeComplex64
	typeComplex128
	typeBfloat16
)

type elementInfo struct {
	name   string
	size   int
	stored ir.DType // the IR type with the same bits, if there is one
	dtype  ir.DType // the IR type it becomes, if it is supported
	signed bool     // said only of integers that need widening
}

var elementTypes = map[elementType]elementInfo{
	typeFloat:      {name: "float32", size: 4, stored: ir.F32, dtype: ir.F32},
	typeDouble:     {name: "float64", size: 8, stored: ir.F64, dtype: ir.F32},
	typeFloat16:    {name: "float16", size: 2, stored: ir.F16, dtype: ir.F32},
	typeBfloat16:   {name: "bfloat16", size: 2, stored: ir.BF16, dtype: ir.F32},
	typeBool:       {name: "bool", size: 1, stored: ir.Bool, dtype: ir.Bool},
	typeInt64:      {name: "int64", size: 8, stored: ir.I64, dtype: ir.I64},
	typeInt32:      {name: "int32", size: 4, stored: ir.I32, dtype: ir.I32},
	typeInt16:      {name: "int16", size: 2, dtype: ir.I32, signed: true},
	typeInt8:       {name: "int8", size: 1, dtype: ir.I32, signed: true},
	typeUint64:     {name: "uint64", size: 8, dtype: ir.I64},
	typeUint32:     {name: "uint32", size: 4, dtype: ir.I64},
	typeUint16:     {name: "uint16", size: 2, dtype: ir.I32},
	typeUint8:      {name: "uint8", size: 1, dtype: ir.I32},
	typeString:     {name: "string"},
	typeComplex64:  {name: "complex64"},
	typeComplex128: {name: "complex128"},
}

// quantizedTypes names the types that follow bfloat16.
var quantizedTypes = strings.Fields("float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz uint4 int4 float4e2m1 float8e8m0 uint2 int2")

func (e elementType) String() string {
	if info, ok := elementTypes[e]; ok {
		return info.name
	}
	if i := e - typeBfloat16 - 1; 0 <= i && i < elementType(len(quantizedTypes)) {
		return quantizedTypes[i]
	}
	return fmt.Sprintf("number %d", int64(e))
}

func (e elementType) isFloat() bool { return elementTypes[e].dtype == ir.F32 }

// isNarrow reports whether e is an integer type that is read as a wider one.
func (e elementType) isNarrow() bool {
	info := elementTypes[e]
	return info.dtype.IsInt() && info.size < info.dtype.Size()
}

// dtype is the IR type that e becomes.
func (e elementType) dtype() ir.DType {
	if elementTypes[e].dtype == ir.Void {
		ir.Fail("element type %v is not supported; export the model in float32, without quantization", e)
	}
	return elementTypes[e].dtype
}

// read returns the elements of t, with any floats in float32.
func (t *tensor) read(files *files) *ir.Tensor { return t.stored(files).Convert(t.element.dtype()) }

// stored returns the elements of t in the file's own type, and in place, if the IR has that type.
func (t *tensor) stored(files *files) (out *ir.Tensor) {
	within(t, func() {
		t.element.dtype() // refuses one that is not supported
		info := elementTypes[t.element]
		if data := t.bytes(files); info.stored == ir.Void {
			out = widen(data, info, t.shape)
		} else {
			out = &ir.Tensor{Type: ir.TypeOf(info.stored, t.shape...), Data: data}
		}
	})
	return out
}

// bytes returns the elements of t as raw_data holds them.
func (t *tensor) bytes(files *files) []byte {
	width := elementTypes[t.element].size
	data, size := t.raw, checked(t.shape).Size()*width
	if t.external {
		data = files.external(t.place, size)
	} else if data == nil {
		data = t.typedData(width)
	}
	if len(data) != size {
		ir.Fail("%v%v needs %d bytes, but the file gives %d; export the model again", t.element, t.shape, size, len(data))
	}
	return data
}

// typedData lays out, as raw_data would, the elements in float_data, int32_data and their kin.
func (t *tensor) typedData(size int) (data []byte) {
	number, wire := protowire.Number(5), protowire.VarintType
	switch t.element {
	case typeFloat:
		number, wire = 4, protowire.Fixed32Type
	case typeInt64:
		number = 7
	case typeDouble:
		number, wire = 10, protowire.Fixed64Type
	case typeUint32, typeUint64:
		number = 11
	}
	for f := range fields(t.message) {
		if f.number == number {
			for bits := range f.repeated(wire) {
				data = binary.LittleEndian.AppendUint64(data, bits)[:len(data)+size]
			}
		}
	}
	return data
}

// widen converts integers of a type that the IR lacks.
func widen(data []byte, info elementInfo, shape ir.Shape) *ir.Tensor {
	out, spare := ir.NewTensor(ir.TypeOf(info.dtype, shape...)), 64-8*info.size
	for i := range out.Size() {
		var word [8]byte
		copy(word[:], data[i*info.size:][:info.size])
		x := int64(binary.LittleEndian.Uint64(word[:]))
		if info.signed {
			x = x << spare >> spare
		} else if x < 0 {
			ir.Fail("%d is too large: integers are limited to int64", uint64(x))
		}
		out.SetInt(i, x)
	}
	return out
}
