package corpus

import (
	"cmp"
	"slices"
)

// packWindow is the samples that are packed at a time. More would fill the rows no better.
const packWindow = 4096

// pack puts samples into rows of a capacity, by best-fit decreasing: from the longest down, each goes into the fullest
// row that has room. It returns them row by row, with where each row starts. A row has its samples in the file's order,
// and the rows have the order of their first samples.
func pack(samples []int32, length func(int32) int, capacity int) (packed, starts []int32) {
	type bin struct{ room, row int }
	for window := range slices.Chunk(samples, packWindow) {
		var rows [][]int32
		var bins []bin // by room
		fits := func(room int) int {
			at, _ := slices.BinarySearchFunc(bins, room, func(b bin, room int) int { return cmp.Compare(b.room, room) })
			return at
		}
		for _, sample := range slices.SortedStableFunc(slices.Values(window), func(a, b int32) int { return cmp.Compare(length(b), length(a)) }) {
			best := bin{capacity, len(rows)}
			if at := fits(length(sample)); at < len(bins) {
				best = bins[at]
				bins = slices.Delete(bins, at, at+1)
			} else {
				rows = append(rows, nil)
			}
			rows[best.row], best.room = append(rows[best.row], sample), best.room-length(sample)
			bins = slices.Insert(bins, fits(best.room), best)
		}
		for _, row := range rows {
			slices.Sort(row)
		}
		slices.SortFunc(rows, slices.Compare)
		for _, row := range rows {
			starts, packed = append(starts, int32(len(packed))), append(packed, row...)
		}
	}
	return packed, append(starts, int32(len(packed)))
}
