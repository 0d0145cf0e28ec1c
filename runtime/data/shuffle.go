package data

import "math/bits"

// permutation shuffles [0, n) without a table. A Feistel network permutes a power of four that is
// at least n, and a result past n goes through it again until it lands inside.
type permutation struct {
	n, key uint64
	half   int // bits in each half of the network
}

const (
	rounds  = 8
	minHalf = 3 // narrower networks favour some orders
	golden  = 0x9e3779b97f4a7c15
)

func newPermutation(n int, seed uint64, epoch int) permutation {
	return permutation{
		n:    uint64(n),
		key:  mix(mix(seed+golden) + uint64(epoch)),
		half: max((bits.Len(uint(n-1))+1)/2, minHalf),
	}
}

func (p permutation) at(i int) int {
	mask := uint64(1)<<p.half - 1
	for x := uint64(i); ; {
		left, right := x>>p.half, x&mask
		for round := range uint64(rounds) {
			left, right = right, left^mix(p.key+(right*rounds+round)*golden)&mask
		}
		if x = left<<p.half | right; x < p.n {
			return int(x)
		}
	}
}

// mix is the finaliser of SplitMix64.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
