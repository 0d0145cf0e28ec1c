package show

import (
	"strings"
	"testing"
)

func TestFormats(t *testing.T) {
	for _, c := range []struct{ got, want string }{
		{Printable("é\x1b]0;x\a\r\u009b\u202e\xff\"\n"), `é\x1b]0;x\a\r\u009b\u202e\xff"` + "\n"},
		{Bytes(1023), "1023 B"}, {Bytes(3 << 29), "1.5 GiB"}, {Bytes(123456789), "117.7 MiB"}, {Bytes(1 << 40), "1.0 TiB"},
		{Names(nil), "none"}, {Names(strings.Split("abcdefgh", "")), `"a", "b", "c", "d", "e", "f" and 2 more`},
		{Names([]string{strings.Repeat("é", 1000)}), `"` + strings.Repeat("é", 80) + `"...`},
	} {
		if c.got != c.want {
			t.Errorf("got %q, want %q", c.got, c.want)
		}
	}
}
