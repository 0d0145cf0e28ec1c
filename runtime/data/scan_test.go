package data

import (
	"io"
	"strings"
	"testing"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
)

func TestTheWholeFileDecidesHowLinesEnd(t *testing.T) {
	const row = "1,\u0a0a\u0a0a,2" // in UTF-16 these have the byte of a LF
	for _, e := range []encoding.Encoding{encoding.Nop, unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), unicode.UTF16(unicode.BigEndian, unicode.UseBOM)} {
		rows := window/len(row) + headRows
		file, err := e.NewEncoder().Bytes([]byte(strings.Repeat(row+"\n", rows) + strings.Repeat(row+"\r", 3*rows)))
		if err != nil {
			t.Fatal(err)
		}
		if got, err := io.ReadAll(scanText(file).open()); err != nil || string(got) != strings.Repeat(row+"\n", 4*rows) {
			t.Errorf("%v: the lines that end in CR are not lines, or %v", e, err)
		}
	}
}
