package weights

import (
	"encoding/binary"
	"fmt"
	"iter"
	"strconv"

	"github.com/dscc-dev/dscc/ir"
)

var le = binary.LittleEndian

// Hash identifies a tensor's values. It is a sum over the elements, modulo 2⁶⁴, so the hash of a tensor is the sum of
// those of its shards, however it is sharded, and no rank needs another's elements. It finds mistakes, not tampering.
type Hash uint64

// HashOf is the hash of a whole tensor.
func HashOf(s ir.Source) (Hash, error) { return HashShard(s, All(s.Stored())) }

// HashShard is the hash of the slices that a shard holds.
func HashShard(shard ir.Source, slices iter.Seq[ir.Slice]) (sum Hash, err error) {
	err = scanRuns(shard, runsOf(slices, toWhole), func(to int, part *ir.Tensor) { sum += hashElements(part, uint64(to)) })
	return sum, err
}

func hashElements(t *ir.Tensor, first uint64) (sum Hash) {
	if t.DType == ir.F32 {
		for i := range t.Size() {
			sum += hashElement(first+uint64(i), uint64(le.Uint32(t.Data[4*i:])))
		}
		return sum
	}
	for i := range t.Size() {
		var word [8]byte
		copy(word[:], t.Element(i))
		sum += hashElement(first+uint64(i), le.Uint64(word[:]))
	}
	return sum
}

// hashElement is SplitMix64's output number position+1 for the seed bits. It is a bijection of bits, so a change
// to one element always changes the sum.
func hashElement(position, bits uint64) Hash {
	x := bits + (position+1)*0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return Hash(x ^ x>>31)
}

// MarshalText gives 16 hexadecimal digits.
func (h Hash) MarshalText() ([]byte, error) { return fmt.Appendf(nil, "%016x", uint64(h)), nil }

// UnmarshalText reads what [Hash.MarshalText] gives.
func (h *Hash) UnmarshalText(text []byte) error {
	x, err := strconv.ParseUint(string(text), 16, 64)
	*h = Hash(x)
	return err
}
