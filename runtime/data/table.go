package data

import (
	"errors"
	"fmt"
	"iter"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// table is a CSV file's samples: some columns that together feed one input, and some that are labels.
type table struct {
	options          Options
	warn             func(format string, args ...any)
	text             sheet    // until it has been read
	header           []string // nil if there is none
	start            int      // the line on which the samples start
	width            int
	features, labels []int // columns
	order            featureOrder
	notation         notation

	lines      []int32 // of each sample
	x, y       []byte  // float64s
	classes    []string
	labelCells []string // until they are known to be numbers or names
	labelErr   error    // it does not matter to a program that takes no labels
}

func (s *Source) readTable(file []byte) (content, error) {
	text, err := newSheet(file)
	if err != nil {
		return nil, err
	}
	t := &table{options: s.options, warn: s.warn, text: text}
	if t.options.Classes == nil {
		t.options.Classes = s.options.Like.Classes
	}
	if err := t.findHeader(); err != nil {
		return nil, err
	}
	if err := t.chooseColumns(); err != nil {
		return nil, err
	}
	t.findNotation()
	if err := t.readRows(); err != nil {
		return nil, err
	}
	if t.options.IgnoreRows != nil {
		t.countIgnored()
	}
	t.labelErr, t.text = t.readLabels(), sheet{}
	return t, nil
}

// samples gives the rows that must be samples. It skips only what holds no data, and what the options name.
func (t *table) samples() iter.Seq[row] {
	return func(yield func(row) bool) {
		// A sample may equal a header of numbers.
		wordy := slices.ContainsFunc(t.header, func(name string) bool { return !isNumber(name) })
		for r := range t.text.rows() {
			skip := r.line < t.start || r.isComment() || wordy && slices.Equal(r.cells, t.header) || t.ignores(r)
			if (!skip || r.err != nil) && !yield(r) {
				return
			}
		}
	}
}

func (t *table) ignores(r row) bool {
	return slices.ContainsFunc(t.options.IgnoreRows, func(text string) bool { return slices.Contains(r.cells, norm.NFC.String(text)) })
}

// findNotation takes the decimal mark from the first number that can have only one.
func (t *table) findNotation() {
	if t.notation = (notation{t.options.Decimal, true}); t.notation.mark != 0 {
		return
	}
	columns := slices.Concat(t.features, t.labels)
	for r := range t.samples() {
		for _, column := range columns {
			if t.notation.mark = markOf(r.cell(column)); t.notation.mark != 0 {
				return
			}
		}
	}
	if t.notation = (notation{mark: '.'}); t.text.delimiter == ';' {
		t.notation.mark = ','
	}
}

// The words with which a row sums up the others. Some may also be a sample's name or class.
var (
	totalWord   = regexp.MustCompile(`(?i)^(grand |sub-?)?totals?:?$`)
	summaryWord = regexp.MustCompile(`(?i)^(grand |sub-?)?(totals?|sum|summe|gesamt|average|avg|mean)\b`)
)

func (t *table) readRows() error {
	var others []int
	fed := make([]bool, t.width)
	for _, column := range t.features {
		fed[column] = true
	}
	for column := range t.width {
		if !fed[column] {
			others = append(others, column)
		}
	}
	var summary error // of the last row. Its numbers would read as a sample's.
	seen := map[string]bool{}
	for r := range t.samples() {
		if r.err != nil {
			return r.err
		}
		summary = nil
		for _, column := range others {
			switch cell := r.cell(column); {
			case !summaryWord.MatchString(cell) || seen[cell] || slices.Contains(t.options.Classes, cell):
			case slices.Contains(t.labels, column):
				seen[cell], summary = true, fmt.Errorf("line %d may sum up the rows above it; if so, add --ignore-row %q, or if that is a class, list them all with --classes", r.line, cell)
			default:
				seen[cell], summary = true, fmt.Errorf("line %d may sum up the rows above it; if so, add --ignore-row %q, or if it is a sample, rename that cell", r.line, cell)
				if totalWord.MatchString(cell) {
					return summary
				}
			}
		}
		if err := t.readRow(r); err != nil {
			return t.explain(r, err)
		}
	}
	if t.lines == nil {
		return errNoSamples
	}
	return summary
}

var errNoSamples = errors.New("the table has no row of numbers; it needs one for each sample")

// explain gives the option that leaves out a row which could not be read, if it may be no sample at all.
func (t *table) explain(r row, err error) error {
	if t.header == nil && r.filled() == t.width && r.count(isValue) == 0 {
		return fmt.Errorf("line %d has no numbers; if it is the header, add --header %[1]d", r.line)
	}
	if t.header != nil && slices.Equal(slices.Sorted(slices.Values(r.cells)), slices.Sorted(slices.Values(t.header))) {
		return fmt.Errorf("line %d names the columns again, in another order than line %d; give all parts of the table the same order", r.line, t.start-1)
	}
	at := slices.IndexFunc(r.cells, summaryWord.MatchString)
	if at < 0 && (r.count(isNumber) == 0 || 2*r.filled() <= t.width) {
		at = slices.IndexFunc(r.cells, func(cell string) bool { return cell != "" && !isValue(cell) })
	}
	if at < 0 {
		return err
	}
	for other := range t.samples() {
		if slices.Contains(other.cells, r.cells[at]) && other.count(isNumber) > r.count(isNumber) {
			return err // the word is a class, and the option would leave out samples
		}
	}
	return fmt.Errorf("line %d is not a whole sample; if it is a total, units or a remark, add --ignore-row %q (%w)", r.line, r.cells[at], err)
}

// countIgnored tells the user how many rows the options leave out, since a word may be in more than they meant.
func (t *table) countIgnored() {
	n := 0
	for r := range t.text.rows() {
		if t.ignores(r) {
			n++
		}
	}
	t.warn("--ignore-row leaves out %d of the rows, and %d samples remain", n, len(t.lines))
}

func (t *table) readRow(r row) error {
	if len(r.cells) > t.width {
		return fmt.Errorf("line %d has %d cells, and the table has %d columns; quote any cell that holds the delimiter", r.line, len(r.cells), t.width)
	}
	for _, column := range t.features {
		x, err := t.notation.parse(r.cell(column))
		if errors.Is(err, errNotNumber) {
			err = fmt.Errorf("%w; correct it, or say what the column is with --label or --ignore-column", err)
		} else if errors.Is(err, errMissing) {
			err = fmt.Errorf("%w, or leave out the column with --ignore-column", err)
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
	if !ok || len(others) == 0 || impliesMask(feeds) {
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
	if err := t.checkOrder(feeds[slices.IndexFunc(feeds, func(f feed) bool { return !f.constant })].in); err != nil {
		return nil, nil, err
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
		return fmt.Errorf("no column is plainly the label; name it with --label, from %s", some(t.header))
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
