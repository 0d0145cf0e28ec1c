package mapfile

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
)

func TestOpen(t *testing.T) {
	t.Chdir(t.TempDir())
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = r.Close() }()
	_, err = w.WriteString("piped")
	if err := errors.Join(err, w.Close(), os.WriteFile("full", []byte("abc"), 0o666), os.WriteFile("empty", nil, 0o666)); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{"full": "abc", "empty": "", fmt.Sprint("/dev/fd/", r.Fd()): "piped"} {
		f, err := Open(path)
		if err != nil {
			t.Fatal(err)
		}
		if string(f.Bytes) != want {
			t.Errorf("%s holds %q, want %q", path, f.Bytes, want)
		}
		if err := errors.Join(f.Close(), f.Close()); err != nil {
			t.Error(err)
		}
	}
}

func TestRefusals(t *testing.T) {
	dir := t.TempDir()
	for path, want := range map[string]string{dir: "folder", filepath.Join(dir, "missing"): "no such file", os.DevNull: "device"} {
		if _, err := Open(path); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want bad input with %q", path, err, want)
		}
	}
}
