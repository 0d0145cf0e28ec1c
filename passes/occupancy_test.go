package passes

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestLowestGapIsThatOfAPlainSearch(t *testing.T) {
	type life struct {
		first, last int
		interval
	}
	random := rand.New(rand.NewPCG(3, 4))
	for range 200 {
		ops := 1 + random.IntN(40)
		used, lives := newOccupancy(ops), []life{}
		for range 60 {
			first, base, bytes := random.IntN(ops), random.IntN(4), 1+random.IntN(9)
			last, want := first+random.IntN(ops-first), base
			for slices.ContainsFunc(lives, func(l life) bool { return l.first <= last && first <= l.last && l.begin < want+bytes && want < l.end }) {
				want++
			}
			if got := used.lowestGap(first, last, base, bytes); got != want {
				t.Fatalf("%d bytes from %d on, for ops %d to %d, beside %v: got %d, want %d", bytes, base, first, last, lives, got, want)
			}
			want += random.IntN(2) * random.IntN(20) // globals lie where they will, even over each other
			used.add(first, last, interval{want, want + bytes})
			lives = append(lives, life{first, last, interval{want, want + bytes}})
		}
	}
}
