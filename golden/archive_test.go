package golden

import (
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/tools/txtar"

	"github.com/dscc-dev/dscc/ir"
)

var update = flag.Bool("update", false, "rewrite the expected outputs in the archives")

// archive is one golden file. A test reads its inputs and states its outputs, and the file must hold
// those and nothing else.
type archive struct {
	*testing.T
	path   string
	stored *txtar.Archive
	actual []txtar.File
}

// eachArchive runs a test on every archive that a glob matches.
func eachArchive(t *testing.T, glob string, test func(a *archive)) {
	paths, err := filepath.Glob(glob)
	if err != nil || len(paths) == 0 {
		t.Fatalf("no archive matches %s (%v)", glob, err)
	}
	for _, path := range paths {
		_, name, _ := strings.Cut(strings.TrimSuffix(path, ".txtar"), "/")
		t.Run(name, func(t *testing.T) {
			a := &archive{T: t, path: path}
			a.stored = txtar.Parse([]byte(a.readFile(path)))
			if !strings.HasSuffix(strings.TrimSpace(string(a.stored.Comment)), ".") {
				t.Fatal("an archive opens with a sentence on what it shows")
			}
			test(a)
			a.compare()
		})
	}
}

func (a *archive) check(err error) {
	a.Helper()
	if err != nil {
		a.Fatal(err)
	}
}

// readFile undoes the line endings of a checkout that converts them.
func (a *archive) readFile(path string) string {
	text, err := os.ReadFile(path)
	a.check(err)
	return strings.ReplaceAll(string(text), "\r\n", "\n")
}

// named lists the files whose names end in suffix, without it.
func (a *archive) named(suffix string) (stems []string) {
	for _, f := range a.stored.Files {
		if stem, ok := strings.CutSuffix(f.Name, suffix); ok {
			stems = append(stems, stem)
		}
	}
	return stems
}

// input returns a file of the archive, or "" if there is none.
func (a *archive) input(name string) string {
	i := slices.IndexFunc(a.stored.Files, func(f txtar.File) bool { return f.Name == name })
	if i < 0 {
		return ""
	}
	a.actual = append(a.actual, a.stored.Files[i])
	return string(a.stored.Files[i].Data)
}

func (a *archive) output(name, text string) {
	a.actual = append(a.actual, txtar.File{Name: name, Data: []byte(text)})
}

func (a *archive) compare() {
	want, got := txtar.Format(a.stored), txtar.Format(&txtar.Archive{Comment: a.stored.Comment, Files: a.actual})
	switch diff := cmp.Diff(strings.Split(string(want), "\n"), strings.Split(string(got), "\n")); {
	case diff == "":
	case *update && !a.Failed():
		a.check(os.WriteFile(a.path, got, 0o644))
	default:
		a.Errorf("%s differs (-want +got); if that is meant, run go test ./golden -update\n%s", a.path, diff)
	}
}

// parse reads IR that must be valid.
func (a *archive) parse(text string) *ir.Module {
	m, err := ir.Parse(text)
	a.check(err)
	a.checkRoundTrip(m)
	return m
}

func (a *archive) checkRoundTrip(m *ir.Module) {
	text := m.String()
	again, err := ir.Parse(text)
	if err != nil {
		a.Fatalf("printed IR does not parse: %v\n%s", err, text)
	}
	if diff := cmp.Diff(text, again.String()); diff != "" {
		a.Errorf("IR changes when it is printed and parsed (-first +second):\n%s", diff)
	}
}
