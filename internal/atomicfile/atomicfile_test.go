package atomicfile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/badinput"
)

var errFill = errors.New("fill failed")

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func text(s string) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := io.WriteString(w, s)
		return err
	}
}

func oneFile(name string) func(string) error {
	return func(dir string) error { return os.WriteFile(filepath.Join(dir, name), []byte(name), 0o666) }
}

// wantTree compares all that the working directory holds, so a stray temporary file fails the test.
func wantTree(t *testing.T, want map[string]string) {
	t.Helper()
	got := map[string]string{}
	must(t, filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || path == ".":
		case entry.IsDir():
			got[path] = "folder"
		case entry.Type() == fs.ModeSymlink:
			got[path] = "link"
		default:
			var content []byte
			content, err = os.ReadFile(path)
			got[path] = string(content)
		}
		return err
	}))
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("files (-want +got):\n%s", diff)
	}
}

func TestWriteIsWholeOrNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, Check("f"))
	wantTree(t, map[string]string{})
	must(t, Write("f", text("old")))
	err := Write("f", func(w io.Writer) error { return errors.Join(text(strings.Repeat("x", 1<<20))(w), errFill) })
	if !errors.Is(err, errFill) {
		t.Errorf("got %v, want fill's error", err)
	}
	wantTree(t, map[string]string{"f": "old"})
	must(t, Write("f", text("new")))
	wantTree(t, map[string]string{"f": "new"})
}

func TestWriteKeepsLinksAndPermissions(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, os.MkdirAll("a/b", 0o777))
	must(t, os.Symlink("a/b", "short"))
	must(t, os.Symlink("../f", "a/b/link")) // dangles at first
	must(t, Write("short/link", text("old")))
	must(t, os.Chmod("a/f", 0o660))
	must(t, Write("short/link", text("new")))
	wantTree(t, map[string]string{"a": "folder", "a/b": "folder", "short": "link", "a/b/link": "link", "a/f": "new"})
	info, err := os.Stat("a/f")
	must(t, err)
	if info.Mode() != 0o660 {
		t.Errorf("mode is %v, want 0660", info.Mode())
	}
}

func TestWriteToDescriptor(t *testing.T) {
	t.Chdir(t.TempDir())
	f, err := os.Create("redirected")
	must(t, err)
	must(t, text("first ")(f))
	must(t, Write(fmt.Sprint("/dev/fd/", f.Fd()), text("second")))
	must(t, f.Close())
	wantTree(t, map[string]string{"redirected": "first second"})

	r, w, err := os.Pipe()
	must(t, err)
	must(t, Write(fmt.Sprint("/dev/fd/", w.Fd()), text("piped")))
	must(t, w.Close())
	if got, err := io.ReadAll(r); string(got) != "piped" {
		t.Errorf("the pipe held %q, %v", got, err)
	}
	must(t, r.Close())
}

func TestBadPaths(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, os.Mkdir("dir", 0o777))
	must(t, os.WriteFile("locked", nil, 0o444))
	must(t, os.Symlink("loop", "loop"))
	cases := map[string]string{
		"": "empty", "dir": "is a folder", "new/": "names a folder", "missing/f": "does not exist",
		"locked/f": "not a directory", "loop": "links",
	}
	if os.Geteuid() != 0 {
		cases["locked"] = "permission denied"
	}
	for path, want := range cases {
		for _, err := range []error{Check(path), Write(path, text("x"))} {
			if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), want) {
				t.Errorf("%q: got %v, want bad input with %q", path, err, want)
			}
		}
	}
	for path, want := range map[string]string{"": "empty", ".": "inside it", "locked": "a file has that name"} {
		if err := WriteDir(path, oneFile("x")); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), want) {
			t.Errorf("folder %q: got %v, want bad input with %q", path, err, want)
		}
	}
	wantTree(t, map[string]string{"dir": "folder", "locked": "", "loop": "link"})
}

func TestWriteDir(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, WriteDir("a/out/", oneFile("old")))
	must(t, os.Symlink("a/out/", "link"))
	err := WriteDir("link", func(dir string) error { return errors.Join(oneFile("half")(dir), errFill) })
	if !errors.Is(err, errFill) {
		t.Errorf("got %v, want fill's error", err)
	}
	wantTree(t, map[string]string{"link": "link", "a": "folder", "a/out": "folder", "a/out/old": "old"})
	must(t, WriteDir("link", oneFile("new")))
	wantTree(t, map[string]string{"link": "link", "a": "folder", "a/out": "folder", "a/out/new": "new"})
}

func TestReplaceInSteps(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, WriteDir("out", oneFile("old")))
	dst, err := locateDir("out")
	must(t, err)
	if dst.replaceInSteps("missing") == nil {
		t.Error("a missing folder was moved")
	}
	wantTree(t, map[string]string{"out": "folder", "out/old": "old"})
	must(t, WriteDir("next", oneFile("new")))
	must(t, dst.replaceInSteps("next"))
	wantTree(t, map[string]string{"out": "folder", "out/new": "new"})
}

// What is in the folder while a file is written is what a kill would leave.
func TestAFileHasNoNameUntilItIsComplete(t *testing.T) {
	t.Chdir(t.TempDir())
	if f, _, err := createUnnamed(".", 0o666); err != nil {
		t.Skipf("this file system has no unnamed files: %v", err)
	} else {
		must(t, f.Close())
	}
	must(t, Write("f", func(w io.Writer) error {
		defer wantTree(t, map[string]string{})
		return text(strings.Repeat("x", 1<<20))(w)
	}))
}

func TestTheNextWriteDeletesWhatAKillLeft(t *testing.T) {
	t.Chdir(t.TempDir())
	const random = "ABCDEFGHIJKLMNOPQRSTUVWXYZ.tmp"
	const elsewhere, stale = ".dscc-00000000-" + random, ".dscc-" + random
	killed, err := createTempDir(".")
	must(t, err)
	running, err := createTempDir(".")
	must(t, err)
	defer running.discard()
	must(t, errors.Join(oneFile("half")(killed.path), killed.Close(), oneFile(tempPath("."))("."),
		oneFile(elsewhere)("."), oneFile(".dscc-mine.tmp")("."), oneFile(stale)("."), os.Chtimes(stale, time.Time{}, time.Unix(1e9, 0))))
	must(t, Write("f", text("new")))
	wantTree(t, map[string]string{"f": "new", running.path: "folder", elsewhere: elsewhere, ".dscc-mine.tmp": ".dscc-mine.tmp"})
}

func TestWriteNewReplacesNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, errors.Join(oneFile("w.st")("."), os.Symlink("dangling", "w.1.st")))
	names := make([]string, 8)
	var writers sync.WaitGroup
	for i := range names {
		writers.Go(func() { names[i], _ = WriteNew("w.st", text(fmt.Sprint(i))) })
	}
	writers.Wait()
	want := map[string]string{"w.st": "w.st", "w.1.st": "link", "w.10.st": "w.st"}
	for i, name := range names {
		want[name] = fmt.Sprint(i)
	}
	_, err := Backup("w.st")
	must(t, err)
	if wantTree(t, want); len(want) != 11 {
		t.Errorf("the writers share names: %q", names)
	}
}

func TestRotateFollowsLinksAndAvoidsReservedNames(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, errors.Join(oneFile("real")("."), oneFile("real.2")("."), os.Symlink("real", "link")))
	for range 2 { // the second time there is nothing to move
		_, err := Rotate("link", func(name string) bool { return name == Resolve("real.1") })
		must(t, err)
		wantTree(t, map[string]string{"link": "link", "real.2": "real.2", "real.3": "real"})
	}
}
