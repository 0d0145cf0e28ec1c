package data

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/dscc-dev/dscc/internal/corpus"
	"github.com/dscc-dev/dscc/internal/option"
)

// This file finds a table's header. The rows above it are titles, and every row below it must be a sample.

// NoHeader is the [Options.Header] of a table that has none.
const NoHeader = corpus.NoHeader

func (t *table) findHeader() error {
	header, err := t.chooseHeader()
	if err != nil {
		return err
	}
	if header != nil {
		t.header, t.start = header.cells, header.line+1
	} else {
		width := usualWidth(t.head)
		if first, ok := firstRow(t.head, func(r row) bool { return !t.isTitle(r, width) }); ok {
			t.start = first.line
		}
	}
	if t.width = max(len(t.header), usualWidth(headOf(t.samples()))); t.width == 0 {
		return errNoSamples
	}
	return nil
}

// head iterates over the first rows, but for those that the options leave out.
func (t *table) head(yield func(row) bool) {
	for r := range headOf(t.sheet.rows()) {
		if !t.ignores(r) && !yield(r) {
			return
		}
	}
}

// isTitle reports whether a row above a table with no header cannot be a sample, not even one with gaps.
func (t *table) isTitle(r row, width int) bool {
	sentence := t.sheet.delimiter == ' ' && !isValue(r.cell(0)) && 2*r.count(isValue) < len(r.cells) && len(r.cells) != width
	return r.isComment() || r.count(isValue) == 0 || sentence
}

func (t *table) chooseHeader() (*row, error) {
	switch line := t.options.Header; {
	case line == NoHeader:
		return nil, nil
	case line > 0:
		if r, ok := firstRow(t.sheet.rows(), func(r row) bool { return r.line == line }); ok {
			return t.uncomment(r), nil
		}
		return nil, fmt.Errorf("no row starts on line %d; give %v the line that names the columns", line, option.Header)
	}
	width, usual := usualWidth(t.head), 0
	for r := range t.head {
		usual = max(usual, r.count(isNumber))
	}
	// A title is narrow and a header is words. A sample with a gap or a mistake is still mostly numbers.
	first, ok := firstRow(t.head, func(r row) bool {
		return !r.isComment() && 2*r.count(isValue) > usual && (r.filled() > 2 || r.filled() == width || r.count(isValue) == r.filled())
	})
	if !ok {
		return nil, errNoSamples
	}
	var above []row
	for r := range t.head {
		if r.line == first.line {
			break
		}
		above = append(above, r.clone())
	}
	for _, r := range slices.Backward(above) {
		if header := t.uncomment(r); header.count(t.isKnownName) > 0 && 2*header.filled() > width {
			return header, nil
		}
	}
	if t.namesByNumbers(first) {
		return &first, nil
	}
	// Spaces cut any comment into cells, so only a known name makes one the header.
	isWide := func(r row) bool {
		return len(t.uncomment(r).cells) >= width && r.filled() >= width-1 && (!r.isComment() || t.sheet.delimiter != ' ')
	}
	for i, r := range slices.Backward(above) {
		switch {
		case !isWide(r):
		case r.count(isValue) > 0:
			return nil, headerOrSample(r)
		case i > 0 && above[i-1].line == r.line-1 && isWide(above[i-1]) && above[i-1].filled() == width && !above[i-1].isComment() && t.sheet.delimiter != ' ':
			return nil, fmt.Errorf("line %d or line %d may be the header; choose with %v LINE", r.line-1, r.line, option.Header)
		default:
			return t.uncomment(r), nil
		}
	}
	if countsColumns(first) {
		return nil, headerOrSample(first)
	}
	return nil, nil
}

func headerOrSample(r row) error {
	return fmt.Errorf("line %d may be the header or a sample; add %v %d, or %v none", r.line, option.Header, r.line, option.Header)
}

// isKnownName reports whether a cell is a word that the options, the weights or convention give to a column.
func (t *table) isKnownName(cell string) bool {
	o := t.options
	first := func(names []string) []string { return names[:min(len(names), 1)] } // there may be thousands
	return !isNumber(cell) && slices.ContainsFunc(slices.Concat(labelNames, o.Labels, first(o.Columns), first(o.Like.Columns)),
		func(name string) bool { return sameName(name, cell) })
}

// namesByNumbers reports whether a row that is mostly numbers is a header all the same, as 2023,2024,label is.
// So is pandas' 0,1,2, if another of its cells is blank or a word over numbers. A word that comes again below
// is a class, and so may "y" be, for yes.
func (t *table) namesByNumbers(r row) bool {
	counts := countsColumns(r)
	next, _ := firstRow(t.head, func(other row) bool { return other.line > r.line })
	for column, cell := range r.cells {
		if isValue(cell) || !counts && !t.isKnownName(cell) {
			continue
		}
		if !isNumber(next.cell(column)) && (!t.isKnownName(cell) || sameName(cell, "y")) {
			continue
		}
		repeats := func(other row) bool {
			return other.line > r.line && other.cell(column) == cell && !slices.Equal(other.cells, r.cells)
		}
		if _, recurs := firstRow(t.head, repeats); !recurs {
			return true
		}
	}
	return false
}

// countsColumns reports whether a row's numbers are 0, 1, 2 and so on, as pandas names columns that have no names.
func countsColumns(r row) bool {
	n := 0
	for _, cell := range r.cells {
		if cell == strconv.Itoa(n) {
			n++
		} else if isNumber(cell) {
			return false
		}
	}
	return n >= 3
}

// uncomment reads a comment as numpy.savetxt writes a header.
func (t *table) uncomment(r row) *row {
	if r.isComment() {
		r = r.clone()
		if r.cells[0] = strings.TrimLeft(r.cells[0], "# "); r.cells[0] == "" && t.sheet.delimiter == ' ' {
			r.cells = r.cells[1:]
		}
	}
	return &r
}
