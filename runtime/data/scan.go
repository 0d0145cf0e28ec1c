package data

import (
	"bytes"
	"io"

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

// tableText is a file that can be read as UTF-8 any number of times. Its sizes count decoded bytes.
type tableText struct {
	file        []byte
	start, end  int
	lines       int
	longestLine int  // an upper bound
	binary      bool // it has a NUL
	macLines    bool // its lines end in a bare CR, which package csv does not know
}

func scanText(file []byte) tableText {
	t, r := tableText{file: file}, textfile.NewReader(&sheddingReader{file: file})
	var size, returns, newlines, lineStart int
	for buffer := make([]byte, 32<<10); ; {
		n, _ := io.ReadFull(r, buffer) // decoding replaces what is invalid, so only the end stops it
		if n == 0 {
			break
		}
		chunk := buffer[:n]
		if kept := len(bytes.TrimRight(chunk, "\x1a")); kept > 0 { // DOS ends a file with these
			t.end = size + kept
		}
		t.binary = t.binary || bytes.IndexByte(chunk, 0) >= 0
		t.longestLine = max(t.longestLine, size+n-lineStart)
		cr, lf := bytes.Count(chunk, []byte("\r")), bytes.Count(chunk, []byte("\n"))
		if cr+lf > 0 {
			lineStart = size
		}
		size, returns, newlines = size+n, returns+cr, newlines+lf
	}
	if t.lines, t.macLines = newlines+1, returns > 2*newlines; t.macLines {
		t.lines += returns
	}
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
