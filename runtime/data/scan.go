package data

import (
	"bytes"
	"io"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/textfile"
)

// This file streams a table's text, which is often several times the size of its cells and so is never all resident.

// window is how much of a mapped file a pass over it keeps resident.
const window = 1 << 20

// sheddingReader reads a mapped file, and gives back the pages behind it.
type sheddingReader struct {
	file       []byte
	read, shed int
}

func (r *sheddingReader) Read(p []byte) (int, error) {
	if r.read-r.shed >= window || r.read == len(r.file) {
		mapfile.Shed(r.file[r.shed:r.read])
		r.shed = r.read
	}
	if r.read == len(r.file) {
		return 0, io.EOF
	}
	n := copy(p, r.file[r.read:])
	r.read += n
	return n, nil
}

// tableText is a file that can be read as UTF-8 any number of times.
type tableText struct {
	file       []byte
	start, end int  // in decoded bytes; end may lie beyond the text
	lines      int  // an upper bound
	macLines   bool // most lines end in a bare CR, which package csv does not know

	// These go by the start of the text, since decoding UTF-16 twice would take as long as parsing it.
	longestLine int  // an upper bound for the first headRows lines
	binary      bool // it has a NUL
}

// dosEnd is the character with which DOS ends a file.
const dosEnd = "\x1a"

func lineEnds(text []byte) (returns, newlines int) {
	return bytes.Count(text, []byte("\r")), bytes.Count(text, []byte("\n"))
}

// lineEndsIn is lineEnds for a part of a file, at an even offset, that has not been decoded.
func lineEndsIn(file, part []byte) (returns, newlines int) {
	var low int // which byte of a UTF-16 unit
	if bytes.HasPrefix(file, []byte("\xfe\xff")) {
		low = 1
	} else if !bytes.HasPrefix(file, []byte("\xff\xfe")) {
		return lineEnds(part)
	}
	for ; len(part) >= 2; part = part[2:] {
		switch rune(part[1-low])<<8 | rune(part[low]) {
		case '\r':
			returns++
		case '\n':
			newlines++
		}
	}
	return returns, newlines
}

func scanText(file []byte) tableText {
	t, r := tableText{file: file}, textfile.NewReader(&sheddingReader{file: file})
	findEnd := bytes.Contains(file[max(len(file)-2, 0):], []byte(dosEnd))
	var size, returns, newlines, lineStart int
	for buffer := make([]byte, 32<<10); findEnd || size < window || max(returns, newlines) <= headRows; {
		n, _ := io.ReadFull(r, buffer) // decoding replaces what is invalid, so only the end stops it
		if n == 0 {
			break
		}
		chunk := buffer[:n]
		if kept := len(bytes.TrimRight(chunk, dosEnd)); kept > 0 {
			t.end = size + kept
		}
		t.binary = t.binary || bytes.IndexByte(chunk, 0) >= 0
		t.longestLine = max(t.longestLine, size+n-lineStart)
		cr, lf := lineEnds(chunk)
		if cr+lf > 0 {
			lineStart = size
		}
		size, returns, newlines = size+n, returns+cr, newlines+lf
	}
	if !findEnd {
		t.end = math.MaxInt
	}
	returns, newlines = 0, 0
	for part := range slices.Chunk(file, window) {
		cr, lf := lineEndsIn(file, part)
		returns, newlines = returns+cr, newlines+lf
		mapfile.Shed(part)
	}
	t.lines, t.macLines = 1+returns+newlines, returns > 2*newlines
	return t
}

func (t tableText) open() io.Reader {
	r := io.LimitReader(textfile.NewReader(&sheddingReader{file: t.file}), int64(t.end))
	_, _ = io.CopyN(io.Discard, r, int64(t.start)) // start is within the text
	if t.macLines {
		return unixLines{r}
	}
	return r
}

// unixLines reads each CR as a LF.
type unixLines struct{ io.Reader }

func (r unixLines) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	for i, b := range p[:n] {
		if b == '\r' {
			p[i] = '\n'
		}
	}
	return n, err
}
