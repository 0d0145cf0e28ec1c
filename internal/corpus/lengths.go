package corpus

import (
	"maps"
	"slices"
)

// Each length is compiled apart, so another one must save both a share of an epoch's positions, and enough of them.
const (
	mostLengths    = 4
	leastShare     = 0.08
	leastPositions = 4096

	granule = 16 // so that a row is whole vectors and tiles
)

func roundUp(length int) int { return (length + granule - 1) / granule * granule }

// chooseLengths takes the number of rows of each length. It returns the few lengths that give the fewest positions
// when each row is padded to the next of them.
func chooseLengths(rows map[int]int) []int {
	lengths := slices.Sorted(maps.Keys(rows))
	// best[j] is the best choice so far for the rows of up to lengths[j]; upTo[j] counts those.
	type choice struct {
		positions int
		lengths   []int
	}
	best, upTo, total := make([]choice, len(lengths)), make([]int, len(lengths)), 0
	for j, length := range lengths {
		total += rows[length]
		best[j], upTo[j] = choice{total * length, []int{length}}, total
	}
	chosen := best[len(best)-1]
	for range mostLengths - 1 {
		for j, length := range slices.Backward(lengths) { // so that best[i] still has one length fewer
			for i := range j {
				if positions := best[i].positions + (upTo[j]-upTo[i])*length; positions < best[j].positions {
					best[j] = choice{positions, append(slices.Clip(best[i].lengths), length)}
				}
			}
		}
		next := best[len(best)-1]
		if saved := chosen.positions - next.positions; saved < leastPositions || float64(saved) < leastShare*float64(chosen.positions) {
			break
		}
		chosen = next
	}
	return chosen.lengths
}
