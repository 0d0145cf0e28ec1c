package data

import (
	"bufio"
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"iter"
	"math"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// This file cuts a CSV file into rows and cells.

const (
	maxTableBytes = 2 << 30
	headRows      = 64 // the rows that settle the layout
	delimiters    = ",;\t| "
)

// sheet is the text of a CSV file.
type sheet struct {
	text      tableText
	delimiter rune
}

// row is a record that is not blank, with its cells trimmed and none empty at its end. An iterator over rows
// reuses their slice of cells.
type row struct {
	line  int
	cells []string
	err   error
}

func (r row) cell(column int) string {
	if column < len(r.cells) {
		return r.cells[column]
	}
	return ""
}

func (r row) clone() row {
	r.cells = slices.Clone(r.cells)
	return r
}

func (r row) count(is func(cell string) bool) (n int) {
	for _, cell := range r.cells {
		if is(cell) {
			n++
		}
	}
	return n
}

func (r row) filled() int { return r.count(func(cell string) bool { return cell != "" }) }

func (r row) isComment() bool {
	return strings.HasPrefix(r.cell(0), "#") && !isValue(r.cell(0)) && r.count(isNumber) == 0
}

var errNotText = errors.New("this is not text; save the table as CSV in UTF-8")

// excelHint is the line with which a file may name its delimiter.
var excelHint = regexp.MustCompile(`^"?(?i:sep)=(.)"?[,;\t]*\r?\n`)

func newSheet(file []byte) (sheet, error) {
	if len(file) > maxTableBytes {
		return sheet{}, fmt.Errorf("it has %d bytes, over the limit of %d for a table, which is read into memory; save it as .npz or safetensors", len(file), maxTableBytes)
	}
	text := scanText(file)
	if text.binary {
		return sheet{}, errNotText
	}
	var start bytes.Buffer
	if hint := excelHint.FindReaderSubmatchIndex(bufio.NewReader(io.TeeReader(text.open(), &start))); hint != nil {
		if delimiter := rune(start.Bytes()[hint[2]]); strings.ContainsRune(",;\t|: ", delimiter) {
			text.start = hint[1] - 1 // its line end stays, so that lines keep their numbers
			return sheet{text, delimiter}, nil
		}
	}
	best, most := sheet{text, ','}, 0
	for _, delimiter := range delimiters {
		s := sheet{text, delimiter}
		if score := s.score(); score > most {
			best, most = s, score
		}
	}
	return best, nil
}

// score is high for the right delimiter: it cuts most rows into the same number of cells, which are numbers.
func (s sheet) score() (score int) {
	// With the wrong delimiter, a quote may never close, and would take the whole file into one cell.
	head := headOf(s.rowsUpTo(int64(s.text.longestLine) + window))
	width := usualWidth(head)
	if width <= 1 {
		return 0
	}
	for r := range head {
		if numbers := r.count(isNumber); len(r.cells) == width && numbers > 0 {
			score += width + numbers
			score -= 2 * width * r.count(func(cell string) bool { return strings.ContainsAny(cell, ";\t|") })
		}
	}
	return score
}

func usualWidth(rows iter.Seq[row]) (width int) {
	counts := map[int]int{}
	for r := range rows {
		if n := len(r.cells); slices.ContainsFunc(r.cells, isNumber) {
			if counts[n]++; counts[n] > counts[width] || counts[n] == counts[width] && n > width {
				width = n
			}
		}
	}
	return width
}

// headOf gives the first rows. They are read again for each use, since they may be most of a wide table.
func headOf(rows iter.Seq[row]) iter.Seq[row] {
	return func(yield func(row) bool) {
		n := 0
		for r := range rows {
			if n++; !yield(r) || n == headRows {
				return
			}
		}
	}
}

func firstRow(rows iter.Seq[row], is func(row) bool) (row, bool) {
	for r := range rows {
		if is(r) {
			return r, true
		}
	}
	return row{}, false
}

func (s sheet) reader(text io.Reader) *csv.Reader {
	reader := csv.NewReader(text)
	reader.Comma, reader.FieldsPerRecord, reader.TrimLeadingSpace = s.delimiter, -1, s.delimiter != '\t'
	return reader
}

func (s sheet) rows() iter.Seq[row] { return s.rowsUpTo(math.MaxInt64) }

// rowsUpTo stops at a record of so many bytes.
func (s sheet) rowsUpTo(limit int64) iter.Seq[row] {
	return func(yield func(row) bool) {
		var ahead bytes.Buffer // the text from the next record on, as far as it has been read
		text := &io.LimitedReader{R: io.TeeReader(s.text.open(), &ahead)}
		reader := s.reader(text)
		reader.LazyQuotes, reader.ReuseRecord = true, true
		for {
			start := reader.InputOffset()
			text.N = limit
			cells, err := reader.Read()
			if text.N == 0 || errors.Is(err, io.EOF) {
				return
			} else if err != nil {
				yield(row{err: err})
				return
			}
			line, _ := reader.FieldPos(0)
			if record := ahead.Next(int(reader.InputOffset() - start)); bytes.IndexByte(record, 0) >= 0 {
				err = errNotText
			} else if s.hasOpenQuote(record, cells) {
				err = fmt.Errorf("line %d opens a quote and does not close it; close or remove it", line)
			}
			for i := range cells {
				cells[i] = cleanCell(cells[i])
			}
			for len(cells) > 0 && cells[len(cells)-1] == "" {
				cells = cells[:len(cells)-1]
			}
			if len(cells) > 0 && !yield(row{line, cells, err}) {
				return
			}
		}
	}
}

// hasOpenQuote reports whether a stray quote has taken the rows after it into one cell. Any other is harmless.
func (s sheet) hasOpenQuote(record []byte, cells []string) bool {
	if bytes.IndexByte(record, '"') < 0 || !slices.ContainsFunc(cells, func(cell string) bool { return strings.Contains(cell, "\n") }) {
		return false
	}
	_, err := s.reader(bytes.NewReader(record)).Read()
	return err != nil
}

func cleanCell(cell string) string {
	for _, b := range []byte(cell) {
		if b <= ' ' || b >= utf8.RuneSelf {
			return norm.NFC.String(strings.Trim(strings.TrimSpace(cell), "\ufeff\u200b"))
		}
	}
	return cell
}
