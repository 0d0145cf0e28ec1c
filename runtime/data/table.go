package data

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

// table is a CSV file's samples: some columns that together feed one input, and some that are labels.
type table struct {
	options          Options
	warn             func(format string, args ...any)
	header           []string // nil if there is none
	width            int
	features, labels []int // columns
	notation         notation

	lines      []int32 // of each sample
	x, y       []byte  // float64s
	classes    []string
	labelCells []string // until they are known to be numbers or names
	labelErr   error    // it does not matter to a program that takes no labels
}

// labelNames is what a column of labels is usually called, the likeliest first.
var labelNames = []string{"labels", "label", "target", "class", "y"}

func (s *Source) readTable(file []byte) (content, error) {
	text, err := newSheet(file)
	if err != nil {
		return nil, err
	}
	t, head := &table{options: s.options, warn: s.warn}, text.head()
	header, start := findHeader(head, func(cell string) bool {
		return !isNumber(cell) && slices.ContainsFunc(slices.Concat(s.options.Labels, labelNames), func(name string) bool { return sameName(name, cell) })
	})
	if start == 0 {
		return nil, errors.New("the table has no row of numbers; it needs one for each sample")
	}
	head = slices.DeleteFunc(head, func(r row) bool { return r.line < start })
	if t.width = usualWidth(head); header != nil {
		t.header, t.width = header.cells, max(len(header.cells), t.width)
		if countsColumns(*header) {
			s.warn("line %d counts 0, 1, 2 and so on, so it is taken for a header", header.line)
		}
	}
	if t.options.Classes == nil {
		t.options.Classes = s.options.Like.Classes
	}
	if err := t.chooseColumns(head); err != nil {
		return nil, err
	}
	t.findNotation(text, start)
	if err := t.readRows(text, start); err != nil {
		return nil, err
	}
	t.labelErr = t.readLabels()
	return t, nil
}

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
			return nil, fmt.Errorf("there is no column %q; the table has %s", name, some(t.header))
		}
	}
	return columns, nil
}

// rowNumbers matches the header that pandas and R leave over the numbers of the rows.
var rowNumbers = regexp.MustCompile(`^(Unnamed: \d+)?$`)

func (t *table) chooseColumns(head []row) error {
	o := t.options
	if i := slices.IndexFunc(labelNames, func(name string) bool { return t.matches(name) != nil }); i >= 0 && o.Labels == nil {
		o.Labels = labelNames[i : i+1]
	}
	ignored, ignoreErr := t.find(o.Ignore)
	var labelErr, columnErr error
	t.labels, labelErr = t.find(o.Labels)
	t.features, columnErr = t.find(o.Columns)
	if err := cmp.Or(labelErr, columnErr, ignoreErr); err != nil || t.features != nil {
		return err
	}
	if o.Like.Columns != nil && t.header != nil {
		if t.features, columnErr = t.find(o.Like.Columns); columnErr != nil {
			return fmt.Errorf("%w; the model was trained on that column, so add it, or choose others with --columns", columnErr)
		}
		return nil
	}
	for column := range t.width {
		blank := !slices.ContainsFunc(head, func(r row) bool { return r.cell(column) != "" })
		switch unnamed := rowNumbers.MatchString(t.name(column)); {
		case slices.Contains(t.labels, column) || slices.Contains(ignored, column) || unnamed && blank:
		case len(head) > 1 && !blank && !slices.ContainsFunc(head, func(r row) bool { return isNumber(r.cell(column)) }):
			t.warn("column %s has no numbers, so it is left out", some(t.names([]int{column})))
		case unnamed && column == 0 && t.header != nil:
			t.warn("the first column has no name, so it is taken for the numbers of the rows, and left out")
		default:
			t.features = append(t.features, column)
		}
	}
	return nil
}

// findNotation takes the decimal mark from the first number that can have only one.
func (t *table) findNotation(text sheet, start int) {
	if t.notation = (notation{t.options.Decimal, true}); t.notation.mark != 0 {
		return
	}
	columns := slices.Concat(t.features, t.labels)
	for r := range text.rows() {
		for _, column := range columns {
			if t.notation.mark = markOf(r.cell(column)); t.notation.mark != 0 && r.line >= start && !r.isComment() {
				return
			}
		}
	}
	if t.notation = (notation{mark: '.'}); text.delimiter == ';' {
		t.notation.mark = ','
	}
}

func (t *table) readRows(text sheet, start int) error {
	var footer []row // these are samples after all if one follows them
	for r := range text.rows() {
		switch {
		case r.err != nil:
			return r.err
		case r.line < start || r.isComment() || slices.Equal(r.cells, t.header):
		case t.lines == nil && r.count(isNumber) == 0: // such as units
			t.warn("line %d has no numbers, so it is left out", r.line)
		case isFooter(r, t.width) && !t.isClass(r.cell(0)):
			footer = append(footer, r)
		default:
			for _, sample := range append(footer, r) {
				if err := t.readRow(sample); err != nil {
					return err
				}
			}
			footer = nil
		}
	}
	for _, r := range footer {
		t.warn("line %d is left out, as a total or a remark: %.40q", r.line, strings.Join(r.cells, string(text.delimiter)))
	}
	return nil
}

// isClass is true of a word that only looks like that of a total.
func (t *table) isClass(cell string) bool {
	return cell != "" && (slices.Contains(t.options.Classes, cell) || slices.Contains(t.labelCells, cell))
}

