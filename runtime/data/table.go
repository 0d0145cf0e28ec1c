package data

import (
	"errors"
	"fmt"
	"iter"
	"regexp"
	"slices"

	"golang.org/x/text/unicode/norm"

	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// table is a CSV file's samples: some columns that together feed one input, and some that are labels.
type table struct {
	options          Options
	warn             func(format string, args ...any)
	sheet            sheet
	header           []string // nil if there is none
	start            int      // the line on which the samples start
	width            int
	features, labels []int // columns
	order            featureOrder
	notation         notation

	count    int // of samples
	x, y     *matrix
	matrices []*matrix // those two, and any that they have replaced
	classes  []string
	classOf  map[string]int // for those that the options list
	labelErr error          // it does not matter to a program that takes no labels
}

func (s *Source) readTable(file []byte) (content, error) {
	sheet, err := newSheet(file)
	if err != nil {
		return nil, err
	}
	t := &table{options: s.options, warn: s.warn, sheet: sheet}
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
		return nil, errors.Join(err, t.close())
	}
	if t.options.IgnoreRows != nil {
		t.countIgnored()
	}
	return t, nil
}

func (t *table) newMatrix(e element, columns []int) (*matrix, error) {
	m, err := newMatrix(e, min(t.sheet.text.lines*len(columns), len(t.sheet.text.file))) // a cell takes at least a byte of text
	if err == nil {
		t.matrices = append(t.matrices, m)
	}
	return m, err
}

func (t *table) close() (err error) {
	for _, m := range t.matrices {
		err = errors.Join(err, m.free())
	}
	return err
}

// samples gives the rows that must be samples. It skips only what holds no data, and what the options name.
func (t *table) samples() iter.Seq[row] {
	return func(yield func(row) bool) {
		// A sample may equal a header of numbers.
		wordy := slices.ContainsFunc(t.header, func(name string) bool { return !isNumber(name) })
		for r := range t.sheet.rows() {
			skip := r.line < t.start || r.isComment() || wordy && slices.Equal(r.cells, t.header) || t.ignores(r)
			if (!skip || r.err != nil) && !yield(r) {
				return
			}
		}
	}
}

func (t *table) firstSample() row {
	first, _ := firstRow(t.samples(), func(row) bool { return true })
	return first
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
	if t.notation = (notation{mark: '.'}); t.sheet.delimiter == ';' {
		t.notation.mark = ','
	}
}

// The words with which a row sums up the others. Some may also be a sample's name or class.
var (
	totalWord   = regexp.MustCompile(`(?i)^(grand |sub-?)?totals?:?$`)
	summaryWord = regexp.MustCompile(`(?i)^(grand |sub-?)?(totals?|sum|summe|gesamt|average|avg|mean)\b`)
)

// readRows stores the cells as float32, which is what nearly every model takes.
func (t *table) readRows() error {
	labels, err := t.newLabelReader()
	if err != nil {
		return err
	}
	if t.x, err = t.newMatrix(f32, t.features); err != nil {
		return err
	}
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
				seen[cell], summary = true, fmt.Errorf("line %d may sum up the rows above it; if so, add %v %q, or if that is a class, list them all with %v",
					r.line, option.IgnoreRow, cell, option.Classes)
			default:
				seen[cell], summary = true, fmt.Errorf("line %d may sum up the rows above it; if so, add %v %q, or if it is a sample, rename that cell",
					r.line, option.IgnoreRow, cell)
				if totalWord.MatchString(cell) {
					return summary
				}
			}
		}
		if err := t.readRow(r); err != nil {
			return t.explain(r, err)
		}
		labels.read(r)
		t.count++
	}
	if t.count == 0 {
		return errNoSamples
	}
	labels.finish()
	return summary
}

var errNoSamples = errors.New("the table has no row of numbers; it needs one for each sample")

