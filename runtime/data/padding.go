package data

import (
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

const maskInput = "attention_mask"

// marksPadding reports whether an input says which positions of a sample are real.
func marksPadding(in program.Tensor) bool {
	return in.Rank() == 2 && (in.Name == maskInput || isLabels(in) && in.DType.IsInt())
}

// findPadToken looks for a token that fills out rows of several lengths, on the right or on the left.
// Text has runs too, of spaces or dashes, but few rows end in one, and those tokens are as common inside a row.
func findPadToken(tokens *array) (pad int64, found bool) {
	if tokens.shape.Size() == 0 {
		return 0, false
	}
	const enoughRows = 4096
	rows, length := min(tokens.shape[0], enoughRows), tokens.shape[1:].Size()
	for _, fromEnd := range []bool{true, false} {
		at := func(row, i int) int64 {
			if fromEnd {
				i = length - 1 - i
			}
			token, _ := tokens.whole(row*length + i)
			return token
		}
		runs, everywhere := map[int64][]int{}, map[int64]int{}
		for row := range rows {
			edge, run := at(row, 0), 0
			for i := range length {
				token := at(row, i)
				if everywhere[token]++; token == edge && run == i {
					run++
				}
			}
			if run < length {
				runs[edge] = append(runs[edge], run)
			}
		}
		for _, token := range slices.Sorted(maps.Keys(runs)) {
			inRuns, repeats := 0, 0
			for _, run := range runs[token] {
				inRuns, repeats = inRuns+run, repeats+min(run-1, 1)
			}
			// A pad token that also begins or ends a text may be elsewhere once in each row.
			elsewhere, varies := everywhere[token]-inRuns, slices.Min(runs[token]) < slices.Max(runs[token])
			if varies && repeats >= max(2, rows/4) && elsewhere <= min(rows, inRuns/2) {
				return token, true
			}
		}
	}
	return 0, false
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
	if rows := l.set.rows; rows != nil {
		for i := range l.size(step) {
			longest = max(longest, rows.Length(l.sample(step, i)))
		}
		return longest
	}
	for i := range l.set.feeds {
		f, padding := &l.set.feeds[i], int64(0)
		if !marksPadding(f.in) || f.in.Shape[1] != full {
			continue
		} else if isLabels(f.in) {
			padding = ir.IgnoreLabel
		}
		for index := range l.size(step) {
			sample, end := l.sample(step, index), full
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
