package generate

import (
	"cmp"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
)

// A sampler chooses tokens. It applies its settings in transformers' order, which is that of its fields.
type sampler struct {
	penalty     float64
	temperature float64
	topK        int
	topP, minP  float64

	random     *rand.Rand
	candidates []candidate // kept for its memory
}

type candidate struct {
	id     int32
	weight float64
}

// next chooses the token that follows a sequence. It changes the logits.
func (s *sampler) next(logits []float64, sequence []int32) (int32, error) {
	if s.penalty != 1 {
		for _, id := range slices.Compact(slices.Sorted(slices.Values(sequence))) {
			if logits[id] < 0 {
				logits[id] *= s.penalty
			} else {
				logits[id] /= s.penalty
			}
		}
	}
	top := slices.Max(logits)
	if math.IsNaN(top) || math.IsInf(top, 0) {
		return 0, errors.New("the model's logits are not finite; its weights or its adapter may have diverged, or overflow 16 bits")
	}
	if s.temperature == 0 {
		return int32(slices.Index(logits, top)), nil
	}
	kept, total := s.shortlist(logits, top)
	draw := s.random.Float64() * total
	for _, c := range kept {
		if draw -= c.weight; draw < 0 {
			return c.id, nil
		}
	}
	return kept[0].id, nil
}

// shortlist returns the tokens that may be chosen, from the likeliest, with their weights and the sum of those.
func (s *sampler) shortlist(logits []float64, top float64) (kept []candidate, total float64) {
	floor := math.Inf(-1)
	if 0 < s.topK && s.topK < len(logits) {
		floor = kthLargest(logits, s.topK)
	}
	kept = s.candidates[:0]
	for id, logit := range logits {
		if logit >= floor {
			kept = append(kept, candidate{int32(id), math.Exp((logit - top) / s.temperature)})
			total += kept[len(kept)-1].weight
		}
	}
	s.candidates = kept
	slices.SortFunc(kept, func(a, b candidate) int { return cmp.Or(cmp.Compare(b.weight, a.weight), cmp.Compare(a.id, b.id)) })
	n, sum := 1, kept[0].weight
	for ; n < len(kept) && sum < s.topP*total && kept[n].weight >= s.minP; n++ { // the likeliest has the weight 1
		sum += kept[n].weight
	}
	return kept[:n], sum
}

// kthLargest sorts only the few values that could still be among the k largest when they are met.
func kthLargest(values []float64, k int) float64 {
	floor, largest := math.Inf(-1), make([]float64, 0, 2*k)
	for i, x := range values {
		if x >= floor {
			largest = append(largest, x)
		}
		if len(largest) == 2*k || i == len(values)-1 {
			slices.Sort(largest)
			largest = append(largest[:0], largest[len(largest)-k:]...)
			floor = largest[0]
		}
	}
	return floor
}
