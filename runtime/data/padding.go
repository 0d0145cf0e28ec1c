package data

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

const maskInput = "attention_mask"

// marksPadding reports whether an input says which positions of a sample are real.
func marksPadding(in program.Tensor) bool {
	return in.Rank() == 2 && (in.Name == maskInput || isLabels(in) && in.DType.IsInt())
}

// CanTrim reports whether cutting the padding off the end of some inputs leaves the loss as it is. Either a
// mask hides the padding from the model, or the model is causal and never looks ahead to it.
func CanTrim(inputs []program.Tensor, causal bool) bool {
	masked := slices.ContainsFunc(inputs, func(in program.Tensor) bool { return in.Name == maskInput && marksPadding(in) })
	unmarked := slices.ContainsFunc(inputs, func(in program.Tensor) bool { return isLabels(in) && !marksPadding(in) })
	return (masked || causal) && !unmarked
}

// Longest is the most positions that a sample of a step has before its padding, on any rank. Padding is
// where the attention mask is 0 and the label is [ir.IgnoreLabel]. Only inputs of the full length count.
func (l *Loader) Longest(step, full int) (longest int) {
	n, batch := l.set.samples, l.settings.GlobalBatch()
	first, shuffle := step%l.steps*batch, newPermutation(n, l.order.Seed, step/l.steps)
	for i := range l.set.feeds {
		f, padding := &l.set.feeds[i], int64(0)
		if !marksPadding(f.in) || f.in.Shape[1] != full {
			continue
		} else if isLabels(f.in) {
			padding = ir.IgnoreLabel
		}
		for place := first; place < min(first+batch, n); place++ {
			sample := place
			if l.order.Shuffle {
				sample = shuffle.at(place)
			}
			end := full
			for ; end > longest; end-- {
				if x, whole := f.whole(f.first(sample) + end - 1); !whole || x != padding {
					break
				}
			}
			longest = end
		}
	}
	return longest
}
