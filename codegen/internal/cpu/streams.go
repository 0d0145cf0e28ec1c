package cpu

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// A processor prefetches for itself only along long, steady runs. Short rows are read in bursts, with much
// arithmetic between them, and sums down columns skip from row to row. So both ask for what is coming.
const (
	cachedElements = 16 << 10 // a tensor this small is taken to be in the cache already
	shortRow       = 1024     // also how many elements ahead rows are asked for
	rowsAhead      = 32       // down columns
)

// prefetchRows asks for a row's worth, a little further on, of each tensor that has the size of the domain.
func (k *kernel) prefetchRows(row index.Index) {
	n := k.Func.Domain[1]
	for _, buffer := range k.Kernel.Buffers {
		if buffer.Space != loop.Local && buffer.Length == k.Func.Domain.Size() && lineWords <= n && n <= shortRow {
			k.prefetchLarge([]loop.Address{row.Times(n).Plus(shortRow).In(k.Builder, buffer)}, n)
		}
	}
}

// prefetchColumns asks for the same columns some rows further down.
func (k *kernel) prefetchColumns(address loop.Address, lanes, stride int) {
	if address.Offset += rowsAhead * stride; lanes < stride {
		k.prefetchLarge([]loop.Address{address}, lanes)
	}
}

// prefetchLarge asks for n elements from each address on. It skips the tensors that are small enough to be in the cache already.
func (k *kernel) prefetchLarge(addresses []loop.Address, n int) {
	for _, address := range addresses {
		perLine, reach := lineWords*32/address.Buffer.Kind.Bits(), n
		if address.Unit%perLine != 0 { // they may begin in the middle of a line
			reach += perLine - 1
		}
		for done := 0; done < reach && address.Buffer.Length > cachedElements; done += perLine {
			k.Prefetch(address)
			address.Offset += perLine
		}
	}
}
