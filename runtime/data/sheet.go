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
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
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

func (r row) isComment() bool {
	return strings.HasPrefix(r.cell(0), "#") && !isValue(r.cell(0)) && r.count(isNumber) == 0
}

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
	text = unixLines(bytes.TrimRight(text, "\x1a"))
	if hint := excelHint.FindSubmatch(text); hint != nil && bytes.ContainsAny(hint[1], ",;\t|: ") {
		return sheet{text[len(hint[0])-1:], rune(hint[1][0])}, nil
	}
	best, most := sheet{text, ','}, 0
	for _, delimiter := range delimiters {
		if s := (sheet{text, delimiter}); s.score() > most {
			best, most = s, s.score()
		}
	}
	return best, nil
}

// unixLines converts the line endings of old Macs, which package csv does not know.
func unixLines(text []byte) []byte {
	if bytes.Count(text, []byte("\r")) > 2*bytes.Count(text, []byte("\n")) {
		return bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
	}
	return text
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

func (s sheet) head() []row { return headOf(s.rows()) }

func headOf(rows iter.Seq[row]) (head []row) {
	for r := range rows {
		if head = append(head, r); len(head) == headRows {
			break
		}
	}
	return head
}

func (s sheet) reader(text []byte) *csv.Reader {
	reader := csv.NewReader(bytes.NewReader(text))
	reader.Comma, reader.FieldsPerRecord, reader.TrimLeadingSpace = s.delimiter, -1, s.delimiter != '\t'
	return reader
}

func (s sheet) rows() iter.Seq[row] {
	return func(yield func(row) bool) {
		reader := s.reader(s.text)
		reader.LazyQuotes = true
		for {
			start := reader.InputOffset()
			cells, err := reader.Read()
			if err != nil {
				_ = errors.Is(err, io.EOF) || yield(row{err: err})
				return
			}
			line, _ := reader.FieldPos(0)
			// A stray quote is harmless, unless it takes the rows after it into one cell.
			if slices.ContainsFunc(cells, func(cell string) bool { return strings.Contains(cell, "\n") }) {
				if _, strict := s.reader(s.text[start:reader.InputOffset()]).Read(); strict != nil {
					err = fmt.Errorf("line %d opens a quote and does not close it; close or remove it", line)
				}
			}
			for i := range cells {
				cells[i] = norm.NFC.String(strings.Trim(strings.TrimSpace(cells[i]), "\ufeff\u200b"))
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
