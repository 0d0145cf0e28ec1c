package data

import (
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"iter"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"golang.org/x/text/unicode/norm"
)

// This file finds the table in a CSV file: its delimiter, its header and its rows.

const (
	maxTableBytes = 2 << 30
	headRows      = 64 // the rows that settle the layout
)

// sheet is the text of a CSV file.
type sheet struct {
	text      []byte
	delimiter rune
}

// row is a record that is not blank, with its cells trimmed and none empty at its end.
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

func (r row) count(is func(cell string) bool) (n int) {
	for _, cell := range r.cells {
		if is(cell) {
			n++
		}
	}
	return n
}

func (r row) filled() int { return r.count(func(cell string) bool { return cell != "" }) }

func (r row) isComment() bool { return strings.HasPrefix(r.cell(0), "#") && r.count(isNumber) == 0 }

// excelHint is the line with which a file may name its delimiter.
var excelHint = regexp.MustCompile(`^"?(?i:sep)=(.)"?[,;\t]*\r?\n`)

func newSheet(file []byte) (sheet, error) {
	if len(file) > maxTableBytes {
		return sheet{}, fmt.Errorf("it has %d bytes, over the limit of %d for a table, which is read into memory; save it as .npz or safetensors", len(file), maxTableBytes)
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(encoding.Nop.NewDecoder()), file)
	if err != nil || bytes.IndexByte(text, 0) >= 0 {
		return sheet{}, errors.New("this is not text; save the table as CSV in UTF-8")
	}
	text = bytes.TrimRight(text, "\x1a")
	if bytes.Count(text, []byte("\r")) > 2*bytes.Count(text, []byte("\n")) {
		text = bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
	}
	if hint := excelHint.FindSubmatch(text); hint != nil && bytes.ContainsAny(hint[1], ",;\t|: ") {
		return sheet{text[len(hint[0])-1:], rune(hint[1][0])}, nil
	}
	best, most := sheet{text, ','}, 0
	for _, delimiter := range ",;\t| " {
		if s := (sheet{text, delimiter}); s.score() > most {
			best, most = s, s.score()
		}
	}
	return best, nil
}

// score is high for the right delimiter: it cuts most rows into the same number of cells, which are numbers.
func (s sheet) score() (score int) {
	head := s.head()
	width := usualWidth(head)
	for _, r := range head {
		if len(r.cells) == width && width > 1 && r.count(isNumber) > 0 {
			score += 2*width - r.count(func(cell string) bool { return !isNumber(cell) })
			score -= 2 * width * r.count(func(cell string) bool { return strings.ContainsAny(cell, ";\t|") })
		}
	}
	return score
}

func usualWidth(rows []row) (width int) {
	counts := map[int]int{}
	for _, r := range rows {
		if n := len(r.cells); r.count(isNumber) > 0 {
			if counts[n]++; counts[n] > counts[width] || counts[n] == counts[width] && n > width {
				width = n
			}
		}
	}
	return width
}

func (s sheet) head() (rows []row) {
	for r := range s.rows() {
		if rows = append(rows, r); len(rows) == headRows {
			break
		}
	}
	return rows
}

func (s sheet) rows() iter.Seq[row] {
	return func(yield func(row) bool) {
		reader := csv.NewReader(bytes.NewReader(s.text))
		reader.Comma, reader.FieldsPerRecord, reader.LazyQuotes, reader.TrimLeadingSpace = s.delimiter, -1, true, s.delimiter != '\t'
		for {
			cells, err := reader.Read()
			if err != nil {
				_ = errors.Is(err, io.EOF) || yield(row{err: err})
				return
			}
			for i := range cells {
				cells[i] = norm.NFC.String(strings.Trim(strings.TrimSpace(cells[i]), "\ufeff\u200b"))
			}
			for len(cells) > 0 && cells[len(cells)-1] == "" {
				cells = cells[:len(cells)-1]
			}
			if line, _ := reader.FieldPos(0); len(cells) > 0 && !yield(row{line: line, cells: cells}) {
				return
			}
		}
	}
}

// findHeader returns the row that names the columns, if there is one, and the line on which the samples start.
func findHeader(head []row, isLabel func(cell string) bool) (header *row, start int) {
	width, usual := usualWidth(head), 0
	for _, r := range head {
		usual = max(usual, r.count(isNumber))
	}
	// A title is narrow and a header is words. A sample with a gap or a mistake is still mostly numbers.
	isValue := func(cell string) bool { return isNumber(cell) || cell != "" && isMissing(cell) }
	first := slices.IndexFunc(head, func(r row) bool {
		return !r.isComment() && r.count(isLabel) == 0 && 2*r.count(isValue) > usual && (r.filled() > 2 || r.filled() == width || r.count(isValue) == r.filled())
	})
	if first < 0 {
		return nil, 0
	}
	if countsColumns(head[first]) && first+1 < len(head) && (first == 0 || 2*head[first-1].filled() <= width) {
		return new(head[first]), head[first+1].line
	}
	for _, labelled := range []bool{true, false} {
		for _, r := range slices.Backward(head[:first]) {
			if r.isComment() { // as numpy.savetxt writes a header
				r.cells = slices.Clone(r.cells)
				if r.cells[0] = strings.TrimLeft(r.cells[0], "# "); len(r.cells) == width+1 && r.cells[0] == "" {
					r.cells = r.cells[1:]
				}
			}
			if labelled && r.count(isLabel) > 0 && 2*len(r.cells) > width || !labelled && len(r.cells) >= width && r.filled() >= width-1 {
				return &r, r.line + 1
			}
		}
	}
	return nil, head[first].line
}

// countsColumns reports whether a row is 0, 1, 2 and so on, as pandas names columns that have no names.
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

var totalWord = regexp.MustCompile(`(?i)^(grand |sub)?(totals?|sum|summe|gesamt|average|mean)\b`)

// isFooter reports whether a row is a total or a remark, as may follow the samples.
func isFooter(r row, width int) bool {
	first := r.cells[slices.IndexFunc(r.cells, func(cell string) bool { return cell != "" })]
	return totalWord.MatchString(first) || !isNumber(first) && !isMissing(first) && r.filled() < width && r.filled() <= 2 && r.count(isNumber) == 0
}
