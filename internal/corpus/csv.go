package corpus

import (
	"bufio"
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

	"github.com/dscc-dev/dscc/internal/option"
)

// NoHeader is the [Table.Header] of a table whose first row is a sample.
const NoHeader = -1

// csvRecords gives each row as an object, in which the columns that are not wanted are null.
func (r *reader) csvRecords(headerLine int, wanted columns) records {
	return recordsOf(func(emit func(record) bool) error {
		var header, keys []string
		for row, err := range r.cells(headerLine) {
			if err != nil {
				return err
			}
			first := header == nil
			if first {
				header = row.cells
				if keys, err = keysOf(header, headerLine != NoHeader, wanted); err != nil {
					return fmt.Errorf("line %d: %w", row.line, err)
				}
			}
			// Files that were joined repeat the header. A single word may as well be a text.
			if headerLine != NoHeader && (first || len(header) > 1 && slices.Equal(row.cells, header)) {
				continue
			}
			if len(row.cells) < len(keys) || !isBlank(row.cells[len(keys):]) {
				return fmt.Errorf("line %d has %s, and the table has %s; quote any cell that holds the delimiter or a line break, "+
					"or if the first line is not the header, add %v", row.line, plural(len(row.cells), "cell"), plural(len(keys), "column"), option.Header.Taking("LINE"))
			}
			object := []byte{'{'}
			for i, key := range keys {
				if object = appendKey(object, key); wanted.has(key) {
					object = appendString(object, row.cells[i])
				} else {
					object = append(object, "null"...)
				}
			}
			if !emit(record{row.line, append(object, '}')}) {
				break
			}
		}
		return nil
	})
}

// keysOf names the columns. One that is wanted by its number, or as the first or last, takes that for its name.
func keysOf(header []string, named bool, wanted columns) ([]string, error) {
	keys := make([]string, len(header))
	for i, name := range header {
		if keys[i] = strings.TrimSpace(name); !named {
			keys[i] = strconv.Itoa(i + 1)
		} else if j := slices.Index(keys[:i], keys[i]); j >= 0 && wanted.has(keys[i]) {
			return nil, fmt.Errorf("columns %d and %d are both called %q; rename one", j+1, i+1, keys[i])
		}
	}
	for _, name := range wanted {
		n, _ := strconv.Atoi(name)
		switch name {
		case "first":
			n = 1
		case "last":
			n = len(keys)
		}
		if 1 <= n && n <= len(keys) && !columns(keys).has(name) {
			keys[n-1] = name
		}
	}
	return keys, nil
}

func isBlank(cells []string) bool {
	return !slices.ContainsFunc(cells, func(cell string) bool { return strings.TrimSpace(cell) != "" })
}

type csvRow struct {
	line  int
	cells []string
	blank bool
}

// cells gives the rows that are not blank, from the header's line on.
func (r *reader) cells(headerLine int) iter.Seq2[csvRow, error] {
	return func(yield func(csvRow, error) bool) {
		text, skipped := r.textFrom(headerLine)
		delimiter := delimiterOf(text)
		t := &tape{text: text, lines: skipped}
		read := quotedRows(t, delimiter)
		if delimiter == '\t' && !r.hasSoundQuotes(headerLine) {
			read = bareRows(t)
		}
		for begun := false; ; {
			row, err := read()
			if errors.Is(err, io.EOF) {
				return
			} else if err != nil {
				yield(row, fmt.Errorf("line %d: %w", row.line, err))
				return
			} else if row.blank || !begun && excelHint.MatchString(row.cells[0]) {
				continue
			}
			if begun = true; !yield(row, nil) {
				return
			}
		}
	}
}

// excelHint matches the first cell of the line with which a file may name its delimiter.
var excelHint = regexp.MustCompile(`^sep=.?$`)

// textFrom reads the text from a line on.
func (r *reader) textFrom(line int) (text *bufio.Reader, skipped int) {
	for text = r.text(); skipped < line-1; {
		if _, err := text.ReadSlice('\n'); err == nil {
			skipped++
		} else if !errors.Is(err, bufio.ErrBufferFull) {
			break
		}
	}
	return text, skipped
}

var quotedCell = regexp.MustCompile(`"[^"]*"`)

// delimiterOf goes by the first line. Text is full of commas and has few tabs, so a tab settles it.
func delimiterOf(text *bufio.Reader) byte {
	head, _ := text.Peek(readBytes) // a file may be shorter
	if line, _, _ := bytes.Cut(bytes.TrimLeft(head, "\n"), []byte{'\n'}); bytes.Contains(line, []byte{'\t'}) {
		return '\t'
	}
	line, _, _ := bytes.Cut(bytes.TrimLeft(quotedCell.ReplaceAll(head, nil), "\n"), []byte{'\n'})
	return slices.MaxFunc([]byte(",;|"), func(a, b byte) int { return bytes.Count(line, []byte{a}) - bytes.Count(line, []byte{b}) })
}

func newCSVReader(text io.Reader, delimiter byte) *csv.Reader {
	reader := csv.NewReader(text)
	reader.Comma, reader.FieldsPerRecord = rune(delimiter), -1
	return reader
}

// quotedRows takes a quote inside a cell that is not quoted, as in 5" nail, for text. Any other stray one may have
// taken the rows after it into its cell.
func quotedRows(t *tape, delimiter byte) func() (csvRow, error) {
	reader := newCSVReader(t, delimiter)
	reader.LazyQuotes = true
	return func() (csvRow, error) {
		cells, err := reader.Read()
		row := csvRow{line: t.nextLine("\n"), cells: cells}
		source := bytes.Trim(t.advance(reader.InputOffset()), "\n")
		// A table of one column has "" for an empty text, to tell it from a blank line.
		if row.blank = isBlank(cells) && string(source) != `""`; err == nil && bytes.Contains(source, []byte{'"'}) {
			_, strict := newCSVReader(bytes.NewReader(source), delimiter).Read()
			if errors.Is(strict, csv.ErrQuote) || strict != nil && bytes.Contains(source, []byte{'\n'}) {
				err = errors.New("a quote does not enclose a whole cell; put the cell in quotes, and double each quote inside it")
			}
		}
		return row, err
	}
}

// hasSoundQuotes tells the two kinds of TSV apart: one quotes its cells as CSV does, and in the other a quote is just text.
func (r *reader) hasSoundQuotes(headerLine int) bool {
	text, _ := r.textFrom(headerLine)
	t := &tape{text: text}
	for reader := newCSVReader(t, '\t'); ; t.advance(reader.InputOffset()) {
		if _, err := reader.Read(); err != nil {
			return errors.Is(err, io.EOF)
		}
	}
}

func bareRows(t *tape) func() (csvRow, error) {
	lines := bufio.NewReader(t)
	return func() (csvRow, error) {
		line, err := lines.ReadString('\n')
		if line != "" && errors.Is(err, io.EOF) {
			err = nil
		}
		cells := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		row := csvRow{t.lines + 1, cells, isBlank(cells)}
		t.advance(t.offset + int64(len(line)))
		return row, err
	}
}
