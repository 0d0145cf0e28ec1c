package dscc_test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// ownImports maps each package's folder to those of the module's packages that it imports, under any build tags.
func ownImports(t *testing.T) map[string][]string {
	imports := map[string][]string{}
	err := filepath.WalkDir(".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && name != "." && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		} else if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		dir := filepath.Dir(name)
		imports[dir] = slices.Clip(imports[dir])
		for _, spec := range file.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value)
			if rest, own := strings.CutPrefix(imported, "github.com/dscc-dev/dscc"); own {
				imports[dir] = append(imports[dir], path.Clean("."+rest))
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return imports
}

// The order is that of the table in docs/architecture.md, so the page cannot fall behind.
func TestPackagesImportDownward(t *testing.T) {
	page, err := os.ReadFile("docs/architecture.md")
	if err != nil {
		t.Fatal(err)
	}
	_, table, _ := strings.Cut(string(page), "\n## Packages\n")
	table, _, _ = strings.Cut(table, "\n## ")
	rows := map[string]int{}
	for i, cell := range regexp.MustCompile("(?m)^\\| (`[^|]*) \\|").FindAllStringSubmatch(table, -1) {
		for _, name := range regexp.MustCompile("`([^`]*)`").FindAllStringSubmatch(cell[1], -1) {
			if _, err := os.Stat(name[1]); err != nil {
				t.Errorf("the table lists %v", err)
			}
			rows[name[1]] = i + 1
		}
	}
	rowOf := func(dir string) int {
		for rows[dir] == 0 && strings.Contains(dir, "/") {
			dir = path.Dir(dir)
		}
		return rows[dir]
	}
	for dir, imports := range ownImports(t) {
		if rowOf(dir) == 0 {
			t.Errorf("the table has no row for %s", dir)
		}
		for _, imported := range imports {
			if rowOf(imported) > rowOf(dir) {
				t.Errorf("%s imports %s, which comes after it in the table", dir, imported)
			}
		}
	}
}

func TestTheCompilerAndTheRuntimeDoNotKnowEachOther(t *testing.T) {
	imports := ownImports(t)
	if len(imports["ir"]) > 0 {
		t.Errorf("ir imports %v", imports["ir"])
	}
	for from, unknown := range map[string][]string{
		"passes":  {"internal/config", "codegen", "collective", "runtime"},
		"codegen": {"internal/config", "passes", "passes/strategy", "collective", "runtime"},
		"runtime": {"internal/config", "passes", "passes/strategy", "codegen"},
	} {
		for reached := []string{from}; len(reached) > 0; reached = append(reached[1:], imports[reached[0]]...) {
			if slices.Contains(unknown, reached[0]) {
				t.Fatalf("%s depends on %s", from, reached[0])
			}
		}
	}
}
