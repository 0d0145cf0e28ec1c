package show

import "testing"

func TestFormats(t *testing.T) {
	for _, c := range []struct{ got, want string }{
		{Printable("é\x1b]0;x\a\r\u009b\u202e\xff\"\n"), `é\x1b]0;x\a\r\u009b\u202e\xff"` + "\n"},
		{Bytes(1023), "1023 B"}, {Bytes(3 << 29), "1.5 GiB"},
	} {
		if c.got != c.want {
			t.Errorf("got %q, want %q", c.got, c.want)
		}
	}
}