func (t *table) readRow(r row) error {
	if len(r.cells) > t.width {
		return fmt.Errorf("line %d has %d cells, and the table has %d columns; quote any cell that holds the delimiter", r.line, len(r.cells), t.width)
	}
	for _, column := range t.features {
		x, err := t.notation.parse(r.cell(column))
		if errors.Is(err, errNotNumber) {
			err = fmt.Errorf("%w; correct it, or say what the column is with --label or --ignore-column", err)
		}
		if err != nil {
			return fmt.Errorf("%s: %.40q %w", t.place(r.line, column), r.cell(column), err)
		}
		t.x = le.AppendUint64(t.x, math.Float64bits(x))
	}
	for _, column := range t.labels {
		t.labelCells = append(t.labelCells, strings.Clone(r.cell(column)))
	}
	t.lines = append(t.lines, int32(r.line))
	return nil
}

func (t *table) place(line, column int) string {
	if name := t.name(column); name != "" {
		return fmt.Sprintf("line %d, column %.80q", line, name)
	}
	return fmt.Sprintf("line %d, column %d", line, column+1)
}

// placer names the elements of a matrix of some columns.
func (t *table) placer(columns []int) func(i int) string {
	return func(i int) string { return t.place(int(t.lines[i/len(columns)]), columns[i%len(columns)]) }
}

// readLabels takes a column with no numbers in it for the names of classes.
func (t *table) readLabels() error {
	cells, places := t.labelCells, map[string]int{}
	t.labelCells, t.classes = nil, t.options.Classes
	if t.classes == nil && len(t.labels) == 1 && !slices.ContainsFunc(cells, isNumber) {
		for _, cell := range cells {
			if !isMissing(cell) {
				places[cell] = 0
			}
		}
		t.classes = slices.Sorted(maps.Keys(places))
	}
	for i, name := range t.classes {
		places[norm.NFC.String(name)] = i
	}
	for i, cell := range cells {
		class, named := places[cell]
		y, err := float64(class), error(nil)
		switch {
		case named:
		case t.classes == nil || isMissing(cell):
			y, err = t.notation.parse(cell)
		default:
			err = fmt.Errorf("is none of the classes %s; correct it, or list them all with --classes", some(t.classes))
		}
		if err != nil {
			return fmt.Errorf("%s: %.40q %w", t.placer(t.labels)(i), cell, err)
		}
		t.y = le.AppendUint64(t.y, math.Float64bits(y))
	}
	return nil
}

func (t *table) shapes() map[string]ir.Shape {
	return map[string]ir.Shape{Unnamed: {len(t.lines), len(t.features)}}
}

func (t *table) feeds(inputs []program.Tensor) ([]feed, []string, error) {
	matrix := func(in program.Tensor, columns []int, values []byte) feed {
		data := newArray(element{kind: float, size: 8}, in.Shape.With(0, len(t.lines)), values)
		return feed{in: in, name: "the table", data: data, locate: t.placer(columns)}
	}
	at := slices.IndexFunc(inputs, func(in program.Tensor) bool { return isLabels(in) && (in.Default == "" || t.labels != nil) })
	others := slices.Clone(inputs)
	if at >= 0 {
		others = slices.Delete(others, at, at+1)
	}
	feeds, ok := feedOne(others, feed{})
	if !ok || len(others) == 0 {
		return nil, nil, fmt.Errorf("a table feeds one input and its labels, and this model needs %s; save those as .npz or safetensors", needs(inputs))
	}
	if at >= 0 {
		if err := t.checkLabels(inputs[at]); err != nil {
			return nil, nil, err
		}
	}
	for i, f := range feeds {
		if want := f.in.Shape[1:].Size(); want != len(t.features) {
			return nil, nil, fmt.Errorf("input %q takes %d numbers, and the table has %d columns for it: %s; choose them with --ignore-column, --columns or --label",
				f.in.Name, want, len(t.features), some(t.names(t.features)))
		} else if !f.constant {
			feeds[i] = matrix(f.in, t.features, t.x)
		}
	}
	if t.header != nil && t.options.Columns == nil && t.options.Like.Columns == nil && len(t.features) > 1 {
		t.warn("the model gets the columns in the file's order: %s", some(t.names(t.features)))
	}
	if at >= 0 {
		labels := matrix(inputs[at], t.labels, t.y)
		labels.advice = "; if the classes count from 1, list them with --classes 1,2,..."
		feeds = slices.Insert(feeds, at, labels)
	}
	return feeds, nil, nil
}

func (t *table) checkLabels(in program.Tensor) error {
	switch want := in.Shape[1:].Size(); {
	case t.labels == nil && t.header == nil:
		return errors.New("the table has no header to say which column is the label; add --label first, --label last, or its number")
	case t.labels == nil:
		return fmt.Errorf("no column is called %s; name the label with --label, from %s", strings.Join(labelNames, ", "), some(t.header))
	case len(t.labels) != want:
		return fmt.Errorf("the model needs %s, and the table has %d columns of labels; give --label once for each", needs([]program.Tensor{in}), len(t.labels))
	case t.labelErr != nil || t.classes == nil || t.options.Classes != nil:
		return t.labelErr
	case len(t.classes) != in.Limit: // another file would number them otherwise
		return fmt.Errorf("the labels name %d classes, %s, and the model has %d; list them all in order with --classes", len(t.classes), some(t.classes), in.Limit)
	}
	t.warn("the classes, from 0, are %s", some(t.classes))
	return nil
}
