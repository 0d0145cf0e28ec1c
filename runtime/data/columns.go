package data

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
)

// This file chooses a table's labels and features.

func sameName(a, b string) bool {
	return strings.EqualFold(strings.Join(strings.Fields(a), " "), strings.Join(strings.Fields(b), " "))
}

func (t *table) name(column int) string { return row{cells: t.header}.cell(column) }

func (t *table) names(columns []int) (names []string) {
	for _, column := range columns {
		names = append(names, cmp.Or(t.name(column), strconv.Itoa(column+1)))
	}
	return names
}

// matches lists the columns with a name, or failing that, with the name in another case.
func (t *table) matches(name string) (columns []int) {
	for _, same := range []func(a, b string) bool{func(a, b string) bool { return a == b }, sameName} {
		for column, other := range t.header {
			if same(norm.NFC.String(name), other) {
				columns = append(columns, column)
			}
		}
		if columns != nil {
			break
		}
	}
	return columns
}

// find takes names, numbers from 1, "first" and "last".
func (t *table) find(names []string) (columns []int, err error) {
	for _, name := range names {
		n, _ := strconv.Atoi(name)
		switch matches, n := t.matches(name), cmp.Or(n, map[string]int{"first": 1, "last": t.width}[name]); {
		case len(matches) > 1:
			return nil, fmt.Errorf("columns %d and %d are both called %q; rename one, or give its number", matches[0]+1, matches[1]+1, name)
		case len(matches) == 1:
			columns = append(columns, matches[0])
		case 1 <= n && n <= t.width:
			columns = append(columns, n-1)
		case t.header == nil:
			return nil, fmt.Errorf("there is no column %q: the table has no header, so give a number from 1 to %d, or last", name, t.width)
		default:
			return nil, fmt.Errorf("there is no column %q; the table has %s", name, show.Names(t.header))
		}
	}
	return columns, nil
}

// labelNames is what a column of labels is usually called.
var labelNames = []string{"labels", "label", "target", "class", "y"}

// findLabel returns the column that is called as labels are, of those that have no other use.
func (t *table) findLabel(taken []int) ([]int, error) {
	var columns []int
	for _, name := range labelNames {
		if name != "y" || !t.hasCoordinates(columns != nil) {
			columns = append(columns, slices.DeleteFunc(t.matches(name), func(column int) bool { return slices.Contains(taken, column) })...)
		}
	}
	if len(columns) > 1 {
		return nil, fmt.Errorf("any of the columns %s may be the label; choose with %v", show.Names(t.names(columns)), option.Label)
	}
	if len(columns) == 1 && sameName(t.name(columns[0]), "class") { // it may as well be a passenger's or a pupil's
		t.warn("the label is the column %q; %v chooses another", t.name(columns[0]), option.Label)
	}
	return columns, nil
}

// hasCoordinates reports whether a column y may be one of a point's, and no label.
func (t *table) hasCoordinates(otherLabel bool) bool {
	x, y := t.matches("x"), t.matches("y")
	paired := len(x) == 1 && len(y) == 1 && y[0] == x[0]+1
	return t.matches("z") != nil || x != nil && otherLabel || paired && slices.ContainsFunc(t.header[y[0]+1:], func(name string) bool { return name != "" })
}

// findRecorded finds the columns that the model was trained on. One that had no name was recorded by its number.
func (t *table) findRecorded() ([]int, error) {
	names := t.options.Like.Columns
	columns, err := t.find(names)
	for i, column := range columns {
		if !sameName(names[i], t.names([]int{column})[0]) {
			err = fmt.Errorf("there is no column %q", names[i])
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%w; the model was trained on that column, so add it, or choose others with %v", err, option.Columns)
	}
	return columns, nil
}

func (t *table) chooseColumns() (err error) {
	o := t.options
	ignored, ignoreErr := t.find(o.Ignore)
	var labelErr, columnErr error
	t.labels, labelErr = t.find(o.Labels)
	if t.features, columnErr = t.find(o.Columns); o.Columns == nil && o.Like.Columns != nil && t.header != nil {
		t.features, columnErr = t.findRecorded()
		t.order.sorted = o.Like.Sorted
	}
	if err := cmp.Or(labelErr, columnErr, ignoreErr); err != nil {
		return err
	}
	if o.Labels == nil {
		if t.labels, err = t.findLabel(slices.Concat(ignored, t.features)); err != nil {
			return err
		}
	}
	if t.features != nil {
		return nil
	}
	first := t.firstSample()
	for column := range t.width {
		switch unnamed := noName.MatchString(t.name(column)); {
		case slices.Contains(t.labels, column) || slices.Contains(ignored, column):
		case unnamed && first.cell(column) == "" && t.holds(column, func(int) string { return "" }):
		case !unnamed || t.header == nil:
			t.features = append(t.features, column)
		case t.holds(column, strconv.Itoa) || t.holds(column, func(i int) string { return strconv.Itoa(i + 1) }):
			t.warn("column %d has no name and only counts the rows, so it is left out", column+1)
		case column >= len(t.header):
			return fmt.Errorf("line %d names %d columns, and line %d has %d; name them all. If R wrote the rows' names first, the name to add is the first",
				t.start-1, len(t.header), first.line, t.width)
		default:
			return fmt.Errorf("line %d gives column %d no name; name it, or if it is an index, add %v %s",
				t.start-1, column+1, option.IgnoreColumn, t.argument(column))
		}
	}
	t.orderFeatures()
	return nil
}

// argument is how an option names a column: by its number, unless that is another column's name.
func (t *table) argument(column int) string {
	if number := strconv.Itoa(column + 1); t.matches(number) == nil {
		return number
	}
	return strconv.Quote(t.name(column))
}

// noName matches an empty name, and what pandas calls a column that had one.
var noName = regexp.MustCompile(`^(Unnamed: \d+(\.\d+)?)?$`)

// holds reports whether a column has cell(i) for every sample i.
func (t *table) holds(column int, cell func(i int) string) bool {
	i := 0
	for r := range t.samples() {
		if r.cell(column) != cell(i) {
			return false
		}
		i++
	}
	return true
}
