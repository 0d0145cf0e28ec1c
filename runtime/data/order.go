package data

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/show"
)

// A model knows its features only by their positions, and a file's order of columns is an accident. So the
// order follows from the names: numbered ones, as pixel0 to pixel63, have an evident order, and any others are
// sorted. That suits only a model that has learnt no order yet and gives no meaning to a position.

// ColumnOrder is the order in which a table's columns feed a model.
type ColumnOrder string

// The orders.
const (
	InFile ColumnOrder = "file"
	ByName ColumnOrder = "name" // without regard to case, and with numbers by their values
)

// featureOrder is how a table's features came by their order.
type featureOrder struct {
	sorted bool // by names that imply no order
	moved  bool // so that it is not the file's
}

// sortKey is a name, cut into its numbers and the text around them.
type sortKey struct {
	words   []string // one more than the numbers
	numbers []float64
}

var numberInName = regexp.MustCompile(`(^-)?\d+(\.\d+)?`)

func keyOf(name string) sortKey {
	name = strings.ToLower(strings.Join(strings.Fields(name), " "))
	var k sortKey
	end := 0
	for _, at := range numberInName.FindAllStringIndex(name, -1) {
		x, _ := strconv.ParseFloat(name[at[0]:at[1]], 64) // an overflow gives infinity
		k.words, k.numbers, end = append(k.words, name[end:at[0]]), append(k.numbers, x), at[1]
	}
	k.words = append(k.words, name[end:])
	return k
}

func (a sortKey) compare(b sortKey) int {
	for i := range min(len(a.numbers), len(b.numbers)) {
		if c := cmp.Or(cmp.Compare(a.words[i], b.words[i]), cmp.Compare(a.numbers[i], b.numbers[i])); c != 0 {
			return c
		}
	}
	return cmp.Or(slices.Compare(a.words, b.words), cmp.Compare(len(a.numbers), len(b.numbers)))
}

// countsBack matches the text before a number that may count backwards in time, as in t-3 and lag_3.
var countsBack = regexp.MustCompile(`(\bt|_t) ?- ?$|lag[-_ ]?$`)

// isSeries reports whether sorted names differ only in their numbers, or are a run of letters.
func isSeries(keys []sortKey) bool {
	numbered, lettered := !slices.ContainsFunc(keys[0].words, countsBack.MatchString), true
	for i, k := range keys[1:] {
		last := keys[i]
		numbered = numbered && slices.Equal(k.words, last.words) && k.compare(last) != 0
		lettered = lettered && k.numbers == nil && len(k.words[0]) == 1 && len(last.words[0]) == 1 && k.words[0][0] == last.words[0][0]+1
	}
	return numbered || lettered
}

// isUneven reports whether sorted names with one number each go by unequal steps. Those of pm1, pm10 and pm25 are not indices.
func isUneven(keys []sortKey) bool {
	if slices.ContainsFunc(keys, func(k sortKey) bool { return len(k.numbers) != 1 }) {
		return false
	}
	step := keys[1].numbers[0] - keys[0].numbers[0]
	for i, k := range keys[1:] {
		if math.Abs(k.numbers[0]-keys[i].numbers[0]-step) > step/100 {
			return true
		}
	}
	return false
}

// isTransposed reports whether names such as x0_y0, x1_y0 go through a grid with the first number varying fastest.
func isTransposed(keys []sortKey) bool {
	return len(keys[0].numbers) > 1 && !slices.IsSortedFunc(keys, sortKey.compare) && slices.IsSortedFunc(keys, func(a, b sortKey) int {
		for i := len(a.numbers) - 1; i > 0; i-- {
			if c := cmp.Compare(a.numbers[i], b.numbers[i]); c != 0 {
				return c
			}
		}
		return cmp.Compare(a.numbers[0], b.numbers[0])
	})
}

func (t *table) orderFeatures() {
	if t.header == nil || t.options.ColumnOrder == InFile || len(t.features) < 2 {
		return
	}
	keys := make([]sortKey, t.width)
	for _, column := range t.features {
		keys[column] = keyOf(t.name(column))
	}
	inOrder := func() (listed []sortKey) {
		for _, column := range t.features {
			listed = append(listed, keys[column])
		}
		return listed
	}
	inFile := inOrder()
	slices.SortStableFunc(t.features, func(a, b int) int { return cmp.Or(keys[a].compare(keys[b]), cmp.Compare(t.name(a), t.name(b))) })
	moved := !slices.IsSorted(t.features)
	t.order = featureOrder{sorted: !isSeries(inOrder()) || isTransposed(inFile) || moved && isUneven(inOrder()), moved: moved}
}

// checkOrder refuses an order that may not be the one which an input expects.
func (t *table) checkOrder(in program.Tensor) error {
	o, names := t.options, t.names(t.features)
	switch {
	case o.ColumnOrder != "" && o.ColumnOrder != InFile && o.ColumnOrder != ByName:
		return fmt.Errorf("there is no order of columns %q; use %s or %s", o.ColumnOrder, InFile, ByName)
	case o.Columns != nil || o.ColumnOrder == InFile || o.Like.Columns != nil && t.header != nil:
		return nil
	case t.header == nil && o.Like.Sorted:
		return fmt.Errorf("the table has no header, and the model takes the columns %s; add a header, or if the columns are in that order, add %v file",
			show.Names(o.Like.Columns), option.ColumnOrder)
	}
	for i := 1; i < len(names); i++ {
		if names[i-1] == names[i] {
			return fmt.Errorf("columns %d and %d are both called %q; rename one, or add %v file", t.features[i-1]+1, t.features[i]+1, names[i], option.ColumnOrder)
		}
	}
	fix := fmt.Sprintf("add %v file if that is the file's, %v name if it is by name, as dscc train's is by default, or list the columns with %v",
		option.ColumnOrder, option.ColumnOrder, option.Columns)
	switch {
	case !t.order.moved:
		return nil
	case !t.order.sorted || o.ColumnOrder == ByName:
	case !o.Untrained:
		return fmt.Errorf("neither the names %s nor the weights say in which order the model learnt the columns; %s", show.Names(t.names(slices.Sorted(slices.Values(t.features)))), fix)
	case in.Rank() > 2 || !in.DType.IsFloat():
		return fmt.Errorf("input %q needs its numbers in a certain order, and the names %s imply none; %s", in.Name, show.Names(t.names(slices.Sorted(slices.Values(t.features)))), fix)
	}
	t.warn("the model gets the columns in the order of their names, %s, and not in the file's, which %v file keeps", show.Names(names), option.ColumnOrder)
	return nil
}

// FileOrder is nil unless s is a table whose columns were sorted only because [Options.Untrained] allowed it.
// It then gives, for each feature in the file's order, the position at which the model gets it.
func (s *Source) FileOrder() (positions []int) {
	t, ok := s.content.(*table)
	if !ok || !t.order.sorted || !t.order.moved || s.options.ColumnOrder != "" {
		return nil
	}
	for position := range t.features {
		positions = append(positions, position)
	}
	slices.SortFunc(positions, func(a, b int) int { return cmp.Compare(t.features[a], t.features[b]) })
	return positions
}
