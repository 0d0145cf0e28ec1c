package modelfolder

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// contents reads "name=text" words.
func contents(words string) Contents {
	c := Contents{}
	for word := range strings.FieldsSeq(words) {
		name, text, _ := strings.Cut(word, "=")
		c.Add(map[string][]byte{name: []byte(text)})
	}
	return c
}

func wantFiles(t *testing.T, dir, want string) {
	t.Helper()
	entries, _ := os.ReadDir(dir)
	var words []string
	for _, entry := range entries {
		if text, _ := os.ReadFile(filepath.Join(dir, entry.Name())); entry.Name() != listFile {
			words = append(words, entry.Name()+"="+string(text))
		}
	}
	if got := strings.Join(words, " "); got != want {
		t.Errorf("%s has %q, want %q", dir, got, want)
	}
}

func TestOnlyOwnFilesAreReplaced(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "runs", "out")
	err := errors.Join(Write(dir, contents("config.json=1 shard=1")), os.WriteFile(filepath.Join(dir, "notes"), []byte("mine"), 0o666))
	if err != nil {
		t.Fatal(err)
	}
	if err := Write(dir, contents("config.json=2 notes=2")); !errors.Is(err, badinput.Err) {
		t.Errorf("replacing a user's file gives %v", err)
	}
	failing := contents("config.json=2")
	failing["shard"] = func(io.Writer) error { return io.ErrShortWrite }
	if err := Write(dir, failing); !errors.Is(err, io.ErrShortWrite) {
		t.Errorf("a failed write gives %v", err)
	}
	wantFiles(t, dir, "config.json=1 notes=mine shard=1")

	backup, err := Backup(dir + "/")
	if err := errors.Join(err, Write(dir, contents("config.json=3 whole=3"))); err != nil || backup != dir+".1" {
		t.Fatalf("got %q and %v", backup, err)
	}
	wantFiles(t, dir, "config.json=3 notes=mine whole=3")
	wantFiles(t, backup, "config.json=1 shard=1")
}

func TestAnotherToolsModelIsLeftAlone(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "model.safetensors"), nil, 0o666); err != nil {
		t.Fatal(err)
	}
	if err := Check(dir, contents("adapter_config.json=1")); !errors.Is(err, badinput.Err) {
		t.Errorf("got %v", err)
	}
}
