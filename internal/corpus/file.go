package corpus

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"iter"

	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/textfile"
)

// Format is how a file holds its text.
type Format int

// The formats.
const (
	Plain Format = iota
	JSON         // an array of rows, or rows one after another, as in JSON Lines
	CSV
	Parquet
)

// File is one file of a corpus. Its bytes may be a mapping that is larger than memory.
type File struct {
	Name   string
	Format Format
	Bytes  []byte
}

// record is a row of any format, as JSON.
type record struct {
	place int // its line, or in Parquet its row; both count from 1
	json  []byte
}

// records are the rows of a file. An error is the last of them.
type records = iter.Seq2[record, error]

// recordsOf turns a function that returns its error into an iterator.
func recordsOf(read func(emit func(record) bool) error) records {
	return func(yield func(record, error) bool) {
		if err := read(func(r record) bool { return yield(r, nil) }); err != nil {
			yield(record{}, err)
		}
	}
}

// reader reads a file, and leaves none of it resident.
type reader struct {
	File
	offset int // of the end of the last read
}

// readBytes is the size of a read. Each costs a system call.
const readBytes = 256 << 10

func (r *reader) ReadAt(p []byte, offset int64) (int, error) {
	n, err := bytes.NewReader(r.Bytes).ReadAt(p, offset)
	if n > 0 {
		r.offset = int(offset) + n
		mapfile.Shed(r.Bytes[offset:r.offset])
	}
	return n, err
}

// text reads the file from its start as UTF-8, with every line ending in a line feed.
func (r *reader) text() *bufio.Reader {
	file := bufio.NewReaderSize(io.NewSectionReader(r, 0, int64(len(r.Bytes))), readBytes)
	return bufio.NewReaderSize(&unixLines{Reader: textfile.NewReader(file)}, readBytes)
}

func (r *reader) locate(place int) string {
	if r.Format == Parquet {
		return fmt.Sprint("row ", place)
	}
	return fmt.Sprint("line ", place)
}

// unixLines reads a CR LF, or a bare CR, as a LF.
type unixLines struct {
	io.Reader
	afterCR bool
}

func (u *unixLines) Read(p []byte) (int, error) {
	n, err := u.Reader.Read(p)
	kept := p[:0]
	for _, b := range p[:n] {
		if b == '\r' {
			kept = append(kept, '\n')
		} else if b != '\n' || !u.afterCR {
			kept = append(kept, b)
		}
		u.afterCR = b == '\r'
	}
	return len(kept), err
}

// maxRowBytes bounds the memory that a row takes, which is several times its size once it is tokenized.
const maxRowBytes = 64 << 20

var errLongRow = fmt.Errorf("it is over the limit of %s for a row; close its quotes and brackets, or divide it", show.Bytes(maxRowBytes))

// tape keeps the text that a parser has read and not yet accounted for, which gives each row's line and source.
type tape struct {
	text   io.Reader
	ahead  bytes.Buffer
	offset int64 // of ahead in the text
	lines  int   // before it
}

func (t *tape) Read(p []byte) (int, error) {
	if t.ahead.Len() > maxRowBytes {
		return 0, errLongRow
	}
	n, err := t.text.Read(p)
	t.ahead.Write(p[:n])
	return n, err
}

// advance moves to an offset, and returns the text that it passed. That is valid until the next read.
func (t *tape) advance(offset int64) []byte {
	passed := t.ahead.Next(int(offset - t.offset))
	t.offset, t.lines = offset, t.lines+bytes.Count(passed, []byte{'\n'})
	return passed
}

// nextLine is the line of the first byte ahead that is not among some separators.
func (t *tape) nextLine(separators string) int {
	ahead := t.ahead.Bytes()
	return 1 + t.lines + bytes.Count(ahead[:len(ahead)-len(bytes.TrimLeft(ahead, separators))], []byte{'\n'})
}

// appendString appends a JSON string. Unlike package json, it keeps invalid UTF-8, so that the row is refused.
func appendString[S string | []byte](out []byte, s S) []byte {
	out = append(out, '"')
	for i := range len(s) {
		switch b := s[i]; {
		case b == '"' || b == '\\':
			out = append(out, '\\', b)
		case b == '\n':
			out = append(out, '\\', 'n')
		case b < ' ':
			out = fmt.Appendf(out, `\u%04x`, b)
		default:
			out = append(out, b)
		}
	}
	return append(out, '"')
}

// appendComma separates the members of a JSON object or array that has been begun.
func appendComma(out []byte) []byte {
	if last := out[len(out)-1]; last != '{' && last != '[' {
		return append(out, ',')
	}
	return out
}

func appendKey[S string | []byte](out []byte, key S) []byte {
	return append(appendString(appendComma(out), key), ':')
}
