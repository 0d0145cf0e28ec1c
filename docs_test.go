package dscc_test

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/tools/go/packages"
)

const module = "github.com/dscc-dev/dscc"

// public lists the packages that the docs may show.
var public = []string{
	module, module + "/collective", module + "/ir", module + "/ir/nn", module + "/ir/onnx", module + "/passes",
	module + "/runtime", module + "/runtime/data", module + "/runtime/progress",
}

// surroundings is the variables that a fragment may use without declaring them. It has no functions, so every call is real.
const surroundings = "ctx context.Context, program *dscc.Program, engine *runtime.Engine, source, heldOut *data.Source, " +
	"seed uint64, b *nn.Builder, x, y *ir.Value"

func pages(t *testing.T) []string {
	paths, err := filepath.Glob("docs/*.md")
	check(t, err)
	return append(paths, "README.md")
}

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	check(t, err)
	return string(text)
}

// The blocks of Go in the docs, and the examples, are built in a module of their own, which cannot import internal packages.
func TestExamplesBuildOutsideTheModule(t *testing.T) {
	root, err := os.Getwd()
	check(t, err)
	goVersion := regexp.MustCompile(`(?m)^go .*\n`).FindString(read(t, "go.mod"))
	files := map[string]string{
		"go.mod":             "module example.com/user\n" + goVersion,
		"go.work":            fmt.Sprintf("%suse .\nuse %q\n", goVersion, root),
		"example/example.go": read(t, "example_test.go"),
	}
	programs, err := filepath.Glob("examples/*/*.go")
	check(t, err)
	for _, path := range programs {
		files[path] = read(t, path)
	}
	blocks := 0
	for _, page := range pages(t) {
		text := read(t, page)
		for _, at := range regexp.MustCompile("(?ms)^ *```go\n(.*?)^ *```").FindAllStringSubmatchIndex(text, -1) {
			position := fmt.Sprintf("//line %s:%d\n", filepath.Join(root, page), 1+strings.Count(text[:at[2]], "\n"))
			files[fmt.Sprintf("block%d/block.go", blocks)] = wholeFile(t, position+text[at[2]:at[3]])
			blocks++
		}
	}
	if blocks == 0 || len(programs) == 0 {
		t.Fatalf("found %d blocks and %d programs", blocks, len(programs))
	}

	dir := t.TempDir()
	for name, text := range files {
		check(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o777))
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o666))
	}
	build := exec.CommandContext(t.Context(), "go", "build", "./...")
	build.Dir, build.Env = dir, append(os.Environ(), "GOWORK="+filepath.Join(dir, "go.work"))
	if output, err := build.CombinedOutput(); err != nil {
		t.Errorf("%v:\n%s", err, output)
	}
}

// wholeFile completes a block, which is a file, some declarations, or statements of a function that returns an error.
func wholeFile(t *testing.T, block string) string {
	parse := func(text string) (*ast.File, error) {
		return parser.ParseFile(token.NewFileSet(), "", text, parser.SkipObjectResolution)
	}
	if _, err := parse(block); err == nil {
		return block
	}
	if _, err := parse("package block\n" + block); err != nil {
		body := "func _(" + surroundings + ") (err error) {{\n" + block
		file, err := parse("package block\n" + body + "}}")
		check(t, err)
		for _, statement := range file.Decls[0].(*ast.FuncDecl).Body.List[0].(*ast.BlockStmt).List {
			if assign, ok := statement.(*ast.AssignStmt); ok && assign.Tok == token.DEFINE {
				for _, result := range assign.Lhs { // a fragment may leave its results to the reader
					if name := result.(*ast.Ident).Name; name != "_" {
						body += "_ = " + name + "\n"
					}
				}
			}
		}
		block = body + "}\nreturn nil\n}\n"
	}
	file, err := parse("package block\n" + block)
	check(t, err)
	used := map[string]bool{}
	for node := range ast.Preorder(file) {
		if selector, ok := node.(*ast.SelectorExpr); ok {
			used[types.ExprString(selector.X)] = true
		}
	}
	head := "package block\n"
	for _, pkg := range slices.Concat(public, []string{"context", "encoding/binary", "errors", "fmt", "log", "math", "os"}) {
		if used[path.Base(pkg)] {
			head += fmt.Sprintf("import %q\n", pkg)
		}
	}
	return head + block
}

// A name such as dscc.Load or Job.Freeze must exist, whether a page shows it or a message does, through package option.
func TestNamesInTheDocsExist(t *testing.T) {
	loaded, err := packages.Load(&packages.Config{Mode: packages.NeedName | packages.NeedTypes}, public...)
	check(t, err)
	members := map[string][]func(name string) bool{} // of each package and type, by its name
	for _, pkg := range loaded {
		scope := pkg.Types.Scope()
		members[pkg.Name] = append(members[pkg.Name], func(name string) bool { return scope.Lookup(name) != nil })
		for _, owner := range scope.Names() {
			if named, ok := scope.Lookup(owner).(*types.TypeName); ok && named.Exported() {
				members[owner] = append(members[owner], func(name string) bool {
					member, _, _ := types.LookupFieldOrMethod(named.Type(), true, nil, name)
					return member != nil
				})
			}
		}
	}
	options, err := filepath.Glob("internal/option/*.go")
	check(t, err)
	checked := 0
	for _, file := range append(pages(t), options...) {
		if file == "docs/architecture.md" { // it names internal packages too
			continue
		}
		for _, match := range regexp.MustCompile("(?:`|Name = \")(\\w+)\\.([A-Z]\\w*)").FindAllStringSubmatch(read(t, file), -1) {
			owner, name := match[1], match[2]
			if members[owner] == nil || owner == "nn" && slices.Contains(pyTorchPages, file) {
				continue
			}
			if checked++; !slices.ContainsFunc(members[owner], func(has func(string) bool) bool { return has(name) }) {
				t.Errorf("%s shows %s.%s, which does not exist", file, owner, name)
			}
		}
	}
	if checked == 0 {
		t.Error("found no names")
	}
}

// On these pages nn is PyTorch's.
var pyTorchPages = []string{"docs/export.md", "docs/onnx.md"}