// explain gives the option that leaves out a row which could not be read, if it may be no sample at all.
func (t *table) explain(r row, err error) error {
	if t.header == nil && r.filled() == t.width && r.count(isValue) == 0 {
		return fmt.Errorf("line %d has no numbers; if it is the header, add %v %d", r.line, option.Header, r.line)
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
	return fmt.Errorf("line %d is not a whole sample; if it is a total, units or a remark, add %v %q (%w)", r.line, option.IgnoreRow, r.cells[at], err)
}

// countIgnored tells the user how many rows the options leave out, since a word may be in more than they meant.
func (t *table) countIgnored() {
	n := 0
	for r := range t.sheet.rows() {
		if t.ignores(r) {
			n++
		}
	}
	t.warn("%v leaves out %d of the rows, and %d samples remain", option.IgnoreRow, n, t.count)
}

func (t *table) readRow(r row) error {
	if len(r.cells) > t.width {
		return fmt.Errorf("line %d has %d cells, and the table has %d columns; quote any cell that holds the delimiter", r.line, len(r.cells), t.width)
	}
	return t.x.addRow(r, t.features, t.feature)
}

func (t *table) feature(r row, column int) (float64, error) {
	x, err := t.notation.parse(r.cell(column))
	switch {
	case err == nil:
		return x, nil
	case errors.Is(err, errNotNumber):
		err = fmt.Errorf("%w; correct it, or say what the column is with %v or %v", err, option.Label, option.IgnoreColumn)
	case errors.Is(err, errMissing):
		err = fmt.Errorf("%w, or leave out the column with %v", err, option.IgnoreColumn)
	}
	return 0, fmt.Errorf("%s: %.40q %w", t.position(r.line, column), r.cell(column), err)
}

func (t *table) position(line, column int) string {
	if name := t.name(column); name != "" {
		return fmt.Sprintf("line %d, column %.80q", line, name)
	}
	return fmt.Sprintf("line %d, column %d", line, column+1)
}

// lineOf finds a sample again, which only an error needs.
func (t *table) lineOf(sample int) int {
	r, _ := firstRow(t.samples(), func(row) bool {
		sample--
		return sample < 0
	})
	return r.line
}

// feed gives an input some columns. If rounding them to float32 lost what the input needs, it reads them again.
func (t *table) feed(in program.Tensor, stored **matrix, columns []int, parse cellParser) (feed, error) {
	m := *stored
	if storage := m.storageFor(in.DType); storage != m.element || m.mapping == nil { // an earlier attempt may have freed it, and failed
		exact, err := t.reread(m, storage, columns, parse)
		if err != nil {
			return feed{}, err
		}
		m, *stored = exact, exact
	}
	m.bound = true
	locate := func(i int) string { return t.position(t.lineOf(i/len(columns)), columns[i%len(columns)]) }
	return feed{in: in, name: "the table", data: newArray(m.element, in.Shape.With(0, t.count), m.values), locate: locate}, nil
}

func (t *table) reread(old *matrix, storage element, columns []int, parse cellParser) (*matrix, error) {
	m, err := t.newMatrix(storage, columns)
	if err == nil && !old.bound {
		err = old.free()
	}
	if err != nil {
		return nil, err
	}
	for r := range t.samples() {
		if err := m.addRow(r, columns, parse); err != nil {
			return nil, err
		}
	}
	if len(m.values) != t.count*len(columns)*storage.size {
		return nil, fmt.Errorf("it %w", mapfile.ErrChanged)
	}
	return m, nil
}

func (t *table) shapes() map[string]ir.Shape {
	return map[string]ir.Shape{Unnamed: {t.count, len(t.features)}}
}

func (t *table) feeds(inputs []program.Tensor) (_ []feed, _ []string, err error) {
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
			return nil, nil, fmt.Errorf("input %q takes %d numbers, and the table has %d columns for it: %s; choose them with %v, %v or %v",
				f.in.Name, want, len(t.features), show.Names(t.names(t.features)), option.IgnoreColumn, option.Columns, option.Label)
		} else if f.constant {
			continue
		}
		if feeds[i], err = t.feed(f.in, &t.x, t.features, t.feature); err != nil {
			return nil, nil, err
		}
	}
	if err := t.checkOrder(feeds[slices.IndexFunc(feeds, func(f feed) bool { return !f.constant })].in); err != nil {
		return nil, nil, err
	}
	if at >= 0 {
		labels, err := t.feed(inputs[at], &t.y, t.labels, t.label)
		if err != nil {
			return nil, nil, err
		}
		labels.advice = fmt.Sprintf("; if the classes count from 1, list them with %v 1,2,...", option.Classes)
		feeds = slices.Insert(feeds, at, labels)
	}
	return feeds, nil, nil
}

// classesShown is enough for the digits. A message may be all that tells a user how the classes are numbered.
const classesShown = 10

func (t *table) checkLabels(in program.Tensor) error {
	switch want := in.Shape[1:].Size(); {
	case t.labels == nil && t.header == nil:
		return fmt.Errorf("the table has no header to say which column is the label; add %v first, %v last, or its number", option.Label, option.Label)
	case t.labels == nil:
		return fmt.Errorf("no column is plainly the label; name it with %v, from %s", option.Label, show.Names(t.header))
	case len(t.labels) != want:
		return fmt.Errorf("the model needs %s, and the table has %d columns of labels; give %v once for each",
			needs([]program.Tensor{in}), len(t.labels), option.Label)
	case t.labelErr != nil || t.classes == nil || t.options.Classes != nil:
		return t.labelErr
	case len(t.classes) != in.Limit: // another file would number them otherwise
		return fmt.Errorf("the labels name %d classes, %s, and the model has %d; list them all in order with %v",
			len(t.classes), show.FirstNames(t.classes, classesShown), in.Limit, option.Classes)
	}
	t.warn("the classes, from 0, are %s", show.FirstNames(t.classes, classesShown))
	return nil
}
