package mpi

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

// MPI's maximum of floats may lose a NaN, and it has none of 8 or 16 bits. So they travel as signed integers of the same size and order.

const signBit = 0x80 // of an element's last byte

// toKeys turns floats into such integers, with NaN above all.
func toKeys(dtype ir.DType, data []byte) {
	x := ir.Tensor{Type: ir.Type{DType: dtype}, Data: data}
	for i := range len(data) / dtype.Size() {
		if math.IsNaN(x.Float(i)) {
			x.Element(i)[dtype.Size()-1] &^= signBit
		}
	}
	flipNegatives(dtype, data)
}

// flipNegatives inverts all but the sign of each negative element. It is its own inverse.
func flipNegatives(dtype ir.DType, data []byte) {
	for size := dtype.Size(); len(data) > 0; data = data[size:] {
		if data[size-1]&signBit != 0 {
			for i := range size {
				data[i] = ^data[i]
			}
			data[size-1] |= signBit
		}
	}
}
