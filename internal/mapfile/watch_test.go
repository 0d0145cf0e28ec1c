package mapfile

import (
	"bytes"
	"errors"
	"os"
	"strings"
	"testing"
	"time"
)

const size = 1 << 16

// mapped maps a file that was last written long ago, so that any write shows in its time.
func mapped(t *testing.T) *File {
	t.Chdir(t.TempDir())
	if err := errors.Join(os.WriteFile("input", make([]byte, size), 0o666), os.Chtimes("input", time.Time{}, time.Unix(1e9, 0))); err != nil {
		t.Fatal(err)
	}
	f, err := Open("input")
	if err != nil {
		t.Fatal(err)
	}
	return f
}

func readAll(f *File) func() error {
	return func() error {
		if bytes.IndexByte(f.Bytes, 1) >= 0 {
			return errors.New("the content is wrong")
		}
		return nil
	}
}

func TestWatch(t *testing.T) {
	ones := bytes.Repeat([]byte{1}, size)
	for name, c := range map[string]struct {
		change  func() error
		changed bool
	}{
		"rewritten":        {func() error { return os.WriteFile("input", ones, 0o666) }, true},
		"cut short":        {func() error { return os.Truncate("input", 10) }, true},
		"moved and cut":    {func() error { return errors.Join(os.Rename("input", "moved"), os.Truncate("moved", size-1)) }, true},
		"replaced":         {func() error { return errors.Join(os.WriteFile("new", ones, 0o666), os.Rename("new", "input")) }, false},
		"deleted":          {func() error { return os.Remove("input") }, false},
		"given a new mode": {func() error { return os.Chmod("input", 0o400) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			f := mapped(t)
			byPath, byBytes := WatchFiles("input"), WatchBytes(f.Bytes[7:], ones)
			if err := c.change(); err != nil {
				t.Fatal(err)
			}
			for _, err := range []error{byPath.Read(readAll(f)), byBytes.Read(readAll(f)), f.Close()} {
				if c.changed != (err != nil) || c.changed && (!errors.Is(err, ErrChanged) || !strings.HasPrefix(err.Error(), "input ")) {
					t.Errorf("got %v", err)
				}
			}
		})
	}
}

func TestGuardNamesAFileThatTheFaultClosed(t *testing.T) {
	f := mapped(t)
	err := Guard(func() error {
		defer f.Close()
		return errors.Join(os.Truncate("input", 0), readAll(f)())
	})
	if !errors.Is(err, ErrChanged) || !strings.HasPrefix(err.Error(), "input ") {
		t.Errorf("got %v", err)
	}
}

func TestGuardLetsOtherPanicsPass(t *testing.T) {
	defer func() {
		if thrown := recover(); thrown != "a bug" {
			t.Errorf("got %v", thrown)
		}
	}()
	_ = Guard(func() error { panic("a bug") })
}
